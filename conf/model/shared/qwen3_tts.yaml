# What every published Qwen3-TTS 12Hz model has in common, for weights=random.
defaults:
  - settings@_here_
  - _self_

dims:
  config:
    model_type: qwen3_tts
    tts_pad_token_id: 151671
    tts_bos_token_id: 151672
    tts_eos_token_id: 151673
    talker_config:
      num_hidden_layers: 28
      num_attention_heads: 16
      num_key_value_heads: 8
      head_dim: 128
      rope_theta: 1000000
      max_position_embeddings: 32768
      vocab_size: 3072
      text_vocab_size: 151936
      text_hidden_size: 2048
      num_code_groups: 16
      codec_pad_id: 2148
      codec_bos_id: 2149
      codec_eos_token_id: 2150
      codec_think_id: 2154
      codec_nothink_id: 2155
      codec_think_bos_id: 2156
      codec_think_eos_id: 2157
      codec_language_id: {english: 2050, chinese: 2055}
      code_predictor_config:
        hidden_size: 1024
        intermediate_size: 3072
        num_hidden_layers: 5
        num_attention_heads: 16
        num_key_value_heads: 8
        head_dim: 128
        rope_theta: 1000000
        vocab_size: 2048
  speech_tokenizer/config:
    output_sample_rate: 24000
    encoder_config:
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
    decoder_config:
      hidden_size: 512
      intermediate_size: 1024
      num_hidden_layers: 8
      num_attention_heads: 16
      num_key_value_heads: 16
      head_dim: 64
      rms_norm_eps: 1.0e-5
      sliding_window: 72
      codebook_size: 2048
      codebook_dim: 512
      num_quantizers: 16
      latent_dim: 1024
      decoder_dim: 1536
      upsampling_ratios: [2, 2]
      upsample_rates: [8, 5, 4, 3]
