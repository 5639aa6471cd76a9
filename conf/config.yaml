# The keys and their defaults are the classes in src/omnirun/config/schema.py. docs/configuration.md describes them.
defaults:
  - omnirun_defaults
  - _self_
  - task: generate
  - compile: auto
  - model: null  # each runner picks its own default
  - override hydra/sweeper: grid
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

# omnirun chooses a job's folder and writes its config there, so by default Hydra writes nothing.
hydra:
  job:
    name: omnirun
  run:
    dir: .
  sweep:
    dir: .
  output_subdir: null
  callbacks:
    omnirun:
      _target_: omnirun.cli.app.SweepStart
