defaults:
  - shared/qwen3_tts@_here_
  - _self_

path: Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign

dims:
  of: Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign
  revision: 5ecdb67327fd37bb2e042aab12ff7391903235d3
  config:
    tts_model_type: voice_design
    tts_model_size: "1b7"
    talker_config:
      hidden_size: 2048
      intermediate_size: 6144
