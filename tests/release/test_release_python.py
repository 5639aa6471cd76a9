"""A Python program that follows the release's manual keeps working."""

import asyncio
import contextlib
import importlib
from pathlib import Path

import numpy as np
import pytest
import release_parts
import soundfile
import torch
from pinned import (
    EAGER,
    FIRST_RELEASE,
    SPEECH_MODEL,
    TEXT_MODEL,
    TWO_MODELS,
    assert_same_output,
    each_release,
    read_rows,
    working_copy,
)

import omnirun
import omnirun.parts
from omnirun import ConfigError, Engine, LiveRequest, Request, Result

JOBS = {"speech": ("ar_mtp", *SPEECH_MODEL), "text": ("ar", *TEXT_MODEL), "omni": ("omni", *TWO_MODELS)}
# The manual promises the names in these modules. They are those of commit 91ee38a.
PUBLIC_NAMES = {
    "omnirun": "ConfigError Engine LiveRequest Matrix Request Result __version__ load read_matrix read_results",
    "omnirun.parts": """
        AttentionMetadata AudioChunk AudioParams AudioStreamer Batch BucketCapture CallFormat CaptureCounts
        CaptureManager ChunkedAudioStreamer CodePredictorHead Drafter DrawSettings Export Feature GumbelSampler
        HiddenExporter HiddenStateExporter InputBatch LogitsProcessor MTPHead NGramDrafter PagedInputBatch Parts
        PreparedRequest Prompt RequestStore RunnerContext Sampler SamplingParams SlotOwner SlotRequestStore Span
        SteeringVectors StreamerContext ToolUse Unit
    """,
    "omnirun.models": """
        ABSENT Backend Checkpoint CodecBatch CodecState ConfigError Decoder DecoderFeatures DecoderSpec FlatLayout
        FrameLayout Linear LoadContext Loader MTPWeights Model PlainTokenizer Prompt PromptFeed Prompter Reader
        Reference Request RequestError Speech StreamingCodec TokenRule Voice VoiceConditioner Weights WholeTextFeed
        linear load_backbone normal_noise
    """,
    "omnirun.testing": "Harness StepInputs",
}
PROTOCOLS = {
    "request_store": "RequestStore",
    "input_batch": "InputBatch",
    "sampler": "Sampler",
    "hidden_exporter": "HiddenExporter",
    "capture": "CaptureManager",
    "mtp_head": "MTPHead",
    "drafter": "Drafter",
}
SPOKEN = {"voice": "recorded", "seed": 1, "max_tokens": 4, "min_tokens": 4, "text_layout": "incremental"}


@pytest.fixture(scope="module", autouse=True)
def in_a_copy(tmp_path_factory):
    with contextlib.chdir(working_copy(FIRST_RELEASE, tmp_path_factory.mktemp("release"))):
        yield


@pytest.fixture(scope="module")
def talker(in_a_copy):
    with omnirun.load(*JOBS["speech"], *EAGER) as engine:
        yield engine


@pytest.fixture(scope="module")
def writer(in_a_copy):
    with omnirun.load(*JOBS["text"], *EAGER) as engine:
        yield engine


def assert_same_audio(chunks, whole):
    np.testing.assert_allclose(np.concatenate([chunk.audio for chunk in chunks]), whole.audio, rtol=0, atol=1e-5)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]


def assert_results_of_the_job(engine, name):
    results = engine.generate(requests=[Request(**row) for row in read_rows(Path(f"{name}.jsonl"))])
    for result, stored in zip(results, omnirun.read_results(f"finished_{name}"), strict=True):
        assert_same_output(result, stored)


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_every_public_name_is_there(module):
    exported = importlib.import_module(module).__all__
    assert set(PUBLIC_NAMES[module].split()) - set(exported) == set()


@each_release
@pytest.mark.parametrize("name", JOBS)
def test_every_request_field_gives_what_it_gave(release, name, tmp_path):
    with contextlib.chdir(working_copy(release, tmp_path)), omnirun.load(*JOBS[name], *EAGER) as engine:
        assert_results_of_the_job(engine, name)


