# docs/configuration.md describes every key.
defaults:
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

device: auto
threads: null
voices_dir: null

scheduler:
  max_batch: 32
  max_step_tokens: 512
  max_encoder_tokens: 512
  overlap: null

cache:
  block_size: 16
  num_blocks: null
  memory_fraction: 0.5
  prefix: true
  prefix_mb: null
  encoder_tokens: 8192

connector:
  role: null
  path: null
  max_mb: 4096

ranks:
  count: 1
  timeout_s: 300

ray:
  workers: 0
  address: null
  cpus: null
  gpus: null

bench:
  requests: null
  input_tokens: 64
  output_tokens: 64
  concurrency: 1
  warmup: 1
  repeats: 3
  objective: wall_s

server:
  host: 127.0.0.1
  port: 8000
  allow_anyone: false
  max_queue: 256
  max_body_mb: 16
  max_text: 4096
  max_export_mb: 256
  idle_timeout_s: 30
  drain_timeout_s: 30
  split_reasoning: false
  allowed_origins: []
  voice_aliases: null
  access_log: true

text: null
input: null
output: null
output_file: null
overwrite: false
shard_mb: null
input_format: null
input_encoding: null
input_quoted: null

# Scorers are added as +quality.NAME._target_=. The key is not declared here, since a user's variable may have its name.

# The column of the input that gives each request field. null takes the column of the field's own name.
input_columns:
  id: null
  text: null
  text_file: null
  messages: null
  token_ids: null
  audio: null
  max_tokens: null
  seed: null
  voice: null
  language: null
  instructions: null
  ref_audio: null
  ref_text: null
  metadata: null  # columns that are only carried along, whatever their names

# Defaults for every request. null leaves the choice to the checkpoint.
request:
  id: null
  priority: null
  text: null
  text_file: null
  text_file_encoding: null
  messages: null
  token_ids: null
  prompt_embeds: null
  audio: null
  raw: null
  chat_template_kwargs: null
  continue_final_message: null
  tools: null
  tool_choice: null
  parallel_tool_calls: null
  max_tokens: null
  min_tokens: null
  stop: null
  stop_token_ids: null
  ignore_eos: null
  temperature: null
  top_k: null
  top_p: null
  min_p: null
  seed: null
  repetition_penalty: null
  frequency_penalty: null
  presence_penalty: null
  logit_bias: null
  allowed_token_ids: null
  bad_words: null
  logprobs: null
  prompt_logprobs: null
  json_schema: null
  regex: null
  mtp:
    temperature: null
    top_k: null
    top_p: null
  talker:  # under +runner=omni
    max_tokens: null
    min_tokens: null
    ignore_eos: null
    temperature: null
    top_k: null
    top_p: null
    min_p: null
    seed: null
    repetition_penalty: null
    frequency_penalty: null
    presence_penalty: null
    voice: null
    steer: null
    export: null
  voice: null
  language: null
  instructions: null
  text_layout: null
  split: null
  markup: null
  lexicon: null
  paragraph_pause_s: null
  speed: null
  sample_rate: null
  trim_silence: null
  audio_format: null
  subtitles: null
  ref_audio: null
  ref_text: null
  clone: null
  speaker_embedding: null
  steer: null
  export: null
  export_positions: null
  additional_information: null
