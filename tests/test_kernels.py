"""Each kernel, in PyTorch and in C++, against a plain statement of what it computes."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from omnirun.kernels import PYTORCH
from omnirun.kernels.linear import Linear, linear
from omnirun.runner.compiler import CompileConfig, Compiler

dtypes = st.sampled_from([torch.float32, torch.bfloat16])
TOLERANCE = {torch.float32: {"atol": 1e-5, "rtol": 1e-5}, torch.bfloat16: {"atol": 1e-2, "rtol": 1e-2}}


@pytest.fixture(scope="module")
def native():
    kernels = Compiler(CompileConfig(mode="eager"), torch.device("cpu")).kernels(torch.float32)
    assert kernels is not PYTORCH, "the C++ kernels did not build"
    return kernels


@pytest.fixture(scope="module", params=["pytorch", "native"])
def kernels(request):
    return PYTORCH if request.param == "pytorch" else request.getfixturevalue("native")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(
    dtype=dtypes,
    batch=st.integers(1, 3),
    length=st.integers(1, 110),
    inputs=st.integers(1, 200),
    outputs=st.integers(1, 100),
    taps=st.sampled_from([1, 2, 7]),
    dilation=st.sampled_from([1, 9]),
)
def test_linear_is_a_convolution(kernels, dtype, batch, length, inputs, outputs, taps, dilation):
    x = noise(batch, length + (taps - 1) * dilation, inputs).to(dtype)
    weight = (noise(outputs, inputs, taps, seed=1) / (inputs * taps) ** 0.5).to(dtype)
    layer = Linear(kernels.pack(weight.transpose(1, 2).flatten(1), taps), None, outputs, taps, dilation)
    expected = F.conv1d(x.double().transpose(1, 2), weight.double(), dilation=dilation).transpose(1, 2)
    torch.testing.assert_close(linear(x, layer).double(), expected, **TOLERANCE[dtype])


@given(
    dtype=dtypes,
    spans=st.lists(st.tuples(st.integers(0, 70), st.sampled_from([1, 2, 19])), min_size=1, max_size=4),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 4),
    dim=st.sampled_from([2, 12, 64, 128]),
    block_size=st.sampled_from([1, 5, 16]),
    window=st.sampled_from([0, 1, 20]),
)
def test_attention_reads_only_its_own_past(kernels, dtype, spans, kv_heads, group, dim, block_size, window):
    pages = -(-90 // block_size)
    order = torch.randperm(len(spans) * pages, generator=torch.Generator().manual_seed(0))
    tables = order.view(len(spans), pages)
    cache = torch.full((2, len(order), kv_heads, block_size, dim), torch.nan, dtype=dtype)
    queries, expected, slots, positions = [], [], [], []
    for slot, (start, count) in enumerate(spans):
        past = torch.arange(start + count)
        own = noise(2, len(past), kv_heads, dim, seed=slot).to(dtype)
        for store, rows in zip(cache, own, strict=True):
            store[tables[slot, past // block_size], :, past % block_size] = rows
        for position in range(start, start + count):
            query = noise(kv_heads * group, dim, seed=100 + position).to(dtype)
            first = max(position + 1 - window, 0) if window else 0
            keys, values = own[:, first : position + 1].double().repeat_interleave(group, 2)
            weights = (torch.einsum("hd,thd->ht", query.double(), keys) / dim**0.5).softmax(1)
            expected.append(torch.einsum("ht,thd->hd", weights, values).flatten())
            queries.append(query)
            slots.append(slot)
            positions.append(position)
    groups = torch.tensor([(1, count, start + count) for start, count in spans])
    actual = kernels.attend(
        torch.stack(queries), *cache, tables, torch.tensor(slots), torch.tensor(positions), groups, window
    )
    torch.testing.assert_close(actual.double(), torch.stack(expected), **TOLERANCE[dtype])


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 12, 1), (0.6, 5, 1), (1.4, 12, 0.7), (0.9, 6, 0.8)])
@pytest.mark.parametrize("varied", ["seeds", "counters"])
def test_draws_follow_the_distribution_of_transformers(kernels, temperature, top_k, top_p, varied):
    scores, draws = noise(1, 12), 40_000
    warped = scores / temperature
    for warper in (transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    expected = warped.softmax(1)[0]

    streams = torch.arange(draws), torch.full((draws,), 7)
    knobs = torch.tensor([[temperature, top_k, top_p]], dtype=torch.float32).repeat(draws, 1)
    tokens = kernels.draw(scores.repeat(draws, 1), knobs, *(streams if varied == "seeds" else streams[::-1]))
    observed = tokens.bincount(minlength=12) / draws
    assert ((observed - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


def test_noise_at_the_very_top_of_its_range_keeps_the_only_token(kernels):
    # With this seed and counter, the noise of token 321 rounds to 1 in float32.
    scores = torch.zeros(1, 4096).index_fill(1, torch.tensor(321), 1)
    assert kernels.draw(scores, torch.ones(1, 3), torch.tensor([11527]), torch.tensor([0])).tolist() == [321]


@given(
    vocab=st.sampled_from([1, 7, 300, 3072]),
    temperature=st.sampled_from([0, 1e-4, 0.9, 50]),
    top_k=st.integers(1, 3072),
    top_p=st.sampled_from([1e-6, 0.5, 0.95, 1]),
    seed=st.integers(0, 2**63 - 1),
    ties=st.booleans(),
)
def test_both_draw_kernels_choose_the_same_tokens(native, vocab, temperature, top_k, top_p, seed, ties):
    scores = 3 * noise(16, vocab, seed=seed)
    scores = scores.round() if ties else scores
    scores[:, 1::5] = -torch.inf
    knobs = torch.tensor([[temperature, min(top_k, vocab), top_p]], dtype=torch.float32).repeat(16, 1)
    arguments = scores, knobs, torch.full((16,), seed), torch.arange(16) * 256
    assert native.draw(*arguments).tolist() == PYTORCH.draw(*arguments).tolist()