def test_a_model_listens_to_audio():
    """The preset's dimensions are shrunk, and its weights are random."""
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 16}
    text |= {"num_experts": 8, "moe_intermediate_size": 16}
    audio = {"d_model": 20, "encoder_layers": 1, "encoder_ffn_dim": 16, "downsample_hidden_size": 8, "output_dim": 16}
    dims = [f"model.dims.config.thinker_config.text_config.{key}={value}" for key, value in text.items()]
    dims += [f"model.dims.config.thinker_config.audio_config.{key}={value}" for key, value in audio.items()]
    model = "model=qwen3_omni_30b", "model.weights=random", "model.dtype=float32", "model.max_len=64"
    samples, rate = soundfile.read("recording.wav", dtype="float32")
    with omnirun.load("ar", *model, *dims, "scheduler.max_batch=2", *EAGER) as engine:
        same, copy, other = engine.generate(
            Request(token_ids=[5, 151675, 6], audio=recording, max_tokens=0, export=["hidden"])
            for recording in ("recording.wav", [(samples, rate)], (samples[::-1].copy(), rate))
        )
    torch.testing.assert_close(copy.tensors["hidden"], same.tensors["hidden"], rtol=0, atol=1e-4)
    assert not torch.allclose(other.tensors["hidden"], same.tensors["hidden"], rtol=0, atol=1e-4)


def test_every_way_to_ask_gives_the_same_speech(talker):
    request = Request(id="a", text="Good day.", **SPOKEN)
    [whole] = talker.generate([request])
    assert isinstance(talker, Engine)
    assert isinstance(whole, Result)
    assert (whole.id, whole.index, whole.seed, whole.finish_reason, whole.error) == ("a", 0, 1, "length", None)
    assert (whole.audio.dtype, whole.audio.shape, whole.sample_rate) == (np.float32, (4 * 1920,), 24_000)
    assert 0 < whole.first_output_ms <= whole.total_ms

    async def with_asyncio():
        assert_same_audio(await talker.agenerate(requests=[request]), whole)
        assert_same_audio([chunk async for chunk in talker.astream(request=request)], whole)
        live = talker.open(request)
        live.end()
        assert_same_audio([chunk async for chunk in live], whole)

    asyncio.run(with_asyncio())
    assert_same_audio(list(talker.stream(request=request)), whole)
    with talker.open(request=Request(**SPOKEN)) as live:
        assert isinstance(live, LiveRequest)
        live.feed("Good ")
        live.feed(Request(text="day."))
        live.end()
        assert_same_audio(list(live), whole)


def test_results_come_in_order_or_as_they_finish(writer):
    requests = [Request(text="Why?", max_tokens=count, ignore_eos=True) for count in (9, 1)]
    assert [result.id for result in writer.generate_iter(iter(requests))] == ["0", "1"]
    assert [result.index for result in writer.generate_iter(requests=requests, ordered=False)] == [1, 0]


def test_an_open_text_request_answers_each_piece_until_it_is_aborted(writer):
    live = writer.open(Request())
    live.feed(Request(text="Why?", max_tokens=2, ignore_eos=True))
    assert next(chunk.segment_end for chunk in live if chunk.segment_end) == "length"
    live.abort()
    assert next(live).finish_reason == "abort"

    live = writer.open(Request(id="waiting"))
    writer.abort("waiting")
    assert next(live).finish_reason == "abort"


def test_a_sink_takes_the_first_audio(talker):
    request, offered = Request(id="a", text="Good day.", **SPOKEN), []

    def sink(request_id, samples, sample_rate):
        offered.append((request_id, samples, sample_rate))
        return True

    talker.set_first_audio_sink(sink)
    [rest] = talker.generate([request])
    talker.set_first_audio_sink(None)
    [whole] = talker.generate([request])
    [(request_id, samples, sample_rate)] = offered
    assert (request_id, sample_rate) == ("a", 24_000)
    np.testing.assert_allclose(np.concatenate([samples, rest.audio]), whole.audio, rtol=0, atol=1e-5)


def test_voices_are_saved_from_a_path_bytes_or_samples_and_deleted(talker):
    row, stored = read_rows(Path("speech.jsonl"))[0], omnirun.read_results("finished_speech")[0]
    path = Path("recording.wav")
    talker.save_voice("mine", path)
    with pytest.raises(ValueError, match="mine"):
        talker.save_voice("mine", path)
    for recording in str(path), path.read_bytes(), soundfile.read(path, dtype="float32"):
        talker.save_voice(name="mine", ref_audio=recording, ref_text="This is my voice.", overwrite=True)
        assert_same_output(talker.generate([Request(**row | {"voice": "mine"})])[0], stored)
    assert talker.voices() == ["embedded", "mine", "recorded"]
    talker.delete_voice(name="mine")
    with pytest.raises(ValueError, match="mine"):
        talker.delete_voice("mine")


