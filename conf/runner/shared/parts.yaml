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
capture:
  _target_: omnirun.parts.BucketCapture
  buckets: null
logits_processors: {}
