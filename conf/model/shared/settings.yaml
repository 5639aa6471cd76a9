revision: null
adapter: null  # a PEFT LoRA's folder or hub id, merged as the weights load; see docs/adapters.md
codec_path: null
dtype: auto
quantize: null
codec_dtype: auto
max_len: null
weights: pretrained
strict_generation: true  # false runs without the keys of generation_config.json that cannot be obeyed
loader:
  _target_: null  # a function that loads a model of your own; see docs/adding-a-model.md
layer:
  _target_: null  # a decoder layer of your own; see docs/own-layers.md
