"""Subtitles, as a player reads them."""

import io

import av
import pytest

from omnirun.audio.subtitles import subtitles


@pytest.mark.parametrize(("kind", "container"), [("srt", "srt"), ("vtt", "webvtt")])
def test_ffmpeg_reads_the_subtitles(kind, container):
    segments = [
        {"text": "One\n\n00:00:01,000 --> 00:00:02,000", "start_s": 0.25, "end_s": 59.9996},
        {"text": "Skipped", "start_s": 60.0, "end_s": 60.0},
        {"text": "Tom & <Jerry>", "start_s": 3661.5, "end_s": 3662.0},
    ]
    with av.open(io.BytesIO(subtitles(segments, kind).encode()), format=container) as file:
        cues = [packet for packet in file.demux() if packet.size]
    assert [(cue.pts, cue.duration) for cue in cues] == [(250, 59_750), (3_661_500, 500)]
    assert bytes(cues[1]).decode() == {"srt": "Tom & <Jerry>", "vtt": "Tom &amp; &lt;Jerry&gt;"}[kind]
