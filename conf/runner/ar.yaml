# @package _global_
defaults:
  - shared/parts@runner
  - _self_
  - override /model: smollm2_135m

runner:
  mtp_head: null
  drafter:
    _target_: omnirun.parts.NGramDrafter
    max_tokens: 0  # off
    min_match: 2
    max_match: 4
