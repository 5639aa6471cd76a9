# docs/configuration.md describes every key.
defaults:
  - _self_
  - task: generate
  - compile: auto
  - model: null  # each runner picks its own default

device: auto

scheduler:
  max_batch: 32
  max_step_tokens: 512

cache:
  block_size: 16
  num_blocks: null
  memory_fraction: 0.5

bench:
  requests: null
  input_tokens: 64
  output_tokens: 64
  concurrency: 1
  warmup: 1
  repeats: 3

text: null
input: null
output: null
overwrite: false

# Defaults for every request. null leaves the choice to the checkpoint.
request:
  id: null
  text: null
  messages: null
  token_ids: null
  raw: null
  max_tokens: null
  min_tokens: null
  stop_token_ids: null
  ignore_eos: null
  temperature: null
  top_k: null
  top_p: null
  seed: null
  repetition_penalty: null
  mtp:
    temperature: null
    top_k: null
    top_p: null
  voice: null
  language: null
  instructions: null
  text_layout: null
  audio_format: null
  export: null
  export_positions: null
