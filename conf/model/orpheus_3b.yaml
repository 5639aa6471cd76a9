defaults:
  - shared/settings@_here_
  - _self_

path: canopylabs/orpheus-3b-0.1-ft
codec_path: hubertsiuzdak/snac_24khz

# The pinned revision, and the configs that weights=random needs.
dims:
  of: canopylabs/orpheus-3b-0.1-ft
  revision: 4206a56e5a68cf6cf96900a8a78acd3370c02eb6
  config:
    model_type: llama
    vocab_size: 156940
    hidden_size: 3072
    intermediate_size: 8192
    num_hidden_layers: 28
    num_attention_heads: 24
    num_key_value_heads: 8
    max_position_embeddings: 131072
    rms_norm_eps: 1.0e-5
    rope_theta: 500000
    rope_scaling: {rope_type: llama3, factor: 32.0, original_max_position_embeddings: 8192}
    tie_word_embeddings: true
  codec:
    of: hubertsiuzdak/snac_24khz
    config:
      sampling_rate: 24000
      encoder_dim: 48
      encoder_rates: [2, 4, 8, 8]
      decoder_dim: 1024
      decoder_rates: [8, 8, 4, 2]
      attn_window_size: null
      vq_strides: [4, 2, 1]
