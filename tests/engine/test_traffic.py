"""Whatever the engine does around a request, the request gets what it gets alone.

OMNIRUN_SOAK_S=600 runs these for that long in all, with one seed after another.
"""

import itertools
import os
import time
from collections import Counter

import attrs
import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from omnirun import Request
from omnirun.api.call import Call
from omnirun.api.engine import new_call
from omnirun.api.live import LiveRequest
from omnirun.audio.voices import VoiceFolder
from omnirun.config.schema import SchedulerConfig
from omnirun.engine import handle
from omnirun.engine.inputs.processor import InputProcessor, InputSettings
from omnirun.engine.step.loop import StepLoop
from omnirun.kernels.draw import draw
from omnirun.parts import CodePredictorHead, GumbelSampler
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.scheduler import Scheduler
from tests.helpers.hybrids import make_hybrid
from tests.helpers.support import HAS_GPU, TINY_TTS, assert_idle, build, joined, load, stepped

NEAR_TIE = 1e-4
EOS = 230  # the tiny talker's
LONGEST = 48  # positions that any request below can take, with all its updates
RUNNERS = {
    "ar": [
        ("kernels", "cache.block_size=3"),
        ("kernels", "cache.block_size=1", "runner.drafter.max_tokens=3", "runner.drafter.min_match=1"),
        ("kernels", "cache.block_size=2", "runner/drafter=self", "runner.drafter.max_tokens=3"),
        ("pytorch", "cache.block_size=8", "runner.capture.buckets=[3]"),
    ],
    "ar_mtp": [
        ("kernels", "cache.block_size=3", "runner.audio_streamer.chunk_frames=[1,3]"),
        ("kernels", "cache.block_size=4", "runner.audio_streamer.chunk_frames=[2,5]", "runner.capture.buckets=[3]"),
    ],
}


@pytest.fixture(autouse=True)
def one_attempt(monkeypatch):
    """Speech is retried only until some of it is heard, and when that is differs between a stream and a solo run."""
    monkeypatch.setattr(handle, "MAX_ATTEMPTS", 1)


def some(**choices):
    return st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in choices.items()})


def merged(*parts):
    return st.tuples(*parts).map(lambda found: Request(**{name: x for part in found for name, x in part.items()}))


def embeddings(seed, length):
    return torch.randn(12, 48, generator=torch.Generator().manual_seed(seed))[:length]


SAMPLING = some(
    temperature=[0, 0.7, 1.3],
    top_k=[3, 40],
    top_p=[0.8],
    min_p=[0.05],
    repetition_penalty=[1.4],
    frequency_penalty=[0.7, -1.0],
    presence_penalty=[0.5],
    logprobs=[0, 2],
    additional_information=[{"mood": 1}, {"mood": 2}],
)
FIXED = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2),
        "priority": st.sampled_from([0, 0, -1, 1]),
        "export_positions": st.sampled_from(["all", "prompt", "output", "last", "mean"]),
    }
)
EXPORTS = [[], ["hidden"], ["hidden.1", "token_ids"]]
# Prompts share their beginnings, so that they meet in the prefix cache.
TEXT_INPUT = st.one_of(
    st.builds(
        lambda n, tail: {"token_ids": ([5, 6, 7] * 4)[:n] + tail},
        st.integers(1, 10),
        st.lists(st.integers(5, 9), max_size=2),
    ),
    st.builds(lambda *how: {"prompt_embeds": embeddings(*how)}, st.integers(0, 1), st.integers(1, 12)),
)
TEXT_RULES = some(
    allowed_token_ids=[[2, 5, 6, 7], [5, 6, 7, 8]],
    bad_words=[[[5, 5], [6, 7, 5]]],
    logit_bias=[{2: 3.0}, {6: 4.0}],
    min_tokens=[3],
)
SPEECH_RULES = some(
    logit_bias=[{EOS: 9.0}, {EOS: 5.0}], mtp=[{"temperature": 0.5, "top_k": 4}], ignore_eos=[True], min_tokens=[5]
)


def limit(low, high):
    return st.fixed_dictionaries({"max_tokens": st.integers(low, high)})


