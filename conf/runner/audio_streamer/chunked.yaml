_target_: omnirun.parts.ChunkedAudioStreamer
chunk_frames: [1, 1, 1, 1, 1, 2, 2, 2, 4, 4, 8]  # the last size repeats
max_batch: null
