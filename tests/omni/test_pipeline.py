"""A text model's answer, spoken by another model as it is written."""

import json

import attrs
import numpy as np
import pytest

from omnirun import ConfigError, Request
from omnirun.cli.main import main
from omnirun.config.compose import compose
from omnirun.engine.handle import derived_seed
from omnirun.request.result import join
from tests.helpers.support import (
    SMOLLM2,
    TINY_BASE,
    arguments,
    assert_idle,
    build,
    download,
    joined,
    load,
    remembered_requests,
    stepped,
)

DEMO = "bundled:demo_voice"
QUESTION = Request(text="Why is the sky blue?", temperature=0, max_tokens=100, seed=3)


class Dictation:
    """A logits processor under which the thinker writes the ids in `additional_information`."""

    def __call__(self, logits, token_ids, request):
        wanted = request.additional_information["ids"][len(token_ids) - request.prompt.length]
        logits[wanted] += 1e4
        return logits


@pytest.fixture(scope="module")
def voice():
    return load("ar_mtp", DEMO, mode="kernels")


@pytest.fixture(scope="module")
def dictated(tiny_omni):
    """Its thinker has a tokenizer of bytes. Returns a builder of pipelines, and one of requests."""

    def make(*extra, talker=DEMO):
        processor = f"+stages.thinker.runner.logits_processors.own._target_={__name__}.Dictation"
        return build("omni", tiny_omni.folder, f"stages.talker.model.path={talker}", processor, *extra, mode="kernels")

    def saying(text, /, **fields):
        ids = [*tiny_omni.tokenizer.encode(text), tiny_omni.ids["im_end"]]
        return Request(**{"text": "?", "seed": 3, "temperature": 0, **fields}, additional_information={"ids": ids})

    return make, saying


def spoken(voice, texts, **fields):
    seeds = (derived_seed(3, number, 0) for number in range(len(texts)))
    asked = (
        Request(text=x, seed=seed, split="none", text_layout="incremental", **fields)
        for x, seed in zip(texts, seeds, strict=True)
    )
    return np.concatenate([result.audio for result in voice.generate(asked)])


def assert_sounds_like(result, audio):
    assert result.error is None
    np.testing.assert_allclose(result.audio, audio, atol=1e-5, rtol=0, strict=True)


def test_a_spoken_answer_has_segments_warnings_and_the_talkers_fields(dictated, voice):
    make, saying = dictated
    fields = {"speed": 2, "sample_rate": 16_000, "lexicon": {"cat": "kitten"}}
    request = saying("A **cat** sat. Да.\n\nIt left.", subtitles="srt", paragraph_pause_s=2, **fields)
    asked = {0: "A kitten sat.", 2: "It left."}
    first, last = (
        voice.generate([Request(text=text, seed=derived_seed(3, number, 0), speed=2, sample_rate=16_000)])[0].audio
        for number, text in asked.items()
    )
    engine = make().engine
    for result in engine.generate([request])[0], join(list(engine.stream(request))):
        assert (result.finish_reason, result.sample_rate) == ("stop", 16_000)
        for segment, text, audio in (result.segments[0], "A cat sat.", first), (result.segments[-1], "It left.", last):
            start, end = round(16_000 * segment["start_s"]), round(16_000 * segment["end_s"])
            assert segment["text"] == text
            np.testing.assert_allclose(result.audio[start:end], audio, atol=1e-4, strict=True)
        assert end == len(result.audio)
        assert result.segments[-1]["start_s"] == pytest.approx(result.segments[0]["end_s"] + 2)
        [warning] = result.warnings
        assert "was not spoken" in warning


