"""Decoding recordings. libsndfile, or the sound that was encoded, is the reference."""

import io
import tracemalloc

import av
import numpy as np
import pytest
import soundfile

from omnirun.audio.recordings import read_recording, read_reference
from omnirun.errors import RequestError
from tests.helpers.support import DATA

NOISE = np.random.default_rng(0).uniform(-0.9, 0.9, (24_001, 8))


def written(samples, rate=24_000, format="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=format, **options)
    return file.getvalue()


def sweep(rate):
    time = np.arange(2 * rate) / rate
    return (0.5 * np.sin(2 * np.pi * (200 + 300 * time) * time)).astype(np.float32)


def encoded(container, codec, rate, *, sound=True, video=False, **options):
    with av.open(file := io.BytesIO(), "w", container, options=options) as output:
        pictures = output.add_stream("mpeg4", 1, width=16, height=16) if video else None
        if sound:
            stream = output.add_stream(codec, rate, layout="stereo")
            frame = av.AudioFrame.from_ndarray(np.stack([sweep(rate)] * 2), "fltp", "stereo")
            frame.sample_rate, frame.pts = rate, 0
            output.mux([*stream.encode(frame), *stream.encode(None)])
        if pictures:
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
            output.mux([*pictures.encode(picture), *pictures.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize("channels", [1, 2, 3, 8])
@pytest.mark.parametrize(
    ("container", "subtypes"),
    [
        ("WAV", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]),
        ("WAVEX", ["PCM_16", "PCM_24", "FLOAT"]),
        ("RF64", ["PCM_16"]),
        ("FLAC", ["PCM_S8", "PCM_16", "PCM_24"]),
        ("AIFF", ["PCM_16"]),
    ],
)
def test_lossless_files_give_the_very_samples_of_libsndfile(container, subtypes, channels):
    for subtype in subtypes:
        content = written(NOISE[:, :channels], format=container, subtype=subtype)
        expected, rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
        reference = read_reference(content)
        assert (reference.rate, reference.samples.tobytes()) == (rate, expected.mean(1).tobytes()), subtype


@pytest.mark.parametrize(
    ("name", "seconds"),
    [("memo.m4a", 3.0), ("vbr_no_header.mp3", 3.0), ("piped.mp3", 5.9), ("ape_tag.mp3", 3.0), ("antiphase.wav", 3.0)],
)
def test_files_from_other_programs_are_read_whole(name, seconds):
    path = DATA / "recordings" / name
    reference = read_reference(path)
    assert round(len(reference.samples) / reference.rate, 1) == seconds
    assert read_recording(path.read_bytes()).digest == reference.digest


@pytest.mark.parametrize(
    ("container", "codec", "rate", "options"),
    [
        ("ipod", "aac", 44_100, {}),  # a voice memo, with its index at the end
        ("mp4", "aac", 48_000, {"movflags": "frag_keyframe+empty_moov"}),  # Safari
        ("webm", "libopus", 48_000, {"live": "1"}),  # Chrome, which gives no length
        ("ogg", "libopus", 48_000, {}),  # Firefox
        ("adts", "aac", 44_100, {}),
        ("mov", "aac", 48_000, {"video": True}),
    ],
)
def test_what_phones_and_browsers_record(tmp_path, container, codec, rate, options):
    path = tmp_path / "concat:a %d.wav"  # the name decides nothing
    path.write_bytes(encoded(container, codec, rate, **options))
    reference, expected = read_reference(path), sweep(rate)
    assert read_reference(path.read_bytes()).digest == reference.digest
    assert reference.rate == rate
    assert 0 <= len(reference.samples) - len(expected) <= 2048  # AAC pads both ends to whole frames
    errors = [np.linalg.norm(reference.samples[delay:][:rate] - expected[:rate]) for delay in (0, 1024)]
    assert min(errors) < 0.1 * np.linalg.norm(expected[:rate])


@pytest.mark.parametrize("rate", [8000, 22_050, 44_100])
@pytest.mark.parametrize("seconds", [0.3, 1, 2])
def test_a_vorbis_file_gains_no_padding(rate, seconds):
    sound = sweep(rate)[: round(seconds * rate)]
    samples = read_reference(written(sound, rate, format="OGG")).samples
    assert 0 <= len(sound) - len(samples) <= 128  # FFmpeg can drop half a short block from a file of one page
    np.testing.assert_allclose(samples, sound[: len(samples)], atol=0.1)


def test_channels_that_cancel_out_give_the_louder_one():
    path = DATA / "recordings/antiphase.wav"
    left = soundfile.read(path, dtype="float32")[0][:, 0]
    np.testing.assert_allclose(np.abs(read_reference(path).samples), np.abs(left), atol=1e-4)
    sound = sweep(8000)
    np.testing.assert_array_equal(read_recording((np.stack([-0.9 * sound, sound]), 8000)).samples, sound)
    np.testing.assert_array_equal(read_recording((np.stack([0 * sound, sound]), 8000)).samples, sound / 2)


def test_a_wav_file_whose_header_is_untidy_is_read_whole():
    whole = written(NOISE[:, 0])
    title = b"LIST\x10\0\0\0INFOINAM\4\0\0\0" + "Zoë\0".encode("latin-1")
    for content in whole[:40] + bytes(4) + whole[44:], whole[:36] + title + whole[36:]:
        assert read_reference(content).digest == read_reference(whole).digest


def test_mp3_files_are_read_past_their_first_frames_estimate_and_their_tags():
    sound = np.concatenate([NOISE[:, 0] / 2, np.sin(np.arange(96_000) / 9) / 9])
    whole = written(sound, format="MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    tagged = b"ID3\3\0\0\0\0\x08\0" + bytes(1024) + whole
    for content, seconds in (whole[whole.index(b"\xff\xf3", 4) :], 5), (tagged + tagged, 10):
        assert len(read_reference(content).samples) / 24_000 == pytest.approx(seconds, abs=0.15)


def with_a_hole(content):
    return content[: len(content) // 2] + bytes(3000) + content[len(content) // 2 + 3000 :]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: encoded("mp4", None, None, sound=False, video=True), "has no audio track"),
        (lambda: encoded("ipod", "aac", 44_100)[:5000], "is damaged"),
        (lambda: with_a_hole(written(NOISE[:, 0], format="FLAC")), "is damaged"),
        (lambda: written(np.zeros(0)), "holds no sound"),
        (lambda: written(np.zeros((9000, 9))), "has 9 channels"),
        (lambda: written(NOISE[:, 0], 384_000), "at 384000 Hz"),
        (lambda: written(NOISE[:, 0], 500), "at 500 Hz"),
        (lambda: encoded("adts", "aac", 44_100) + encoded("adts", "aac", 16_000), "changes its rate"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(make, cause):
    with pytest.raises(RequestError, match=cause):
        read_reference(make())


@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: written(NOISE.ravel()[:96_000] / 2, format="MP3"),
        lambda: written(NOISE.ravel()[:96_000] / 2, format="OGG"),
        lambda: written(NOISE.ravel()[:96_000] / 2, format="OGG", subtype="OPUS"),
        lambda: written(NOISE.ravel()[:96_000] / 2, format="FLAC"),
    ],
    ids=["mp3", "vorbis", "opus", "flac"],
)
def test_damage_in_the_middle_is_refused_with_its_time(make, noise):
    content = bytearray(make())
    whole = read_reference(bytes(content))
    assert len(whole.samples) / whole.rate == pytest.approx(4, abs=0.1)
    middle = len(content) * 3 // 5  # at 2.4 s, in an Ogg page of up to 1 s or a FLAC block of 0.2 s
    content[middle : middle + 2000] = np.random.default_rng(0).bytes(2000) if noise else bytes(2000)
    with pytest.raises(RequestError, match=r"is damaged or cut short at (1\.[5-9]|2\.[0-6]) s"):
        read_reference(bytes(content))


@pytest.mark.parametrize(("place", "time"), [(0.2, "0.0"), (0.9, "3.0")])
def test_damage_at_either_end_of_an_ogg_file_is_refused(place, time):
    content = bytearray(written(NOISE.ravel()[:96_000] / 2, format="OGG", subtype="OPUS"))
    assert len(read_reference(bytes(content) + b"TAG" + bytes(125)).samples) == 4 * 48_000
    content[int(place * len(content))] ^= 1
    with pytest.raises(RequestError, match=f"is damaged or cut short at {time} s"):
        read_reference(bytes(content))


CHROME = {"live": "1"}
SAFARI = {"movflags": "empty_moov", "frag_duration": "500000"}


def memo_with_its_index_first(folder):
    """FFmpeg moves the index only in a file that it can open again."""
    path = folder / "memo.m4a"
    with av.open(DATA / "recordings/memo.m4a") as memo, av.open(path, "w", options={"movflags": "faststart"}) as output:
        stream = output.add_stream_from_template(memo.streams.audio[0])
        for packet in filter(lambda packet: packet.size, memo.demux(audio=0)):
            packet.stream = stream
            output.mux(packet)
    return path.read_bytes()


@pytest.mark.parametrize(
    "make",
    [
        *(
            pytest.param(lambda _, name=name: written(NOISE.ravel()[:48_000] / 2, format=name), id=name)
            for name in ("WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "MP3", "OGG")
        ),
        pytest.param(lambda _: b"ID3\3\0\0\0\0\x20\0" + bytes(4096) + encoded("mp3", "mp3", 48_000), id="tagged MP3"),
        pytest.param(lambda _: encoded("ogg", "libopus", 48_000), id="Opus"),
        pytest.param(lambda _: encoded("adts", "aac", 44_100, write_id3v2="1"), id="AAC"),
        pytest.param(memo_with_its_index_first, id="M4A"),
        pytest.param(lambda _: encoded("mp4", "aac", 48_000, **SAFARI), id="Safari"),
        pytest.param(lambda _: encoded("webm", "libopus", 48_000), id="WebM"),
        pytest.param(lambda _: encoded("webm", "libopus", 48_000, **CHROME), id="Chrome"),
    ],
)
def test_a_recording_that_is_cut_short_is_refused(tmp_path, make):
    content = make(tmp_path)
    whole = read_reference(content)
    assert len(whole.samples) / whole.rate > 1.99
    for share in 0.6, 0.75, 0.9:
        with pytest.raises(RequestError, match="is damaged"):
            read_reference(content[: int(share * len(content)) // 4 * 4])


def test_a_cut_between_two_pieces_is_refused_with_its_time():
    wav = written(NOISE.ravel()[:96_000])
    opus = written(NOISE.ravel()[:96_000] / 2, format="OGG", subtype="OPUS")
    for content in wav[: 44 + 2 * 72_000], opus[: opus.index(b"OggS", int(0.7 * len(opus)))]:
        with pytest.raises(RequestError, match=r"cut short at 3\.0 s"):
            read_reference(content)


def test_a_whole_file_whose_container_does_not_say_where_it_ends_is_read():
    wav = written(NOISE[:, 0])
    for size in 0xFFFFFFFF, 0x7FFFF000, len(wav):  # FFmpeg and SoX on a pipe, and a program that counts the header
        stated = size.to_bytes(4, "little")
        assert read_reference(wav[:4] + stated + wav[8:40] + stated + wav[44:]).digest == read_reference(wav).digest
    memo = (DATA / "recordings/memo.m4a").read_bytes()
    assert read_reference(memo + b"\0\0\1\n\x0e\0\0\0Phone's own data").digest == read_reference(memo).digest
    unflagged = read_reference(DATA / "recordings/no_end_flag.opus")  # as a phone's voice message ends
    assert round(len(unflagged.samples) / unflagged.rate, 1) == 1.0


@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.parametrize(
    ("container", "codec", "options", "hole"),
    [
        ("adts", "aac", {}, 500),
        ("ipod", "aac", {}, 500),
        ("mp4", "aac", SAFARI, 500),
        ("webm", "libopus", {}, 1000),
        ("webm", "libopus", CHROME, 1000),
    ],
)
def test_a_small_hole_in_aac_or_webm_is_refused(container, codec, options, hole, noise):
    content = encoded(container, codec, 48_000, **options)
    filling = np.random.default_rng(0).bytes(hole) if noise else bytes(hole)
    for start in range(len(content) // 4, 3 * len(content) // 4, len(content) // 16):
        with pytest.raises(RequestError, match=r"is damaged or cut short at (0\.[3-9]|1\.[0-7]) s"):
            read_reference(content[:start] + filling + content[start + hole :])


def test_blank_packets_of_opus_are_refused_in_a_container_that_cannot_show_them():
    with pytest.raises(RequestError, match=r"is damaged or cut short at (0\.9|1\.[01]) s"):
        read_reference(with_a_hole(encoded("mp4", "libopus", 48_000)))


def test_a_file_that_may_not_be_read_is_refused_with_that_cause(tmp_path, monkeypatch):
    (tmp_path / "me.wav").write_bytes(written(sweep(24_000)))

    def refuse(path, mode):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("pathlib.Path.open", refuse)
    with pytest.raises(RequestError, match=r"ref_audio cannot be read: .*Permission denied"):
        read_reference(tmp_path / "me.wav")


def test_a_small_file_of_great_length_is_not_decoded_past_the_limit():
    content = written(np.zeros(3600 * 8000, np.int16), 8000, format="FLAC")
    read_reference(written(NOISE))  # so that no import is counted
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="lasts over 60 s"):
            read_reference(content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * (60 * 8000 * 4)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile private.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{folder}/private.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_cannot_reach_another_file(tmp_path, monkeypatch, name, script):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp3").write_bytes(written(NOISE[:, 0], format="MP3"))
    (path := tmp_path / name).write_text(script.format(folder=tmp_path))
    with av.open(name) as container:  # left to itself, FFmpeg does follow it
        assert next(container.decode(audio=0)).samples
    for source in path, path.read_bytes():
        with pytest.raises(RequestError, match="is not WAV"):
            read_reference(source)
