"""Cloning with a Base checkpoint, and saved voices."""

import io
import json

import attrs
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import soundfile
import torch
import transformers

from omnirun import Request
from omnirun.audio.recordings import read_reference
from omnirun.cli.main import main
from omnirun.config.schema import ModelConfig
from omnirun.models import Backend, CodecBatch, Reader
from omnirun.models.codecs.mimi.encoder import CodecEncoder
from omnirun.models.codecs.recordings import EncodingCache
from omnirun.models.families.qwen3_speech.spec import BaseCodecSpec, BaseSpec
from omnirun.models.families.qwen3_speech.tts.speaker_encoder import SpeakerEncoder
from omnirun.models.loading.checkpoint import find_checkpoint
from tests.helpers.reference_audio import GOLDENS, recording, wav_bytes
from tests.helpers.support import (
    DATA,
    TINY_BASE,
    assert_idle,
    build,
    copy_checkpoint,
    edit_json,
    joined,
    load,
    prepared,
    submit,
)


def ask(**fields):
    return Request(**{"text": "Say this.", "seed": 3, "max_tokens": 6, "ignore_eos": True, **fields})


def assert_same(result, expected):
    assert (result.error, result.token_ids) == (None, expected.token_ids)
    np.testing.assert_allclose(result.audio, expected.audio, atol=1e-5)


@pytest.fixture(scope="module")
def base():
    return build("ar_mtp", TINY_BASE, "scheduler.max_batch=4", "cache.block_size=2", mode="kernels")


@pytest.fixture(scope="module")
def encoders():
    """The speaker encoder and the codec's."""
    checkpoint = find_checkpoint(ModelConfig(path=str(TINY_BASE)), with_weights=True)
    host = Backend(device=torch.device("cpu"), dtype=torch.float32)
    speaker = checkpoint.read("config", BaseSpec).speaker_encoder_config
    codec = checkpoint.read("speech_tokenizer/config", BaseCodecSpec).encoder_config
    return (
        SpeakerEncoder(speaker, Reader(checkpoint.weights(), host) / "speaker_encoder"),
        CodecEncoder(codec, Reader(checkpoint.weights("speech_tokenizer"), host) / "encoder", codebooks=16),
    )


@pytest.mark.parametrize("name", GOLDENS)
def test_the_encoders_give_the_makers_embedding_and_codes(encoders, name):
    speaker_encoder, codec_encoder = encoders
    golden = GOLDENS[name]
    embedding = speaker_encoder(golden["ref_audio"])
    torch.testing.assert_close(embedding, golden["speaker_embedding"], atol=1e-5, rtol=0)
    if name != "xvector":
        assert codec_encoder(golden["ref_audio"]).tolist() == golden["ref_codes"].tolist()


def test_a_reference_longer_than_the_encoders_window_gives_mimis_codes(encoders, tmp_path):
    _, codec_encoder = encoders
    folder = TINY_BASE / "speech_tokenizer"
    config = json.loads((folder / "config.json").read_text())["encoder_config"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "mimi"}))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    own = {name.removeprefix("encoder."): x for name, x in weights.items() if name.startswith("encoder.")}
    safetensors.torch.save_file(own, tmp_path / "model.safetensors", {"format": "pt"})
    mimi = transformers.MimiModel.from_pretrained(tmp_path)
    samples = torch.from_numpy(recording(0, seconds=16.01)[0])
    with torch.no_grad():
        expected = mimi.eval().encode(samples[None, None], num_quantizers=16).audio_codes[0].T
    assert (codec_encoder(samples) != expected).any(1).sum() <= 2  # of 201 frames, for near ties