@pytest.mark.slow
def test_smollm2_is_heard_before_a_quarter_of_its_answer_exists(voice):
    engine = load("omni", download(SMOLLM2), mode="kernels")
    chunks = list(engine.stream(attrs.evolve(QUESTION, min_tokens=100)))
    whole, audible = joined(chunks), next(n for n, x in enumerate(chunks) if np.abs(x.audio).max(initial=0) > 0.01)
    assert sum(len(chunk.token_ids) for chunk in chunks[:audible]) < 25
    assert (len(whole.token_ids), whole.finish_reason, whole.sample_rate) == (100, "length", 24_000)
    assert_sounds_like(whole, spoken(voice, [whole.text.strip()]))


def test_marks_are_not_spoken_and_a_long_answer_is_cut_at_sentences(dictated, voice):
    make, saying = dictated
    first, second = "Title\n" + "Dr. Who is here. " * 9 + "Yes!", "A link, and more."
    text = f"<think>Hm.</think>\n# {first[:6]}**{first[6:-1]}**! A [link](http://a.b), and `more`."
    engine = make("stages.talker.model.max_len=268").engine
    [result] = engine.generate([saying(text, export=["codes", "token_ids"], talker={"export": ["hidden"]})])
    assert (result.text, result.finish_reason) == (text, "stop")
    assert_sounds_like(result, spoken(voice, [first.removesuffix(" Yes!"), f"Yes! {second}"]))
    assert len(result.tensors["codes"]) * 1920 == len(result.audio)
    assert sorted(result.tensors) == ["codes", "talker.hidden", "token_ids"]

    [by_sentence] = engine.generate([saying("One. Two? Three", split="sentence")])
    assert_sounds_like(
        by_sentence, voice.generate([Request(text="One. Two? Three", split="sentence", seed=3)])[0].audio
    )
    for request in saying("* * *"), saying("<think>Only this."), saying("Hush.", talker={"max_tokens": 0}):
        [silent] = engine.generate([request])
        assert (silent.finish_reason, len(silent.audio), bool(silent.text)) == ("stop", 0, True)
    [opened] = engine.generate([saying("Hm.</think>So.", text="Why?<think>\nLet me think about it.", raw=True)])
    assert_sounds_like(opened, spoken(voice, ["So."]))


def test_a_cloning_talker_and_a_crowd_that_outnumbers_its_slots(dictated):
    make, saying = dictated
    assembly = make("stages.talker.scheduler.max_batch=2", "stages.talker.max_lead=4", talker=TINY_BASE)
    own = {"ref_audio": (np.sin(np.arange(12_000, dtype=np.float32) ** 1.2), 24_000), "ref_text": "Hi"}
    texts, talker = [f"Answer {'la ' * n}end" for n in range(5)], {"max_tokens": 30, "temperature": 0.7}
    results = assembly.engine.generate(saying(text, **own, talker=talker) for text in texts)
    base = load("ar_mtp", TINY_BASE, mode="kernels")
    for result, text in zip(results, texts, strict=True):
        assert_sounds_like(result, spoken(base, [text], **own, **talker))
    for stage in assembly.stages:
        assert_idle(stage.loop)


def test_a_talker_that_lags_holds_its_thinker_back_and_an_abort_ends_both(dictated):
    make, saying = dictated
    assembly = make("stages.talker.scheduler.max_batch=1", "stages.talker.max_lead=20")
    (engine, step), (thinker, talker) = stepped(assembly.root), (stage.loop for stage in assembly.stages)
    busy = engine.open(saying("Mine.", priority=-1, talker={"ignore_eos": True, "max_tokens": 500}))
    busy.end()
    while not any(state.num_output_tokens > 6 for state in talker.requests.values()):
        step()
    with engine.open(saying("word " * 80, id="late")) as late:
        while min(state.num_output_tokens for state in talker.requests.values() if state.request.id != "late") < 150:
            step()
        [writing] = thinker.requests.values()
        assert 20 < writing.num_output_tokens < 25
        busy.abort()
        while writing.num_output_tokens < 60:
            step()
        engine.abort("late")
        step()
        result = joined(list(late))
    assert (result.finish_reason, len(result.text), len(result.audio) > 0) == ("abort", writing.num_output_tokens, True)
    assert joined(list(busy)).finish_reason == "abort"
    step()
    assert_idle(thinker)
    assert_idle(talker)
    assert remembered_requests(assembly.root) == []


