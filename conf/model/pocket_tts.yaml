defaults:
  - shared/settings@_here_
  - _self_

path: eustlb/pocket-tts

# The configs that weights=random needs. The checkpoint's processor_config.json names its codec.
dims:
  of: eustlb/pocket-tts
  config:
    model_type: pocket_tts
    vocab_size: 4004
    hidden_size: 1024
    intermediate_size: 4096
    num_hidden_layers: 6
    num_attention_heads: 16
    latent_dim: 32
    flow_head_config: {hidden_size: 512, num_hidden_layers: 6, flow_type: lsd}
  generation_config:
    do_sample: true
    temperature: 0.3
  voices: {alba: 126}  # the positions of a ten-second recording
  codec:
    of: eustlb/pocket-tts-audio-tokenizer
    config:
      model_type: pocket_tts_audio_tokenizer
      sampling_rate: 24000
      num_filters: 64
      upsampling_ratios: [6, 5, 4]
      hidden_size: 512
      intermediate_size: 2048
      num_hidden_layers: 2
      num_attention_heads: 8
      head_dim: 64
      sliding_window: 250
      hidden_act: gelu_pytorch_tanh
      latent_dim: 32
      latent_stride: 16
