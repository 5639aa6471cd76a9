defaults:
  - parts@_here_
  - _self_

mtp_head:
  _target_: omnirun.parts.CodePredictorHead
  greedy_below: 1.0e-5
audio_streamer:
  _target_: omnirun.parts.ChunkedAudioStreamer
  chunk_frames: [1, 2, 4, 8]  # the last size repeats
  max_batch: null
