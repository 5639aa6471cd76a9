defaults:
  - shared/qwen3_tts@_here_
  - _self_

path: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice

dims:
  of: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
  revision: 0c0e3051f131929182e2c023b9537f8b1c68adfe
  config:
    tts_model_type: custom_voice
    tts_model_size: "1b7"
    talker_config:
      hidden_size: 2048
      intermediate_size: 6144
      spk_id: {serena: 3066, ryan: 3061}