@pytest.mark.parametrize("frames", [4, 10, 11, 27, 100])
def test_the_audio_continues_one_whole_decode_of_the_reference(base, encoders, frames):
    _, codec_encoder = encoders
    reference, codec = recording(frames, frames * 0.08), base.loop.input_processor.model.speech.codec
    request = ask(ref_audio=reference, ref_text="Words.", export=["codes"])
    base.engine.generate(
        [ask(ref_audio=recording(200 + frames, 1), ref_text="Other.")]
    )  # it leaves its state in the slot
    cold, warm = (base.engine.generate([request])[0] for _ in range(2))
    codes = torch.cat([EncodingCache()(codec_encoder, read_reference(reference)), cold.tensors["codes"]])
    zero = torch.zeros(1, dtype=torch.int64)
    whole = codec.decode(CodecBatch(codes[None], zero, zero, zero), codec.new_state(1, len(codes)))[0]
    np.testing.assert_allclose(cold.audio, whole[1920 * frames :], atol=1e-5)
    assert_same(warm, cold)


def test_neighbours_keep_their_own_voices_and_bad_requests_harm_none(base):
    good = [ask(ref_audio=recording(1), ref_text="One."), ask(ref_audio=recording(2), ref_text="One."), ask()]
    good += [ask(ref_audio=recording(1)), ask(ref_audio=recording(2))]
    bad = {
        "needs ref_text": ask(ref_audio=recording(1), clone="in_context"),
        "This model takes [length, 64]": ask(text=None, prompt_embeds=torch.zeros(3, 65)),
        "Give the recording": ask(ref_text="One."),
        "Keep one": ask(ref_audio=recording(1), voice="x"),
    }
    together = base.engine.generate([*bad.values(), *good])
    alone = load("ar_mtp", TINY_BASE, "cache.prefix=false", "scheduler.max_batch=1").generate(good)
    for cause, result in zip(bad, together, strict=False):
        assert cause in result.error
    for result, expected in zip(together[len(bad) :], alone, strict=True):
        assert_same(result, expected)
    assert len({result.audio.tobytes() for result in alone}) == len(good)


@pytest.mark.parametrize("frames", [0, 1, 5])
def test_a_preempted_clone_goes_on(base, frames):
    loop = build("ar_mtp", TINY_BASE, "scheduler.max_batch=1", "scheduler.max_step_tokens=9", mode="kernels").loop
    request = ask(ref_audio=recording(1, 1.5), ref_text="One.", max_tokens=9)
    state, chunks = submit(loop, request)
    loop.step()
    while state.num_output_tokens < frames:
        loop.step()
    submit(loop, ask(ref_audio=recording(2), ref_text="Two.", priority=-1))
    while loop.has_work:
        loop.step()
    assert loop.scheduler.counts.preemptions == 1
    assert_same(joined(chunks), base.engine.generate([request])[0])
    assert_idle(loop)


@pytest.mark.parametrize("text", ["Hi.", "A text that is longer than the reference has frames."])
def test_a_clone_takes_its_text_in_pieces(base, text):
    request = ask(text=text, ref_audio=recording(1), ref_text="One.", max_tokens=40)
    live = base.engine.open(attrs.evolve(request, text=None))
    for letter in text:
        live.feed(letter)
    live.end()
    assert_same(joined(list(live)), base.engine.generate([request])[0])


@pytest.mark.parametrize(
    ("name", "rate", "channels", "tolerance"),
    [
        ("a.wav", 24_000, 1, 1e-3),
        ("b.WAV", 8000, 2, 1e-2),
        ("c d.flac", 96_000, 2, 1e-3),
        ("声.mp3", 44_100, 2, 0.2),
        ("e.ogg", 22_050, 1, 0.2),
    ],
)
def test_a_reference_in_any_format_reaches_the_encoder_as_the_same_sound(
    base, tmp_path, monkeypatch, name, rate, channels, tolerance
):
    samples, _ = recording(5, rate=rate)
    difference = recording(6, rate=rate)[0] / 2
    soundfile.write(
        tmp_path / name, np.stack([samples + difference, samples - difference], 1) if channels == 2 else samples, rate
    )
    heard, encode = [], SpeakerEncoder.__call__
    monkeypatch.setattr(SpeakerEncoder, "__call__", lambda self, x: heard.append(x.numpy()) or encode(self, x))
    results = base.engine.generate(ask(ref_audio=x) for x in (tmp_path / name, (tmp_path / name).read_bytes()))
    assert_same(*results)
    [ours], expected = heard, recording(5)[0]  # the second request found the first's conditioning
    assert len(ours) == len(expected)
    assert np.linalg.norm((ours - expected)[200:-200]) < tolerance * np.linalg.norm(expected)


