# @package _global_
defaults:
  - shared/stage@stages.thinker
  - shared/text@stages.thinker.runner
  - /model@stages.thinker.model: smollm2_135m
  - shared/stage@stages.talker
  - shared/speech@stages.talker.runner
  - /model@stages.talker.model: shared/own_talker
  - _self_

stages:
  talker:
    max_lead: 512
