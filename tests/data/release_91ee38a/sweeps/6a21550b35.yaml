hydra:
  callbacks:
    omnirun:
      _target_: omnirun.app.SweepStart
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
text: Hi
input: null
output: null
output_file: null
overwrite: false
shard_mb: null
input_quoted: null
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
  metadata: null
request:
  id: null
  priority: null
  text: null
  text_file: null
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
  talker:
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
task:
  name: generate
compile:
  mode: auto
  cpu_kernels: true
  gpu_kernels: true
  fused_products: false
  cuda_graphs: true
  background: true
model:
  revision: null
  adapter: null
  codec_path: null
  dtype: auto
  quantize: null
  codec_dtype: auto
  max_len: null
  weights: pretrained
  loader:
    _target_: null
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dims:
    of: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    config:
      model_type: llama
      vocab_size: 49152
      hidden_size: 576
      intermediate_size: 1536
      num_hidden_layers: 30
      num_attention_heads: 9
      num_key_value_heads: 3
      max_position_embeddings: 8192
      rms_norm_eps: 1.0e-05
      rope_theta: 100000
      tie_word_embeddings: true
      eos_token_id: 2
runner:
  request_store:
    _target_: omnirun.parts.SlotRequestStore
  input_batch:
    _target_: omnirun.parts.PagedInputBatch
    context_buckets: null
    short_span: null
  sampler:
    _target_: omnirun.parts.GumbelSampler
    greedy_below: 1.0e-05
  hidden_exporter:
    _target_: omnirun.parts.HiddenStateExporter
    dtype: float32
  audio_streamer:
    _target_: omnirun.parts.ChunkedAudioStreamer
    chunk_frames:
    - 1
    - 1
    - 1
    - 1
    - 1
    - 2
    - 2
    - 2
    - 4
    - 4
    - 8
    max_batch: null
  capture:
    _target_: omnirun.parts.BucketCapture
    buckets: null
  steering:
    layers: []
  logits_processors: {}
  mtp_head: null
  drafter:
    _target_: omnirun.parts.NGramDrafter
    max_tokens: 0
    min_match: 2
    max_match: 4
