defaults:
  - shared/qwen3_tts@_here_
  - _self_

path: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice

dims:
  of: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice
  revision: 85e237c12c027371202489a0ec509ded67b5e4b5
  config:
    tts_model_type: custom_voice
    tts_model_size: "0b6"
    talker_config:
      hidden_size: 1024
      intermediate_size: 3072
      spk_id: {serena: 3066, ryan: 3061}
