"""The engine with CUDA graphs, against itself on the CPU. Without a GPU these run on simulated_cuda.py."""

import contextlib

import attrs
import numpy as np
import pytest
import torch
import transformers

from omnirun import ConfigError, Request, parts
from omnirun.config.schema import CompileConfig
from omnirun.kernels import PYTORCH, AttentionShape
from omnirun.runner.compile.kernel_choice import choose_kernels
from omnirun.runner.compile.policy import BuildPolicy
from omnirun.system import machine
from tests.helpers.mixed_requests import assert_same, traffic
from tests.helpers.support import HAS_GPU, TINY_TTS, assert_idle, build, joined, load, submit

pytestmark = pytest.mark.replay
simulated_only = pytest.mark.skipif(HAS_GPU, reason="looks inside the simulated card, or would break a real one")

SMALL = "scheduler.max_batch=5", "scheduler.max_step_tokens=12", "runner.input_batch.short_span=9999"


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_against_the_cpu(runner, path, requests, *extra, mode="graphs"):
    assembly = build(runner, path, *SMALL, *extra, mode=mode)
    with no_waiting():
        results = assembly.engine.generate(requests)
    assert_same(results, load(runner, path, *extra).generate(requests))
    return assembly


@pytest.mark.parametrize("runner", ["ar", "ar_mtp"])
def test_every_step_is_replayed_and_none_waits(runner, tiny_llama):
    mode = "triton" if HAS_GPU else "graphs"
    assembly = check_against_the_cpu(runner, tiny_llama if runner == "ar" else TINY_TTS, traffic(runner), mode=mode)
    counts = assembly.loop.runner.parts.capture.counts
    assert counts.graph_replays > 20
    assert counts.padded_rows > 0
    assert counts.graph_fallbacks == 0
    assert assembly.graph_bytes > 0 or HAS_GPU  # a real card counts whole pages, and other programs' too
    assert_idle(assembly.loop)


def test_long_prompts_and_embeddings_run_without_a_graph_or_a_wait(tiny_llama):
    embeddings = torch.randn(5, 48, generator=torch.Generator().manual_seed(0))
    requests = [*traffic("ar", 4), Request(prompt_embeds=embeddings, max_tokens=4, temperature=0)]
    assembly = check_against_the_cpu("ar", tiny_llama, requests, "runner.input_batch.short_span=30")
    assert assembly.loop.runner.parts.capture.counts.graph_fallbacks > 0


def test_neither_a_grammar_nor_a_banned_string_waits(make_text_model):
    _, folder = make_text_model(vocab_size=380)
    transformers.Qwen2TokenizerFast.from_pretrained(TINY_TTS).save_pretrained(folder)
    requests = [Request(token_ids=[9], regex="[0-9]{6}", max_tokens=6, seed=0), *traffic("ar", 2)]
    requests.append(Request(token_ids=[9], regex="[ab]{6}", bad_words=["ab", "ba"], max_tokens=6, seed=0))
    check_against_the_cpu("ar", folder, requests)


@simulated_only
def test_a_decode_step_uploads_only_its_new_blocks(card, tiny_llama):
    loop = build("ar", tiny_llama, *SMALL, mode="graphs").loop
    for prompt in [5, 6], [7]:
        submit(loop, Request(token_ids=prompt, max_tokens=40, ignore_eos=True))
    loop.step()
    loop.step()
    card.uploads = 0
    for _ in range(20):
        loop.step()
    assert card.uploads == 2 * len(["a place in a table", "a block"])


def test_recording_leaves_running_requests_untouched():
    sizes = "scheduler.max_batch=2", "runner.audio_streamer.chunk_frames=[1,2]"
    loop, requests = build("ar_mtp", TINY_TTS, *sizes, mode="graphs").loop, traffic("ar_mtp", 2)
    streams = [submit(loop, request)[1] for request in requests]
    for _ in range(4):
        loop.step()
    with machine.own_modes(loop.runner.context.backend.device):
        loop.runner.parts.capture.capture()
    while loop.has_work:
        loop.step()
    assert_same(map(joined, streams), load("ar_mtp", TINY_TTS).generate(requests))


@simulated_only
def test_graphs_share_one_pool_largest_first(card, tiny_llama, monkeypatch):
    recorded, sample = [], parts.GumbelSampler.__call__

    def logged(self, logits, *rest):
        recorded.extend([len(logits)] if card.recording else [])
        return sample(self, logits, *rest)

    monkeypatch.setattr(parts.GumbelSampler, "__call__", logged)
    assembly = build("ar", tiny_llama, "scheduler.max_batch=30", mode="graphs")
    assert recorded == [30, 24, 16, 8, 4, 2, 1]
    [pool] = card.pools.values()
    assert pool <= assembly.graph_bytes < 2 * pool


@simulated_only
def test_the_cache_leaves_room_for_graphs_and_steps(card, tiny_llama, monkeypatch):
    monkeypatch.setattr("omnirun.runner.parts.capture.DRIVER_BYTES", 0)
    sizes = "scheduler.max_batch=16", "scheduler.max_step_tokens=16", "cache.block_size=4"
    card.total = 3_400_000
    assembly = build("ar", tiny_llama, *sizes, "cache.memory_fraction=1", mode="graphs")
    assert assembly.loop.scheduler.pool.size < 16 * 256 // 4
    requests = [Request(token_ids=[3 + i] * (250 if i == 15 else 1), max_tokens=4, ignore_eos=True) for i in range(16)]
    assert {result.finish_reason for result in assembly.engine.generate(requests)} == {"length"}


