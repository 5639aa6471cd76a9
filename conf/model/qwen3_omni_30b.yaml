defaults:
  - shared/settings@_here_
  - _self_

path: Qwen/Qwen3-Omni-30B-A3B-Instruct

# The pinned revision, and the configs that weights=random needs.
dims:
  of: Qwen/Qwen3-Omni-30B-A3B-Instruct
  revision: 26291f793822fb6be9555850f06dfe95f2d7e695
  config:
    model_type: qwen3_omni_moe
    im_start_token_id: 151644
    im_end_token_id: 151645
    user_token_id: 872
    assistant_token_id: 77091
    tts_pad_token_id: 151671
    tts_bos_token_id: 151672
    tts_eos_token_id: 151673
    thinker_config:
      audio_token_id: 151675
      image_token_id: 151655
      video_token_id: 151656
      text_config:
        vocab_size: 152064
        hidden_size: 2048
        intermediate_size: 768
        num_hidden_layers: 48
        num_attention_heads: 32
        num_key_value_heads: 4
        head_dim: 128
        rope_theta: 1000000
        max_position_embeddings: 65536
        num_experts: 128
        num_experts_per_tok: 8
        moe_intermediate_size: 768
        norm_topk_prob: true
      audio_config:
        num_mel_bins: 128
        d_model: 1280
        encoder_layers: 32
        encoder_attention_heads: 20
        encoder_ffn_dim: 5120
        downsample_hidden_size: 480
        output_dim: 2048
        n_window: 50
        n_window_infer: 800
    talker_config:
      num_code_groups: 16
      thinker_hidden_size: 2048
      accept_hidden_layer: 24
      speaker_id: {chelsie: 2301, ethan: 2302, aiden: 2303}
      codec_pad_id: 2148
      codec_bos_id: 2149
      codec_eos_token_id: 2150
      codec_nothink_id: 2155
      codec_think_bos_id: 2156
      codec_think_eos_id: 2157
      text_config:
        vocab_size: 3072
        hidden_size: 1024
        intermediate_size: 2048
        num_hidden_layers: 20
        num_attention_heads: 16
        num_key_value_heads: 2
        head_dim: 128
        rope_theta: 1000000
        max_position_embeddings: 65536
        num_experts: 128
        num_experts_per_tok: 6
        moe_intermediate_size: 384
        shared_expert_intermediate_size: 768
        norm_topk_prob: true
      code_predictor_config:
        vocab_size: 2048
        hidden_size: 1024
        intermediate_size: 3072
        num_hidden_layers: 5
        num_attention_heads: 16
        num_key_value_heads: 8
        head_dim: 128
        rope_theta: 1000000
    code2wav_config:
      hidden_size: 1024
      intermediate_size: 3072
      num_hidden_layers: 8
      num_attention_heads: 16
      num_key_value_heads: 16
      rms_norm_eps: 1.0e-5
      sliding_window: 72
      codebook_size: 2048
      num_quantizers: 16
      decoder_dim: 1536
      upsampling_ratios: [2, 2]
      upsample_rates: [8, 5, 4, 3]