def spoken(*texts):
    return st.fixed_dictionaries({"text": st.sampled_from(texts)})


def exports(*always):
    return st.sampled_from(EXPORTS).map(lambda names: {"export": [*names, *always]})


WHOLE = {
    "ar": merged(TEXT_INPUT, SAMPLING, TEXT_RULES, FIXED, exports(), limit(0, 30)),
    "ar_mtp": merged(
        spoken("Hi.", "Hi there.", "Hi there, you."),
        some(text_layout=["whole", "incremental"], language=["english"]),
        *(SAMPLING, SPEECH_RULES, FIXED, exports("codes"), limit(0, 20)),
    ),
}
OPENING = {
    "ar": merged(TEXT_INPUT, SAMPLING, TEXT_RULES, FIXED, exports(), limit(0, 4)),
    "ar_mtp": merged(spoken("H", "Hi th"), SAMPLING, SPEECH_RULES, FIXED, exports("codes"), limit(3, 20)),
}
PIECE = {
    "ar": merged(TEXT_INPUT, SAMPLING, TEXT_RULES, limit(0, 4)),
    "ar_mtp": st.sampled_from(["e", "re ", "and then", ". "]) | merged(spoken("so on "), SAMPLING, limit(3, 24)),
}


@attrs.define
class Visitor:
    request: Request
    call: Call  # Unlike a stream, it can be read without waiting.
    pieces: list | None = None  # None unless it was opened
    live: LiveRequest | None = None
    unsent: list = attrs.Factory(list)  # its pieces, then None for the end

    def send(self):
        if (piece := self.unsent.pop(0)) is None:
            self.live.end()
        else:
            self.live.feed(piece)


DRAWS = []  # the arguments of each draw of the latest solo run


def recorded_draw(*inputs):
    DRAWS.append([x.clone() for x in inputs])
    return draw(*inputs)


def recording(context):
    kernels = context.backend.kernels._replace(draw=lambda vocab: recorded_draw, sample=None)
    return attrs.evolve(context, backend=attrs.evolve(context.backend, kernels=kernels))


class RecordingSampler(GumbelSampler):
    def __init__(self, config, context):
        super().__init__(config, recording(context))


class RecordingHead(CodePredictorHead):
    def __init__(self, config, context):
        super().__init__(config, recording(context))


class Solo:
    """Runs a request alone, in a roomy cache, and keeps the scores behind each of its draws."""

    def __init__(self, runner, path):
        parts = [f"runner.sampler._target_={__name__}.RecordingSampler"]
        if runner == "ar_mtp":
            parts.append(f"runner.mtp_head._target_={__name__}.RecordingHead")
        self.engine = load(runner, path, "cache.prefix=false", "scheduler.max_batch=1", *parts, mode="kernels")

    def run(self, visitor):
        DRAWS.clear()
        if visitor.pieces is None:
            return self.engine.generate([visitor.request])[0]
        live = self.engine.open(visitor.request)
        for piece in visitor.pieces:
            live.feed(piece)
        live.end()
        return joined(list(live))

    def nearly_drew(self, index, token):
        scores, *rest = DRAWS[index]
        return draw(scores.index_add(1, torch.tensor([token]), torch.tensor([[NEAR_TIE]])), *rest).item() == token


def choices(result):
    """Every draw's outcome, in order. A stop token has no other codes."""
    frames = result.tensors["codes"].tolist() if "codes" in result.tensors else []
    return [*itertools.chain(*frames), *result.token_ids[len(frames) :]]


def compare(result, solo, expected, tally):
    ours, theirs = choices(result), choices(expected)
    if differing := [index for index, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]]:
        assert solo.nearly_drew(differing[0], ours[differing[0]]), (ours, theirs)
        tally["excused"] += 1
        return

    def cut(whole, part):
        return whole[: len(part)] if result.finish_reason == "abort" else whole

    assert ours == cut(theirs, ours)
    if result.finish_reason != "abort":
        assert (result.finish_reason, result.error) == (expected.finish_reason, expected.error)
        assert result.tensors.keys() == expected.tensors.keys()
    for name, rows in result.tensors.items():
        torch.testing.assert_close(rows, cut(expected.tensors[name], rows), atol=1e-4, rtol=0)
    if result.audio is not None and result.finish_reason != "error":
        np.testing.assert_allclose(result.audio, cut(expected.audio, result.audio), atol=1e-5, rtol=0, strict=True)
    own, alone = ([best[0]["logprob"] for best in r.logprobs or ()] for r in (result, expected))
    assert own == pytest.approx(cut(alone, own), abs=1e-4)
    tally[result.finish_reason] += 1


