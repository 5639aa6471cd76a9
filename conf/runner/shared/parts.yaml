request_store:
  _target_: omnirun.parts.SlotRequestStore
input_batch:
  _target_: omnirun.parts.PagedInputBatch
  context_buckets: null
  short_span: null
sampler:
  _target_: omnirun.parts.GumbelSampler
  greedy_below: 1.0e-5
hidden_exporter:
  _target_: omnirun.parts.HiddenStateExporter
  dtype: float32
audio_streamer:  # only a model that speaks uses it
  _target_: omnirun.parts.ChunkedAudioStreamer
  chunk_frames: [1, 1, 1, 1, 1, 2, 2, 2, 4, 4, 8]  # the last size repeats
  max_batch: null
capture:
  _target_: omnirun.parts.BucketCapture
  buckets: null
steering:
  layers: []  # those whose inputs a request may steer
logits_processors: {}
