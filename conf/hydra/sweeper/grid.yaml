# Hydra's basic sweeper. Its `params` are null, and OmegaConf cannot merge the command line's into that.
defaults:
  - basic

params: {}
