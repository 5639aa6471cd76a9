"""The Triton kernels against plain statements of what they compute, and their builds for NVIDIA cards."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from omnirun.kernels import PYTORCH, Attention
from omnirun.kernels.store import store as plain_store
from tests.helpers.support import HAS_GPU, ROOT

pytest.importorskip("triton")
from omnirun.kernels.gpu import attention, draw, experts, short_attention, store

pytestmark = pytest.mark.triton

DEVICE = "cuda" if HAS_GPU else "cpu"
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES = list(TOLERANCE) if HAS_GPU else [torch.float32, torch.float16]  # the interpreter's bfloat16 dot is wrong
PAGED = Attention.of(store.store, attention.attend).run
ATTEND = Attention.of(plain_store, attention.attend).run  # for many rows, where interpreting the KV write is slow
# Query heads for each KV head, KV heads, head size, and whether queries and keys are normed.
SHAPES = {"talker": (2, 2, 128, True), "smollm2": (3, 1, 64, False), "odd": (7, 1, 12, True), "one": (1, 2, 96, False)}


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def check(run, shape, dtype, spans, block_size, pages, window=0, padding=0):
    """A span is a first position and a length. Padding rows come first, all at position 0 of one more slot."""
    group, kv_heads, dim, normed = SHAPES[shape]
    heads, slots = group * kv_heads, len(spans) + 1
    tables = torch.randperm(slots * pages, generator=torch.Generator().manual_seed(0)).view(slots, pages)
    cache = torch.full((2, slots * pages, kv_heads, block_size, dim), torch.nan, dtype=dtype)
    norm = (1 + noise(heads + kv_heads, dim, seed=0) / 8).to(dtype) if normed else None
    turns = torch.polar(torch.ones(1), 3 * noise(max(map(sum, spans)), dim // 2, seed=1))
    rows, expected, written = [], [], cache.double()
    for slot, (start, length) in [(len(spans), (0, spans[0][1]))] * padding + list(enumerate(spans)):
        qkv = noise(start + length, heads + 2 * kv_heads, dim, seed=2 + slot).to(dtype)
        qk, values = qkv.double().split([heads + kv_heads, kv_heads], 1)
        if normed:
            qk = qk / (qk.square().mean(2, keepdim=True) + 1e-6).sqrt() * norm
        turned = torch.complex(*qk.chunk(2, 2)) * turns[: len(qk), None]
        queries, keys = torch.cat([turned.real, turned.imag], 2).split([heads, kv_heads], 1)
        for position in range(start + length):
            block, offset = tables[slot, position // block_size % pages], position % block_size
            for target in [written] if position >= start else [written, cache]:
                target[:, block, :, offset] = torch.stack([keys[position], values[position]])
            if position >= start:
                seen = slice(max(position + 1 - window, 0) if window else 0, position + 1)
                past_keys, past_values = (x[seen].repeat_interleave(group, 1) for x in (keys, values))
                weights = (torch.einsum("hd,thd->ht", queries[position], past_keys) / dim**0.5).softmax(1)
                expected.append(torch.einsum("ht,thd->hd", weights, past_values).flatten())
                rows.append((qkv[position], torch.tensor(slot), torch.tensor(position)))

    lengths = [spans[0][1]] * padding + [length for _, length in spans]
    bound = min(len(turns), window - 1 + max(lengths)) if window else len(turns)
    groups = torch.tensor([(lengths.count(length), length, bound) for length in dict.fromkeys(lengths)])
    qkv, *places = (torch.stack(column).to(DEVICE) for column in zip(*rows, strict=True))
    cache, rope = cache.to(DEVICE), torch.stack([turns.real, turns.imag], 1).to(DEVICE)
    norm = norm.to(DEVICE) if normed else None
    actual = run(qkv, norm, rope, 1e-6, *cache, tables.to(DEVICE), *places, groups, window)
    for ours, right in (actual, torch.stack(expected)), (cache, written):
        torch.testing.assert_close(
            ours.cpu().double(), right, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], equal_nan=True
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "spans", "block_size"),
    [
        ("talker", [(0, 1), (15, 1), (16, 1), (63, 1), (64, 1)], 16),  # the borders of blocks and tiles
        ("smollm2", [(2, 1), (127, 1), (128, 1), (400, 1)], 16),  # split, and some splits are empty
        ("odd", [(2200, 1)], 79),  # the most splits
        ("one", [(5, 1), (33, 1), (3, 7)], 1),  # beside a prefill
    ],
)
def test_paged_attention(shape, dtype, spans, block_size):
    check(PAGED, shape, dtype, spans, block_size, pages=-(-max(map(sum, spans)) // block_size), padding=2)


@pytest.mark.parametrize(("window", "length"), [(1, 1), (20, 3), (72, 2)])
def test_a_window_on_a_ring(window, length):
    spans = [(0, length), (window - 1, length), (3 * window + 5, length)]
    check(PAGED, "smollm2", torch.float32, spans, window + length - 1, pages=1, window=window, padding=1)


@pytest.fixture
def no_gather(monkeypatch):
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda *_: pytest.fail("a mask was built"))


@pytest.mark.usefixtures("no_gather")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "spans", "block_size"),
    [
        ("talker", [(9, 1), (0, 65)], 16),  # beside a decode, and one row past a tile
        ("smollm2", [(3, 5), (100, 33), (0, 33)], 7),  # a later chunk; two in a group; a tile ends within a row's heads
        ("odd", [(63, 32)], 1),
    ],
)
def test_a_long_prefill_needs_no_mask(shape, dtype, spans, block_size):
    check(ATTEND, shape, dtype, spans, block_size, pages=-(-max(map(sum, spans)) // block_size))


@pytest.mark.parametrize(("window", "length"), [(1, 40), (72, 40), (72, 8)])
def test_a_lone_head_with_a_window_on_a_ring(window, length):
    spans = [(0, length), (3 * window + 5, length)]
    check(ATTEND, "one", torch.float32, spans, window + length - 1, pages=1, window=window)


def test_a_lone_head_with_a_split_context():
    check(ATTEND, "one", torch.float32, [(2, 1), (400, 1)], 16, pages=26)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_soft_cap_and_blocks_that_left_the_window(rows):
    queries, keys, values = 4 * noise(rows, 1, 16, seed=0), noise(96, 16, seed=1), noise(96, 16, seed=2)
    positions = torch.arange(96 - rows, 96)
    distance = positions[:, None] - torch.arange(96)
    hidden = (distance < 0) | (distance >= 20)
    scores = 2 * torch.tanh(queries[:, 0].double() @ keys.double().T / 4 / 2)
    expected = scores.masked_fill(hidden, -torch.inf).softmax(1) @ values.double()
    keys[hidden.all(0)] = values[hidden.all(0)] = torch.nan
    cache = keys.view(6, 1, 16, 16), values.view(6, 1, 16, 16)
    tensors = queries, *cache, torch.arange(6)[None], torch.zeros_like(positions), positions
    actual = attention.attend(*(x.to(DEVICE) for x in tensors), torch.tensor([[1, rows, 96]]), 20, 2.0)
    torch.testing.assert_close(actual.cpu().double(), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("capability", ["86", *(pytest.param(x, marks=pytest.mark.slow) for x in ("80", "90"))])
def test_attention_builds_once_and_fits_the_smallest_card(capability, tmp_path):
    cases = "talker", "gemma2", "float32", "codec", "copy"
    built = json.loads(offline("offline_attention", capability, *cases, cache=tmp_path))
    for name in "talker", "gemma2", "float32":
        assert built[name]["kernels"] == ["_attend_prefill"]
        assert built[name]["tensor_cores"] == (name != "float32")
        assert built[name]["shared_bytes"] <= (227 if capability == "90" else 99) * 1024
    assert built["copy"]["kernels"] == ["_copy_rows"]

    # The two products of one head with a tile of 64 x 64 are 64 for each of 128 threads. Padded, they are 1,024.
    assert built["codec"]["kernels"] == ["_attend"]
    assert not built["codec"]["tensor_cores"]
    assert built["codec"]["float32_products"] < 256


def test_a_wide_heads_prefill_builds_once_and_fits_a_t4(tmp_path):
    built = json.loads(offline("offline_attention", "75", "float16", cache=tmp_path))["float16"]
    assert built["kernels"] == ["_attend_prefill"]
    assert built["shared_bytes"] <= 64 * 1024


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "block_size"), [("talker", 16), ("odd", 5), ("one", 32)])
def test_short_attention(shape, dtype, block_size):
    for spans in [(0, 2), (0, 2)], [(0, 1), (2, 1), (block_size - 1, 1)]:
        check(short_attention.store_and_attend, shape, dtype, spans, block_size, pages=1, padding=2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "width", "inner"), [(1, 64, 32), (35, 72, 40)])
def test_experts(dtype, rows, width, inner):
    """Weights are padded with NaN, and so are those of an expert that no row chooses."""
    x, scores = noise(rows, width, seed=0).to(dtype), (noise(rows, 5, seed=1) - 30 * torch.eye(5)[3]).to(dtype)
    gate_up, down = ((noise(5, n + 7, m, seed=2) / m**0.5).to(dtype) for n, m in ((2 * inner, width), (width, inner)))
    gate, up = torch.einsum("ri,eoi->reo", x.double(), gate_up[:, :-7].double()).chunk(2, 2)
    every = torch.einsum("rei,eoi->reo", gate * gate.sigmoid() * up, down[:, :-7].double())
    shares = scores.double().softmax(1)
    expected = (every * (shares * (shares >= shares.topk(3).values[:, -1:]))[..., None]).sum(1)
    for weight in gate_up, down:
        weight[3] = weight[:, -7:] = torch.nan
    for mix in experts.mix, PYTORCH.mix(None):
        actual = mix(*(value.to(DEVICE) for value in (x, scores, gate_up, down)), inner, 3, False)
        torch.testing.assert_close(actual.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def drawn(scores, knobs, seeds, counters):
    return draw.draw(*(x.to(DEVICE) for x in (scores, knobs, seeds, counters))).tolist()


@settings(max_examples=20)
@given(
    vocab=st.sampled_from([1, 7, 300, 3072]),
    temperature=st.sampled_from([0.9, 0, 1e-4, 50]),
    top_k=st.integers(1, 3072),
    top_p=st.sampled_from([1, 1e-6, 0.5, 0.95]),
    seed=st.integers(0, 2**63 - 1),
    ties=st.booleans(),
)
@example(vocab=20000, temperature=1.5, top_k=9000, top_p=0.9, seed=2**63 - 1, ties=False)
@example(vocab=20000, temperature=0, top_k=1, top_p=1, seed=0, ties=True)
@example(vocab=300, temperature=50, top_k=5, top_p=1, seed=1, ties=True)
def test_the_draw_chooses_the_cpus_tokens(vocab, temperature, top_k, top_p, seed, ties):
    scores = 3 * noise(4, vocab, seed=seed)
    scores = scores.round().clamp(max=6) if ties else scores
    scores[:, 1::5] = -torch.inf
    knobs = torch.tensor([[temperature, min(top_k, vocab), top_p]], dtype=torch.float32).repeat(4, 1)
    arguments = scores, knobs, torch.full((4,), seed), torch.arange(4) * 256
    assert drawn(*arguments) == PYTORCH.draw(vocab)(*arguments).tolist()


def test_noise_at_the_very_top_of_its_range_keeps_the_only_token():
    scores = torch.zeros(1, 4096).index_fill(1, torch.tensor(321), 1)
    assert drawn(scores, torch.ones(1, 3), torch.tensor([11527]), torch.tensor([0])) == [321]


@pytest.mark.parametrize("knobs", [(0, 9, 1), (1, 9, 1), (1, 3, 0.5)])
def test_the_draw_ends_with_a_valid_id_whatever_the_scores(knobs):
    nan, inf = torch.nan, torch.inf
    scores = torch.tensor([[nan] * 9, [-inf] * 9, [inf] * 9, [nan, 1, inf] * 3, [3e38, -3e38, 0] * 3, [1, nan, 2] * 3])
    tokens = drawn(scores, torch.tensor([knobs] * 6, dtype=torch.float32), torch.arange(6), torch.arange(6))
    assert all(0 <= token < 9 for token in tokens)


def offline(module, *arguments, cache):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "OMNIRUN_CACHE": str(cache)}
    command = [sys.executable, "-m", f"tests.helpers.{module}", *arguments]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout


@pytest.mark.parametrize("capability", ["80", "90", pytest.param("75", marks=pytest.mark.slow)])
def test_every_kernel_builds_once_at_the_real_shapes(capability, tmp_path):
    built = json.loads(offline("offline_driver", capability, cache=tmp_path))
    assert {kernel["name"] for kernel in built["first"]} == {
        "_store",
        "_attend",
        "_merge",
        "_store_and_attend",
        "_draw",
        "_draw_code",
        "_sort_chunks",
        "_find_limits",
        "_draw_in_chunks",
        "_pick_winner",
        "_multiply",
        "_project",
    }
    assert {bytes.fromhex(kernel["magic"]) for kernel in built["first"]} == {b"\x7fELF"}
    assert built["later"] == []