class Traffic(RuleBasedStateMachine):
    def __init__(self, kind, runners, solo, tally):
        super().__init__()
        self.kind, self.runners, self.solo, self.tally = kind, runners, solo, tally
        self.visitors, self.loop = [], None

    @initialize(
        data=st.data(),
        max_batch=st.sampled_from([4, 2, 3, 1]),
        max_step_tokens=st.sampled_from([7, 64, 13, 3, 1]),
        positions=st.sampled_from([LONGEST, LONGEST + 20, 400]),
        idle_blocks=st.sampled_from([999, 0, 4]),
        overlap=st.booleans(),
    )
    def start(self, data, max_batch, max_step_tokens, positions, idle_blocks, overlap):
        runner = self.runners[data.draw(st.integers(0, len(self.runners) - 1))]
        runner.reset()
        size = runner.context.block_size
        config = SchedulerConfig(max_batch=max_batch, max_step_tokens=max_step_tokens, overlap=overlap)
        num_states = data.draw(st.sampled_from([99, 2])) if runner.recurrent else None
        scheduler = Scheduler(config, BlockPool(-(-positions // size), size, idle_blocks, num_states))
        settings = InputSettings(defaults=Request(), cache_positions=positions, voices=VoiceFolder(None))
        clock = itertools.count(step=0.01).__next__  # by a real one, open speech would be paced differently in each run
        self.loop = StepLoop(
            scheduler, runner, InputProcessor(runner.context.model, settings), clock=clock, adapts_drafts=False
        )
        self.engine, self.step = stepped(self.loop)

    @rule(data=st.data(), count=st.integers(1, 2))
    def arrive(self, data, count):
        for _ in range(count):
            request = attrs.evolve(data.draw(WHOLE[self.kind]), id=str(len(self.visitors)))
            call = new_call(self.engine, streams=True)
            call.add(0, request)
            call.send(wake=False)
            self.visitors.append(Visitor(request, call))

    @rule(data=st.data())
    def open(self, data):
        request = attrs.evolve(data.draw(OPENING[self.kind]), id=str(len(self.visitors)))
        pieces = data.draw(st.lists(PIECE[self.kind], min_size=1, max_size=2))
        call = new_call(self.engine, streams=True)
        self.visitors.append(Visitor(request, call, pieces, LiveRequest(call, request), [*pieces, None]))
        self.tally["updates"] += len(pieces)

    @precondition(lambda self: any(visitor.unsent for visitor in self.visitors))
    @rule(choice=st.integers(0, 5))
    def feed(self, choice):
        waiting = [visitor for visitor in self.visitors if visitor.unsent]
        waiting[choice % len(waiting)].send()

    @precondition(lambda self: self.visitors)
    @rule(back=st.integers(1, 6))
    def abort(self, back):
        self.engine.abort(str(len(self.visitors) - back))

    @rule(count=st.sampled_from([1, 2, 3, 7, 15]))
    def advance(self, count):
        for _ in range(count):
            self.step()

    def teardown(self):
        if self.loop is None:
            return
        for visitor in self.visitors:
            while visitor.unsent:
                self.advance(5)
                visitor.send()
        assert not all(self.step() for _ in range(20_000)), "the engine makes no progress"
        assert_idle(self.loop)
        self.tally.update(attrs.asdict(self.loop.scheduler.counts))
        for visitor in self.visitors:
            chunks = list(iter(visitor.call.poll, None))
            expected = self.solo.run(visitor)
            assert len(DRAWS) >= len(choices(expected))
            compare(joined(chunks), self.solo, expected, self.tally)


def drive(machine, seed, examples):
    unchecked = list(hypothesis.HealthCheck)
    settings = hypothesis.settings(max_examples=examples, stateful_step_count=25, suppress_health_check=unchecked)
    run_state_machine_as_test(hypothesis.seed(seed)(machine), settings=settings)


@pytest.mark.parametrize(
    ("kind", "examples"), [("ar", 60), ("ar_mtp", 7), pytest.param("ar_mtp", 14, marks=pytest.mark.slow)]
)
def test_every_request_gets_its_solo_output(kind, examples, tiny_llama):
    path, tally = tiny_llama if kind == "ar" else TINY_TTS, Counter()
    sizes = "scheduler.max_batch=4", "cache.num_blocks=400"
    runners = [build(kind, path, *sizes, *extra, mode=mode).loop.runner for mode, *extra in RUNNERS[kind]]
    solo, deadline = Solo(kind, path), time.monotonic() + float(os.environ.get("OMNIRUN_SOAK_S", 0)) / len(RUNNERS)
    for seed in itertools.count():
        drive(lambda: Traffic(kind, runners, solo, tally), seed, examples)
        if time.monotonic() > deadline:
            break
    print(f"\n{kind}: {dict(tally)}")
    drafts = ["accepted_draft_tokens"] if kind == "ar" else []
    assert all(tally[x] for x in ("stop", "length", "abort", "updates", "preemptions", "prefix_hit_tokens", *drafts))
    assert tally["excused"] <= 0.01 * tally["length"]


@pytest.mark.parametrize(
    "family",
    ["qwen3_5_text", *(pytest.param(x, marks=pytest.mark.slow) for x in ("lfm2", "mamba2", "granitemoehybrid"))],
)
def test_traffic_on_recurrent_layers(family, make_text_model):
    path, tally = make_hybrid(make_text_model, family)[1], Counter()
    sizes = "scheduler.max_batch=4", "cache.num_blocks=400"
    runners = [build("ar", path, *sizes, *extra, mode=mode).loop.runner for mode, *extra in RUNNERS["ar"]]
    solo = Solo("ar", path)
    drive(lambda: Traffic("ar", runners, solo, tally), seed=0, examples=20)
    assert all(tally[x] for x in ("length", "abort", "updates", "preemptions", "prefix_hit_tokens"))
    assert 0 < tally["accepted_draft_tokens"] < tally["draft_tokens"]
    assert tally["excused"] <= 1


@pytest.mark.replay
@pytest.mark.parametrize("kind", ["ar", pytest.param("ar_mtp", marks=[] if HAS_GPU else pytest.mark.slow)])
def test_traffic_on_cuda_graphs(kind, tiny_llama):
    path, tally = tiny_llama if kind == "ar" else TINY_TTS, Counter()
    sizes = "scheduler.max_batch=4", "cache.num_blocks=400", "runner.input_batch.short_span=40"
    variants = [extra for _, *extra in RUNNERS[kind][:2]]
    runners = [build(kind, path, *sizes, *x, mode="triton" if HAS_GPU else "graphs").loop.runner for x in variants]
    solo = Solo(kind, path)
    drive(lambda: Traffic(kind, runners, solo, tally), seed=0, examples=20 if HAS_GPU else 5)
    assert all(tally[x] for x in ("length", "abort", "updates", "preemptions", "prefix_hit_tokens"))
    assert tally["excused"] <= 1


@pytest.mark.parametrize("kind", RUNNERS)
def test_no_feature_recompiles(kind, make_text_model):
    path = make_text_model("qwen3", head_dim=32)[1] if kind == "ar" else TINY_TTS
    drafts = ["runner.drafter.max_tokens=3", "runner.drafter.min_match=1"] if kind == "ar" else []
    assembly = build(kind, path, "scheduler.max_batch=4", "cache.num_blocks=400", *drafts, mode="compiled")
    solo, tally = Solo(kind, path), Counter()
    with torch.compiler.set_stance("fail_on_recompile"):
        drive(lambda: Traffic(kind, [assembly.loop.runner], solo, tally), seed=0, examples=20 if drafts else 5)
    assert (assembly.compiler.mode, assembly.compiler.recompiles) == ("inductor", 0)
    assert tally["length"] > 20