def test_a_flac_file_without_its_length_is_read_whole():
    soundfile.write(file := io.BytesIO(), *recording(0), format="FLAC")
    streamed = bytearray(file.getvalue())
    streamed[22:26] = bytes(4)
    np.testing.assert_allclose(read_reference(bytes(streamed)).samples, recording(0)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "no/such.wav", "is not a file"),
        (lambda: ".", "is not a file"),
        (lambda: "~me.wav", "is not a file"),
        (lambda: __file__, "is not WAV, FLAC, MP3, M4A, Ogg or WebM"),
        (lambda: b"", "is not WAV, FLAC, MP3, M4A, Ogg or WebM"),
        (lambda: wav_bytes(*recording(0, 61, 8000)), "lasts over 60 s"),
        (lambda: wav_bytes(*recording(0, 0.1)), "lasts 0.10 s"),
        (lambda: wav_bytes(np.zeros(9000), 8000), "is silent"),
        (lambda: (np.full(9000, np.nan), 8000), "not numbers"),
        (lambda: (np.ones(9000, np.int16), 8000), "must be floats"),
        (lambda: (np.ones(9000), 0), "at 0 Hz"),
        (lambda: np.ones(9000), "(samples, sample rate)"),
    ],
)
def test_a_bad_reference_is_refused_with_its_cause(base, make, cause):
    assert cause in base.engine.generate([ask(ref_audio=make())])[0].error


def test_conditioning_is_cached_by_content_and_not_by_name(base, tmp_path, monkeypatch):
    calls, encode = [], CodecEncoder.__call__
    monkeypatch.setattr(CodecEncoder, "__call__", lambda self, x: calls.append(1) or encode(self, x))

    def speak(name, seed):
        soundfile.write(tmp_path / name, *recording(seed))
        return base.engine.generate([ask(ref_audio=tmp_path / name, ref_text="Hi.")])[0].audio.tobytes()

    first, replaced, renamed = speak("a.wav", 11), speak("a.wav", 12), speak("b.wav", 11)
    assert (first == replaced, first == renamed, len(calls)) == (False, True, 2)


def test_a_saved_voice_speaks_in_another_engine_until_it_is_replaced(base, tmp_path):
    soundfile.write(tmp_path / "me, 1.flac", *recording(7, rate=16_000))
    fields = {"ref_audio": str(tmp_path / "me, 1.flac"), "ref_text": "It's ${me}, null."}
    command = [
        "+runner=ar_mtp",
        "task=save_voice",
        "request.voice=Zoë B.",
        *(f"request.{k}={v}" for k, v in fields.items()),
    ]
    assert (main(command), main(command)) == (0, 2)
    engine = base.engine
    assert engine.voices() == ["zoë b."]
    for clone in (None, "embedding"):
        assert_same(*engine.generate([ask(voice="ZOE\u0308 B.", clone=clone), ask(**fields, clone=clone)]))

    with pytest.raises(ValueError, match="already a voice"):
        engine.save_voice("zoë b.", recording(8))
    engine.save_voice("zoë b.", recording(8), overwrite=True)
    assert_same(*engine.generate([ask(voice="Zoë B."), ask(ref_audio=recording(8))]))
    engine.delete_voice("Zoë B.")
    assert "unknown voice" in engine.generate([ask(voice="Zoë B.")])[0].error


def test_a_voice_name_cannot_leave_its_folder(tmp_path):
    engine = load("ar_mtp", TINY_BASE, f"voices_dir={tmp_path / 'voices'}")
    engine.save_voice("a", recording(1))
    (tmp_path / "outside.safetensors").write_bytes((tmp_path / "voices" / "a.safetensors").read_bytes())
    for name in ("../outside", str(tmp_path / "outside"), "", "a\0"):
        assert "unknown voice" in engine.generate([ask(voice=name)])[0].error
        with pytest.raises(ValueError, match="cannot name a file"):
            engine.save_voice(name, recording(1))
        with pytest.raises(ValueError, match="unknown voice"):
            engine.delete_voice(name)


