# @package _global_
defaults:
  - shared/parts@runner
  - _self_
  - override /model: smollm2_135m

runner:
  mtp_head: null
