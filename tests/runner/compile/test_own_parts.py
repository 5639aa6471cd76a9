"""A user's sampler and MTP head are compiled as they are, and are never stale."""

import inspect
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from omnirun import ConfigError, Request, parts
from omnirun.testing import Harness
from tests.helpers.manual import import_example
from tests.helpers.mixed_requests import assert_same
from tests.helpers.support import ROOT, TINY_TTS, build, load, overrides

SIGMA = "runner.sampler._target_=my_parts.SigmaSampler"
SHALLOW = "runner.mtp_head._target_=shallow_head.ShallowHead"
REQUESTS = [
    Request(text="Hello" + "!" * n, seed=n, temperature=3, max_tokens=3 + n, ignore_eos=True, export=["codes"])
    for n in range(3)
]
# Inductor leaves a matrix product and a scatter-add to the C++ library. These show from inside, and do no work.
BOOKKEEPING = {"aten::resolve_conj", "aten::to"}


@pytest.fixture
def own_parts(request, tmp_path, monkeypatch, speech_engine):
    """The overrides for the tutorial's sampler, and for one of the examples' heads."""
    import_example("experiments.md", "class SigmaSampler", tmp_path / "my_parts.py", monkeypatch)
    if request.param == "shallow":
        return SIGMA, SHALLOW, "+runner.mtp_head.codebooks=3"
    shape = speech_engine.info()["hidden_size"], 15, 32
    save_file({"weights": torch.randn(shape, generator=torch.Generator().manual_seed(0))}, tmp_path / "head")
    return SIGMA, "runner.mtp_head._target_=one_pass_head.OnePassHead", f"+runner.mtp_head.weights={tmp_path / 'head'}"


each_head = pytest.mark.parametrize("own_parts", ["shallow", "one_pass"], indirect=True)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def aten_ops(function, *args):
    """Those that it calls itself, and not those inside another op."""
    with torch.profiler.profile() as profile:
        function(*args)
    outermost = (x for x in profile.events() if not x.cpu_parent or x.cpu_parent.name.startswith("omnirun_"))
    return {event.name for event in outermost if event.name.startswith("aten::")}


@pytest.mark.extended
@each_head
def test_they_are_compiled_and_give_what_they_give_eagerly(own_parts, tmp_path):
    engine = load("ar_mtp", TINY_TTS, *own_parts, mode="compiled")
    eager = load("ar_mtp", TINY_TTS, *own_parts, mode="kernels")
    assert_same(engine.generate(REQUESTS), eager.generate(REQUESTS))
    kernels = {"backbone": "kernel", "codec": "kernel"}
    assert engine.info()["parts"] == kernels | {"sampler": "compiled", "mtp_head": "compiled"}
    assert eager.info()["parts"] == kernels | {"sampler": "eager", "mtp_head": "eager"}

    settings = *overrides(TINY_TTS, "compiled"), *own_parts
    harness = Harness("ar_mtp", *settings)
    step = harness.start(3)
    calls = {
        harness.parts.sampler: (step.logits, step.slots, step.positions),
        harness.parts.mtp_head: (step.hidden, step.tokens, step.slots, step.positions),
    }
    for part, args in calls.items():
        assert aten_ops(part, *args) - BOOKKEEPING
        assert aten_ops(harness.synchronized(part), *args) <= BOOKKEEPING

    code = "import sys, omnirun; print(omnirun.load('ar_mtp', *sys.argv[1:]).info(), 'torch._dynamo' in sys.modules)"
    path = os.pathsep.join([str(tmp_path), str(ROOT / "examples"), os.environ.get("PYTHONPATH", "")])
    options = {"env": os.environ | {"PYTHONPATH": path, "PATH": ""}, "capture_output": True, "text": True}
    warm = subprocess.run([sys.executable, "-c", code, *settings], **options)
    assert warm.stdout.strip() == f"{engine.info()} False", warm.stderr


@pytest.mark.replay
@each_head
def test_they_replay(own_parts):
    # The sampler leaves two of the requests no token to draw, and a failed request has only its finished chunks.
    common = *own_parts, "runner.audio_streamer.chunk_frames=[1]"
    sizes = "scheduler.max_batch=4", "runner.input_batch.short_span=9999", "scheduler.max_step_tokens=8"
    assembly = build("ar_mtp", TINY_TTS, *common, *sizes, mode="graphs")
    assert_same(assembly.engine.generate(REQUESTS), load("ar_mtp", TINY_TTS, *common).generate(REQUESTS))
    assert (assembly.counts()["graph_replays"] > 0, assembly.counts()["graph_fallbacks"]) == (True, 0)


