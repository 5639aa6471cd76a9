revision: null
dtype: auto
max_len: null
weights: pretrained