def test_either_stages_error_ends_its_request_alone(dictated, voice, monkeypatch):
    make, saying = dictated
    engine = (assembly := make()).engine
    runs_out = attrs.evolve(
        saying("Hi"), additional_information={"ids": saying("Half a").additional_information["ids"][:-1]}
    )
    no_code = saying("Hello there.", talker={"allowed_token_ids": [5], "bad_words": [[5]]})
    *bad, good = engine.generate([runs_out, no_code, saying("Hi", talker={"top_p": 2}), saying("Fine.")])
    assert [(x.text, x.error.split()[:3]) for x in bad[::2]] == [
        ("Half a", ["the", "logits", "processor"]),
        (None, ["talker:", "top_p:", "Expected"]),
    ]
    assert bad[1].error.startswith("talker: no token")
    assert_sounds_like(good, spoken(voice, ["Fine."]))

    with monkeypatch.context() as patch:
        patch.setattr(assembly.stages[1].loop.runner, "sample_tokens", lambda *_: 1 / 0)
        assert "cut short by ZeroDivisionError" in joined(list(engine.stream(saying("Broken.")))).error
    assert assembly.root.failure
    engine.generate([saying("...")])
    assert not assembly.root.failure
    assert_sounds_like(engine.generate([saying("Fine.")])[0], good.audio)


def test_each_stage_has_its_own_keys():
    keys = "stages.talker.model=qwen3_tts_0_6b", "stages.thinker.model.path=a,${b}", "scheduler.max_batch=3"
    thinker, talker = compose(["+runner=omni", *keys, "stages.talker.scheduler.max_batch=5"])["stages"].values()
    assert (thinker["model"]["path"], talker["model"]["path"]) == ("a,${b}", "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice")
    assert (thinker["scheduler"]["max_batch"], talker["scheduler"]["max_batch"]) == (3, 5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["+runner=omni", "model=demo_voice"], "stages.thinker.model or stages.talker.model"),
        (["+runner=omni", "model.path=x"], "stages.thinker.model.path or"),
        (["+runner=omni", "stages.talker.model=demo_vioce"], "Did you mean 'demo_voice'"),
        (["+runner=omni", "stages.talker.max_led=3"], "Did you mean 'stages.talker.max_lead'"),
        (["+runner=omni", "stages.thinker.model=demo_voice"], "stages.thinker: 'bundled:demo_voice' is a speech model"),
        (["+runner=ar", "stages.thinker.model.path=x"], "unknown key 'stages.thinker.model.path'"),
    ],
)
def test_a_misplaced_key_is_named(keys, cause, capsys):
    assert (main(keys), cause in capsys.readouterr().err) == (2, True)


def test_a_benchmark_makes_a_frame_for_each_token(tiny_omni, tmp_path):
    job = arguments("omni", tiny_omni.folder, f"stages.talker.model.path={DEMO}", "task=bench", mode="kernels")
    assert main(["+runner=omni", *job, "bench.output_tokens=10", "bench.concurrency=2", f"output={tmp_path}"]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["output_tokens"], metrics["audio_s"]) == (20, pytest.approx(20 * 0.08))


def test_a_thinker_needs_a_tokenizer(tiny_llama):
    with pytest.raises(ConfigError, match="no tokenizer"):
        load("omni", tiny_llama)


@pytest.mark.parametrize("group", ["compile", "scheduler", "cache"])
def test_a_stage_follows_every_top_level_key(group):
    tree = compose(["+runner=omni", "compile.fused_products=true"])
    assert [stage[group] for stage in tree["stages"].values()] == [tree[group]] * 2