def test_a_head_that_stops_early_draws_the_default_heads_first_codes(speech_engine):
    request = Request(text="Hello.", seed=1, max_tokens=1, ignore_eos=True, export=["codes"])
    [whole] = speech_engine.generate([request])[0].tensors["codes"].tolist()
    engine = load("ar_mtp", TINY_TTS, SHALLOW, "+runner.mtp_head.codebooks=5", mode="kernels")
    assert engine.generate([request])[0].tensors["codes"].tolist() == [whole[:5] + [0] * 11]


class Favourite(torch.nn.Module):
    """Always draws `token + offset`. It is a module, and its table is not contiguous."""

    def __init__(self, config, context):
        super().__init__()
        self.token = 5
        self.offset = torch.nn.Buffer(torch.zeros(1, dtype=torch.int64, device=context.device))
        self.table = torch.eye(context.vocab_size, device=context.device).T
        self.admitted = []

    def admit(self, slot, request):
        self.admitted.append(request.id)

    def forward(self, logits, slots, positions):
        return (logits + 1e4 * self.table[self.token + self.offset]).argmax(1)


def drawn(assembly):
    [result] = assembly.engine.generate([Request(token_ids=[5], max_tokens=2)])
    return result.token_ids, assembly.parts["sampler"]


@pytest.mark.extended
def test_a_change_after_warm_up_takes_effect(tiny_llama, caplog):
    assembly = build("ar", tiny_llama, f"runner.sampler._target_={__name__}.Favourite", mode="compiled")
    sampler = assembly.loop.runner.parts.sampler
    assert drawn(assembly) == ([5, 5], "compiled")
    sampler.offset += 1
    assert drawn(assembly) == ([6, 6], "compiled")
    sampler.offset = torch.tensor([2])
    assert drawn(assembly) == ([7, 7], "compiled")
    sampler.token = 10
    assert drawn(assembly) == ([12, 12], "eager")
    sampler.token = 20
    assert drawn(assembly) == ([22, 22], "eager")
    assert warnings(caplog) == ["the sampler runs eagerly, since sampler.token has changed since it was compiled"]
    assert assembly.counts()["recompiles"] == 1


@pytest.mark.replay
def test_a_change_under_cuda_graphs_raises(tiny_llama):
    assembly = build("ar", tiny_llama, f"runner.sampler._target_={__name__}.Favourite", mode="graphs")
    sampler = assembly.loop.runner.parts.sampler
    sampler.offset += 1
    assert drawn(assembly)[0] == [6, 6]
    sampler.token = 10
    with pytest.raises(RuntimeError, match=r"sampler\.token has changed since the CUDA graphs were recorded"):
        drawn(assembly)
    sampler.token = 5
    assert drawn(assembly)[0] == [6, 6]


class ReadsAValue(parts.GumbelSampler):
    def __call__(self, logits, slots, positions):
        if logits.max() > 0:  # here
            logits = 2 * logits
        return super().__call__(logits, slots, positions)


class BranchesOnTheBatch(parts.GumbelSampler):
    def __call__(self, logits, slots, positions):
        if len(slots) == 1:  # here
            logits = -logits
        return super().__call__(logits, slots, positions)


class Counts(parts.GumbelSampler):
    calls = 0

    def __call__(self, logits, slots, positions):
        self.calls += 1  # here
        return super().__call__(logits, slots, positions)


class KeepsItsInput(parts.GumbelSampler):
    def __call__(self, logits, slots, positions):
        self.last = logits  # here
        return super().__call__(logits, slots, positions)


def marked_line(cls):
    lines, first = inspect.getsourcelines(cls)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if '# here' in line)}:"


@pytest.mark.extended
@pytest.mark.parametrize("cls", [ReadsAValue, BranchesOnTheBatch, Counts, KeepsItsInput])
def test_a_part_that_cannot_be_compiled_runs_eagerly_by_itself(cls, caplog, monkeypatch):
    override = f"runner.sampler._target_={__name__}.{cls.__name__}"
    expected = load("ar_mtp", TINY_TTS, override, mode="kernels").generate(REQUESTS)
    for _ in "cold", "warm":
        caplog.clear()
        engine = load("ar_mtp", TINY_TTS, override, mode="compiled")
        assert_same(engine.generate(REQUESTS), expected)
        assert [engine.info()["parts"][name] for name in ("sampler", "mtp_head")] == ["eager", "compiled"]
        [warning] = warnings(caplog)
        assert f"the sampler cannot be compiled, and runs eagerly: {marked_line(cls)}" in warning
        monkeypatch.setattr(torch, "compile", None)  # a later start does not try again


@pytest.mark.replay
def test_a_part_that_counts_in_python_is_refused_under_cuda_graphs(tiny_llama):
    with pytest.raises(ConfigError, match=f"{marked_line(Counts)} each call changes sampler.calls"):
        load("ar", tiny_llama, f"runner.sampler._target_={__name__}.Counts", mode="graphs")