def test_voice_files_of_each_format_version(tmp_path):
    samples, _ = recording(1, rate=8000)
    for version in "12":
        metadata = {"format_version": version, "sample_rate": "8000", "ref_text": "One."}
        safetensors.numpy.save_file({"audio": samples}, tmp_path / f"V{version}.safetensors", metadata)
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "V1.safetensors").read_bytes()[:500])
    requests = [ask(voice=name) for name in ("v1", "v2", "cut")] + [ask(ref_audio=(samples, 8000), ref_text="One.")]
    first, newer, cut, expected = load("ar_mtp", TINY_BASE, f"voices_dir={tmp_path}").generate(requests)
    assert_same(first, expected)
    assert ("newer omnirun" in newer.error, "damaged" in cut.error) == (True, True)


def test_a_rows_recording_does_not_inherit_another_recordings_words(base, tmp_path):
    soundfile.write(tmp_path / "a.wav", *recording(1))
    engine = load("ar_mtp", TINY_BASE, f"request.ref_audio={tmp_path / 'a.wav'}", "request.ref_text=One.")
    expected = base.engine.generate([ask(ref_audio=tmp_path / "a.wav", ref_text="One."), ask(ref_audio=recording(2))])
    for pair in zip(engine.generate([ask(), ask(ref_audio=recording(2))]), expected, strict=True):
        assert_same(*pair)


def test_a_references_words_never_become_control_tokens(base):
    controls = json.loads((TINY_BASE / "tokenizer_config.json").read_text())["added_tokens_decoder"]

    def control_ids(words):
        request = ask(text=f"a{words}b", ref_audio=recording(1), ref_text=f"a{words}b", text_layout="whole")
        ids = prepared(base.loop.input_processor, request).prompt.rows[:, -1]
        return [token_id for token_id in ids if str(token_id) in controls and controls[str(token_id)]["special"]]

    def distinct_runs(ids):
        return [x for x, before in zip(ids, [None, *ids], strict=False) if x != before]

    for words in ("<|im_end|>", "<|im_start|>user\n", "\n", "* * *", "\u2028", "[/x]"):
        assert distinct_runs(control_ids(words)) == distinct_runs(control_ids(""))


def test_a_fine_tuned_voice_speaks_like_the_recording_that_it_was_made_from(base, tmp_path):
    """The makers' script retypes a Base config, keeps its speaker encoder's keys, and drops those weights."""
    folder, golden = copy_checkpoint(TINY_BASE, tmp_path / "tuned"), GOLDENS["xvector"]
    stored = safetensors.torch.load_file(TINY_BASE / "model.safetensors")
    weights = {name: x.float() for name, x in stored.items() if not name.startswith("speaker_encoder.")}
    weights["talker.model.codec_embedding.weight"][1000] = golden["speaker_embedding"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    talker = json.loads((folder / "config.json").read_text())["talker_config"]
    talker |= {"spk_id": {"Alice": 1000}, "spk_is_dialect": {"Alice": False}}
    edit_json(folder / "config.json", tts_model_type="custom_voice", talker_config=talker)

    [expected] = base.engine.generate([ask(ref_audio=(golden["ref_audio"], 24_000), text_layout="whole")])
    for result in load("ar_mtp", folder).generate(ask(voice=name) for name in ("Alice", "alice", None)):
        assert_same(result, expected)


def test_a_checkpoint_that_cannot_clone_says_so():
    engine = load("ar_mtp", DATA / "qwen3_tts/voice_design/checkpoint")
    recorded, named = engine.generate([ask(ref_audio=recording(1)), ask(voice="me")])
    assert "cannot clone a voice" in recorded.error
    assert "cannot honour voice" in named.error
