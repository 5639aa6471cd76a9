# Each part is a group, whose stock option is in src/omnirun/config/parts.py.
# Its package is relative, so that it lands under `runner` or under a stage's runner.
defaults:
  - /runner/request_store@request_store: slot
  - /runner/input_batch@input_batch: paged
  - /runner/sampler@sampler: gumbel
  - /runner/hidden_exporter@hidden_exporter: hidden_state
  - /runner/audio_streamer@audio_streamer: chunked  # only a model that speaks uses it
  - /runner/capture@capture: bucket
  - steering@steering
  - speculation@speculation
  - _self_

logits_processors: {}
