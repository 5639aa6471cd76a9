revision: null
dtype: auto
quantize: null
codec_dtype: auto
max_len: null
weights: pretrained
