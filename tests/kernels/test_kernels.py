"""Each kernel, in PyTorch and in C++, against a plain statement of what it computes."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from omnirun.kernels import PYTORCH, attention
from omnirun.kernels.experts import multiply_packed
from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.packing import empty_on_huge_pages
from omnirun.kernels.quantized import PANEL, group_size, quantize, unpack
from tests.kernels.conftest import noise

dtypes = st.sampled_from([torch.float32, torch.bfloat16])
TOLERANCE = {torch.float32: {"atol": 1e-5, "rtol": 1e-5}, torch.bfloat16: {"atol": 1e-2, "rtol": 1e-2}}


@given(
    dtype=dtypes,
    batch=st.integers(1, 3),
    length=st.integers(1, 110),
    inputs=st.integers(1, 200) | st.just(1024),
    outputs=st.integers(1, 100),
    taps=st.sampled_from([1, 2, 7]),
    dilation=st.sampled_from([1, 9]),
)
def test_linear_is_a_convolution(kernels, dtype, batch, length, inputs, outputs, taps, dilation):
    x = noise(batch, length + (taps - 1) * dilation, inputs).to(dtype)
    weight = (noise(outputs, inputs, taps, seed=1) / (inputs * taps) ** 0.5).to(dtype)
    layer = Linear(kernels.pack(weight.transpose(1, 2).flatten(1)), None, outputs, taps, dilation)
    expected = F.conv1d(x.double().transpose(1, 2), weight.double(), dilation=dilation).transpose(1, 2)
    torch.testing.assert_close(linear(x, layer).double(), expected, **TOLERANCE[dtype])


@given(dtype=dtypes, rows=st.integers(1, 400), inputs=st.integers(1, 200), outputs=st.integers(1, 100))
def test_each_row_is_multiplied_by_its_own_expert(native, dtype, rows, inputs, outputs):
    x = noise(rows, inputs).to(dtype)
    weights = (noise(5, outputs, inputs, seed=1) / inputs**0.5).to(dtype)
    chosen = noise(rows, 5, seed=2).argmax(1)
    packed = native.pack(F.pad(weights, (0, 0, 0, -outputs % PANEL)).flatten(0, 1)).unflatten(1, (5, -1))
    actual = multiply_packed(x, packed, chosen, outputs)
    expected = torch.einsum("roi,ri->ro", weights.double()[chosen], x.double())
    torch.testing.assert_close(actual.double(), expected, **TOLERANCE[dtype])
    assert torch.equal(actual[-1:], multiply_packed(x[-1:], packed, chosen[-1:], outputs))
    for missing in -1, 5:
        with pytest.raises(RuntimeError, match="out of range"):
            multiply_packed(x, packed, torch.full_like(chosen, missing), outputs)


@pytest.mark.parametrize("rows", [1, 5, 40])
def test_weights_from_bfloat16_take_half_the_bytes_and_give_the_same_bits(native, rows):
    x, weight = noise(rows, 333), noise(50, 333, seed=1).bfloat16().float()
    one_wider_value = torch.cat([weight, weight[:1] * (1 + 2**-20)])
    halves, whole = native.pack(weight), native.pack(one_wider_value)
    assert (halves.nbytes, whole.nbytes) == (64 * 352 * 2, 64 * 336 * 4)
    assert torch.equal(linear(x, Linear(halves, None, 50)), linear(x, Linear(whole, None, 51))[:, :50])


@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_weights_and_inputs_do_not_saturate(native, bits):
    packed = quantize(torch.ones(32, 64), bits)
    packed[..., 64:] = 255
    levels, scales = unpack(packed)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 64)
    actual = linear(x, Linear(native.pack(packed), None, 32))
    torch.testing.assert_close(actual, x @ (levels * scales[..., None]).flatten(1).T)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.007), (4, 0.08)])
def test_quantized_weights_stay_close(bits, error):
    weight = noise(70, 8192) * noise(70, 1, seed=1).exp()
    weight[3], weight[4, :64] = 0, 0
    packed = quantize(weight, bits)
    levels, scales = unpack(packed)
    assert packed.numel() * 8 / (96 * 8192) == {8: 8.25, 4: 4.5}[bits]
    assert (((levels * scales[..., None]).flatten(1)[:70] - weight).norm(dim=1) <= error * weight.norm(dim=1)).all()


@given(
    dtype=dtypes,
    bits=st.sampled_from([8, 4]),
    rows=st.integers(1, 110),
    groups=st.integers(1, 9),
    outputs=st.integers(1, 100),
)
def test_a_quantized_product_is_exact_arithmetic_on_rounded_inputs(kernels, dtype, bits, rows, groups, outputs):
    size = group_size(bits)
    x = noise(rows, groups * size)
    x[0, :size], x[-1, -1] = 0, 20
    x, packed = x.to(dtype), quantize(noise(outputs, groups * size, seed=1) / (groups * size) ** 0.5, bits)
    levels, scales = (part[:outputs].double() for part in unpack(packed))
    expected = 0
    for group, some in enumerate(x.float().split(size, 1)):
        step = some.abs().amax(1, keepdim=True) / 127
        expected += (some / step).nan_to_num().round().double() @ levels[:, group].T * step * scales[:, group]
    actual = linear(x, Linear(kernels.pack(packed), None, outputs))
    torch.testing.assert_close(actual.double(), expected, **TOLERANCE[dtype])


@given(rows=st.integers(1, 110), inputs=st.integers(1, 200) | st.just(1000), outputs=st.integers(1, 100))
def test_a_16_bit_product_is_within_70_db_whatever_the_size_of_a_row(native, rows, inputs, outputs):
    x = noise(rows, inputs) * (6 * noise(rows, 1, seed=2)).exp()
    weight = noise(outputs, inputs, seed=1) * (6 * noise(outputs, 1, seed=3)).exp()
    actual = linear(x, Linear(native.pack(quantize(weight, 16)), None, outputs))
    usual_size = x.norm(dim=1)[:, None] * weight.norm(dim=1) / inputs**0.5
    errors = (actual - x.double() @ weight.double().T) / usual_size
    assert errors.square().mean().sqrt() < 10 ** (-70 / 20)


def test_16_bit_sums_do_not_overflow(native):
    """A sum is largest where the inputs are parallel to the weights, and a value where it is alone in its run."""
    rows = torch.cat([torch.ones(1, 192), noise(4, 192), torch.eye(192)[:2], torch.zeros(1, 192)])
    x = torch.cat([rows, -rows])
    actual = linear(x, Linear(native.pack(quantize(rows, 16)), None, len(rows)))
    torch.testing.assert_close(actual, x @ rows.T, atol=0.01, rtol=3e-4)


@pytest.mark.parametrize("bits", [16, 8, 4, None])
def test_a_row_is_the_same_in_any_batch_and_a_nan_stays_in_its_own(native, bits):
    x, weight = noise(130, 256).bfloat16(), noise(50, 256, seed=1).bfloat16()
    x[5, 70] = torch.nan
    layer = Linear(native.pack(quantize(weight, bits) if bits else weight), None, 50)
    together = linear(x, layer)
    assert together.isnan().all(1).nonzero().tolist() == [[5]]
    alone = torch.cat([linear(row, layer) for row in x.split(1)])
    torch.testing.assert_close(together, alone, atol=0, rtol=0, equal_nan=True)


@given(
    dtype=dtypes,
    spans=st.lists(st.tuples(st.integers(0, 70), st.sampled_from([1, 2, 19])), min_size=1, max_size=4),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 7),
    dim=st.sampled_from([64, 128, 192, 32, 12, 2]),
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
    attend = torch.ops.omnirun.attend if kernels is PYTORCH else torch.ops.omnirun.attend_cpu
    actual = attend(torch.stack(queries), *cache, tables, torch.tensor(slots), torch.tensor(positions), groups, window)
    torch.testing.assert_close(actual.double(), torch.stack(expected), **TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [0, 100, 300])
def test_attention_over_several_chunks_is_the_same_in_a_prompt_as_row_by_row(native, dtype, window):
    length = 608
    queries = noise(length, 2, 32).to(dtype)
    keys, values = noise(2, length, 32, seed=1).to(dtype)
    cache = [half.view(-1, 1, 16, 32).flip(0) for half in (keys, values)]
    tables = torch.arange(length // 16).flip(0)[None]

    def attend(positions):
        unused_groups = torch.zeros(1, 3)
        inputs = queries[positions], *cache, tables, 0 * positions, positions, unused_groups, window
        return torch.ops.omnirun.attend_cpu(*inputs)

    positions = torch.arange(length)
    distances = positions[:, None] - positions
    hidden = (distances < 0) | (distances >= (window or length))
    scores = (queries.double() @ keys.double().T / 32**0.5).masked_fill(hidden[:, None], -torch.inf)
    together = attend(positions)
    torch.testing.assert_close(together.double(), (scores.softmax(2) @ values.double()).flatten(1), **TOLERANCE[dtype])
    assert torch.equal(together[3::11], torch.cat([attend(one) for one in positions[3::11, None]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 7, 700])
def test_gelu(kernels, dtype, rows):
    x = (4 * noise(rows, 1, 74)).to(dtype)[..., ::2]
    x[0, 0, :4] = torch.tensor([0, 1e4, -1e4, torch.nan])
    wide = x.double()
    expected = wide / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (wide + 0.044715 * wide**3)))
    torch.testing.assert_close(kernels.gelu(x), expected.to(dtype), equal_nan=True)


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
    tokens = kernels.draw(12)(scores.repeat(draws, 1), knobs, *(streams if varied == "seeds" else streams[::-1]))
    observed = tokens.bincount(minlength=12) / draws
    assert ((observed - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


def test_noise_at_the_very_top_of_its_range_keeps_the_only_token(kernels):
    # With this seed and counter, the noise of token 321 rounds to 1 in float32.
    scores = torch.zeros(1, 4096).index_fill(1, torch.tensor(321), 1)
    assert kernels.draw(4096)(scores, torch.ones(1, 3), torch.tensor([11527]), torch.tensor([0])).tolist() == [321]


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
    assert native.draw(vocab)(*arguments).tolist() == PYTORCH.draw(vocab)(*arguments).tolist()


def test_pytorchs_attention_gathers_a_bounded_number_of_positions(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (torch.randn(shape, generator=generator) for shape in [(5, 2, 4), *[(5, 1, 2**15, 4)] * 2])
    slots, positions = torch.arange(5), torch.tensor([7, 0, 3, 5, 2])
    inputs = queries, keys, values, slots[:, None], slots, positions
    whole, gathered, sdpa = attention.attend(*inputs, torch.tensor([[5, 1, 8]]), 0), [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *x: gathered.append(len(x[1])) or sdpa(*x))
    torch.testing.assert_close(attention.attend(*inputs, torch.tensor([[5, 1, 2**15]]), 0), whole)
    assert gathered == [2, 2, 1]


def test_a_cache_that_cannot_be_mapped_is_a_lack_of_memory():
    """The start of an engine turns that into advice, as it does for PyTorch's allocator."""
    with pytest.raises(MemoryError):
        empty_on_huge_pages((1 << 60,), torch.uint8, torch.device("cpu"))
