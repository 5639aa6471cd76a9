# @package _global_
defaults:
  - shared/speech@runner
  - override /model: demo_voice
