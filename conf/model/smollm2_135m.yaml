defaults:
  - shared/settings@_here_
  - _self_

path: HuggingFaceTB/SmolLM2-135M-Instruct

# The revision that was checked, and the config that weights=random needs.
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
    rms_norm_eps: 1.0e-5
    rope_theta: 100000
    tie_word_embeddings: true
    eos_token_id: 2