def test_closing_an_engine_aborts_its_requests():
    engine = omnirun.load(*JOBS["text"], *EAGER)
    live = engine.open(Request())
    engine.close()
    assert next(live).finish_reason == "abort"


def test_a_bad_config_raises_a_config_error():
    with pytest.raises(ConfigError, match="no_such_runner") as raised:
        omnirun.load(runner="no_such_runner")
    assert isinstance(raised.value, ValueError)


def load_with_own_parts(job, *overrides, without):
    own = {key: name for key, name in PROTOCOLS.items() if key != without}
    targets = [f"runner.{key}._target_=release_parts.{name}" for key, name in own.items()]
    release_parts.Wrapper.built.clear()
    engine = omnirun.load(*JOBS[job], *targets, *overrides, *EAGER)
    for name in own.values():
        assert isinstance(release_parts.Wrapper.built[name], getattr(omnirun.parts, name))
    return engine


def test_a_talker_runs_on_parts_of_ones_own_and_tells_them_what_the_manual_promises():
    sizes = "scheduler.max_batch=3", "scheduler.max_step_tokens=40", "model.max_len=96", "cache.block_size=8"
    draw, mtp = {"temperature": 0.5, "top_k": 7, "top_p": 0.75}, {"temperature": 0.25, "top_k": 3, "top_p": 0.5}
    request = Request(id="a", text="Hi.", **SPOKEN, **draw, mtp=mtp, additional_information={"outer": {"inner": 2}})
    with load_with_own_parts("speech", *sizes, without="drafter") as engine:
        assert_results_of_the_job(engine, "speech")
        engine.generate([request])

    for name in "Sampler", "MTPHead":
        part = release_parts.Wrapper.built[name]
        assert part.context == {
            **{"device": torch.device("cpu"), "dtype": torch.float32, "hidden_size": 64, "vocab_size": 1152},
            **{"max_batch": 3, "max_step_tokens": 40, "max_len": 96, "block_size": 8},
            **{"num_slots": 4, "scratch_slot": 3, "cuda_graphs": False},
        }
        *earlier, given = part.admitted
        assert given.pop("key") not in [other["key"] for other in earlier]
        assert 0 < given.pop("prompt.length") <= len(given.pop("prompt.rows"))
        assert given == {
            **{"id": "a", "max_tokens": 4, "num_output": 0, "sampling.seed": 1},
            "additional_information": {"outer.inner": 2},
            **{f"sampling.draw.{field}": value for field, value in draw.items()},
            **{f"sampling.mtp.{field}": value for field, value in mtp.items()},
        }


def test_a_text_model_runs_on_parts_of_ones_own():
    with load_with_own_parts("text", "runner.drafter.max_tokens=2", without="mtp_head") as engine:
        assert_results_of_the_job(engine, "text")
        engine.generate([Request(token_ids=[5, 6, 7], max_tokens=6, ignore_eos=True)])
    assert release_parts.Wrapper.built["Drafter"].history[:3] == [5, 6, 7]
    assert release_parts.Wrapper.built["Sampler"].admitted[-1]["prompt.rows"].tolist() == [[5], [6], [7]]


def test_a_subclassed_part_and_a_logits_processor_take_their_own_settings(writer):
    sampler = "runner.sampler._target_=release_parts.ScaledSampler", "+runner.sampler.scale=4"
    processor = "+runner.logits_processors.mine={_target_:release_parts.Repeat,distance:2}"
    fields = {"token_ids": [5, 6, 7], "max_tokens": 8, "seed": 1}
    with omnirun.load(*JOBS["text"], *sampler, processor, *EAGER) as engine:
        [scaled] = engine.generate([Request(**fields, temperature=4)])
        [nudged] = engine.generate([Request(**fields, additional_information={"nudge": 100})])
    assert scaled.token_ids == writer.generate([Request(**fields, temperature=1)])[0].token_ids
    assert nudged.token_ids == [6, 7] * 4