@simulated_only
@pytest.mark.parametrize(
    ("total", "capability", "override", "message"),
    [
        (2**30, (9, 0), "cache.num_blocks=1000000", "has memory for"),
        (500_000, (9, 0), "cache.num_blocks=4", "a batch of 32 needs"),
        (1_500_000, (9, 0), "cache.num_blocks=4", "ran out of memory while the engine started"),
        (2**30, (9, 0), "model.quantize=int8", "model.quantize works only on a CPU"),
        (2**30, (7, 5), "model.dtype=bfloat16", "has no bfloat16"),
    ],
)
def test_what_a_card_cannot_do_is_refused(card, tiny_llama, total, capability, override, message):
    card.total, card.capability = total, capability
    with pytest.raises(ConfigError, match=message):
        build("ar", tiny_llama, override, mode="graphs")


@pytest.mark.parametrize(
    ("capability", "dtype", "error"), [((8, 0), torch.bfloat16, 0.05), ((7, 5), torch.float16, 0.006)]
)
def test_sixteen_bits_stay_close(capability, dtype, error, monkeypatch):
    if HAS_GPU and torch.cuda.get_device_capability() < capability:
        pytest.skip("this card is older")
    monkeypatch.setattr("omnirun.system.machine.has_bfloat16", lambda device: capability >= (8, 0))
    sizes = "scheduler.max_batch=1", "runner.audio_streamer.chunk_frames=[1]"
    assembly = build("ar_mtp", TINY_TTS, "model.dtype=auto", *sizes, mode="triton" if HAS_GPU else "graphs")
    model = assembly.loop.runner.context.model
    assert model.backbone.dtype == dtype
    assert model.speech.mtp.decoder.dtype == (torch.float32 if dtype == torch.float16 else dtype)
    request = Request(text="Hello.", max_tokens=3, ignore_eos=True, export=["hidden"], export_positions="prompt")
    [ours], [exact] = assembly.engine.generate([request]), load("ar_mtp", TINY_TTS).generate([request])
    assert (ours.tensors["hidden"] - exact.tensors["hidden"]).norm() < error * exact.tensors["hidden"].norm()
    assert np.isfinite(ours.audio).all()
    assert len(ours.audio) == len(exact.audio)


class Shifted(parts.GumbelSampler):
    """Favours a token that each request chooses. This one keeps the rules of a graph, and each below breaks one."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.favoured = torch.zeros(context.num_slots, dtype=torch.int64, device=context.backend.device)

    def admit(self, slot, request):
        super().admit(slot, request)
        self.favoured[slot].fill_(100 + request.sampling.seed)

    def __call__(self, logits, slots, positions):
        return super().__call__(logits.scatter(1, self.chosen(slots)[:, None], 99), slots, positions)

    def chosen(self, slots):
        return self.favoured[slots]


class ReadsAValue(Shifted):
    def chosen(self, slots):
        return torch.stack([self.favoured[slot] for slot in slots.tolist()])


class WaitsOnAdmission(Shifted):
    def admit(self, slot, request):
        super().admit(slot, request)
        self.favoured.copy_(self.favoured.cpu())


class BakesInAValue(Shifted):
    seed = 0

    def admit(self, slot, request):
        super().admit(slot, request)
        self.seed = request.sampling.seed

    def chosen(self, slots):
        return torch.full_like(slots, 100 + self.seed)


class MovesABuffer(Shifted):
    def admit(self, slot, request):
        self.favoured = self.favoured.clone()
        super().admit(slot, request)


@simulated_only
@pytest.mark.parametrize(
    ("part", "error", "message"),
    [
        (Shifted, None, None),
        (ReadsAValue, ConfigError, "a CUDA graph could not be recorded .*a copy to the host"),
        (WaitsOnAdmission, RuntimeError, "synchronizing"),
        (BakesInAValue, RuntimeError, r"sampler\.seed has changed"),
        (MovesABuffer, RuntimeError, r"sampler\.favoured has changed"),
    ],
)
def test_a_planted_fault_is_caught(tiny_llama, part, error, message):
    arguments = "ar", tiny_llama, [attrs.evolve(traffic("ar")[0], seed=1)]
    override = f"runner.sampler._target_={__name__}.{part.__name__}"
    assert set(load(*arguments[:2], override).generate(arguments[2])[0].token_ids) == {101}
    with pytest.raises(error, match=message) if error else contextlib.nullcontext():
        check_against_the_cpu(*arguments, override)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("op", "name"),
    [("store", "KV write"), ("attend", "attention"), ("store_and_attend", "short attention"), ("draw", "draw")],
)
@pytest.mark.parametrize("fault", ["wrong", "unbuildable"])
def test_a_failing_kernel_is_replaced_with_a_warning(op, name, fault, monkeypatch, caplog, tmp_path):
    from omnirun.kernels.gpu import checks, choice

    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path))  # after a failed build, a start waits for all the live ones

    def broken(*arguments, sound=getattr(choice, op)):  # noqa: B008
        if fault == "unbuildable":
            raise RuntimeError("ptxas failed")
        return sound(*arguments).roll(1, -1)

    monkeypatch.setattr(choice, op, broken)
    device = torch.device("cuda", 0)
    kernels = choose_kernels(BuildPolicy(CompileConfig(mode="eager"), device), torch.float32)
    if op == "draw":
        assert kernels.draw(50) is PYTORCH.draw(50)
    else:
        shape = AttentionShape(2, 1, 16, torch.float32, one_block=4)
        monkeypatch.setattr(choice, "MAX_POSITIONS", 4 * (op == "store_and_attend"))
        checks.check_attention(kernels.attention(shape).run, shape, device)
    [warning] = caplog.messages
    assert f"using PyTorch's slower {name}, since the Triton kernel failed its check" in warning
    caplog.clear()
