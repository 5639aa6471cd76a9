defaults:
  - shared/qwen3_tts@_here_
  - _self_

path: Qwen/Qwen3-TTS-12Hz-0.6B-Base

dims:
  of: Qwen/Qwen3-TTS-12Hz-0.6B-Base
  revision: 5d83992436eae1d760afd27aff78a71d676296fc
  config:
    tts_model_type: base
    tts_model_size: "0b6"
    speaker_encoder_config: {enc_dim: 1024}
    talker_config:
      hidden_size: 1024
      intermediate_size: 3072
