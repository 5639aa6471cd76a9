defaults:
  - shared/settings@_here_
  - _self_

path: sesame/csm-1b

# The pinned revision, and the config that weights=random needs.
dims:
  of: sesame/csm-1b
  revision: c92a71e1c419772e25be7dc14d952c2521a740ab
  config:
    model_type: csm
    num_codebooks: 32
    vocab_size: 2051
    text_vocab_size: 128256
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 2048
    rope_scaling:
      {rope_type: llama3, factor: 32.0, low_freq_factor: 0.125, high_freq_factor: 0.5, original_max_position_embeddings: 1024}
    depth_decoder_config:
      vocab_size: 2051
      hidden_size: 1024
      intermediate_size: 8192
      num_hidden_layers: 4
      num_attention_heads: 8
      num_key_value_heads: 2
      max_position_embeddings: 33
      rope_scaling:
        {rope_type: llama3, factor: 32.0, low_freq_factor: 0.001953125, high_freq_factor: 0.0078125, original_max_position_embeddings: 16}
    codec_config:
      sampling_rate: 24000
      num_filters: 64
      upsampling_ratios: [8, 6, 5, 4]
      hidden_size: 512
      intermediate_size: 2048
      num_hidden_layers: 8
      num_attention_heads: 8
      head_dim: 64
      sliding_window: 250
      codebook_size: 2048
      codebook_dim: 256
  generation_config:
    do_sample: true
    temperature: 0.9
    depth_decoder_do_sample: true
    depth_decoder_temperature: 0.9
