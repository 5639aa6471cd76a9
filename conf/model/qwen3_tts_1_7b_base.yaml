defaults:
  - shared/qwen3_tts@_here_
  - _self_

path: Qwen/Qwen3-TTS-12Hz-1.7B-Base

dims:
  of: Qwen/Qwen3-TTS-12Hz-1.7B-Base
  revision: fd4b254389122332181a7c3db7f27e918eec64e3
  config:
    tts_model_type: base
    tts_model_size: "1b7"
    speaker_encoder_config: {enc_dim: 2048}
    talker_config:
      hidden_size: 2048
      intermediate_size: 6144
