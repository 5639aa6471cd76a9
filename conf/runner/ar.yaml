# @package _global_
defaults:
  - shared/text@runner
  - override /model: smollm2_135m
