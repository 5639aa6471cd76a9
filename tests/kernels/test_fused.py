"""The CPU ops that fuse many steps: a whole decoder, and a streaming convolution."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from omnirun.kernels import PYTORCH
from omnirun.kernels.linear import linear
from omnirun.models.layers.backbone import AttentionMetadata
from omnirun.models.layers.conv import (
    History,
    Snake,
    load_conv,
    load_last_conv,
    load_long_conv,
    load_transposed,
    run_conv,
)
from omnirun.models.layers.decoder import Decoder, run_stack
from omnirun.models.layers.decoder_layer import DecoderFeatures, DecoderSpec
from omnirun.models.layers.fused import FusedStack
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.quantizer import Quantizer
from omnirun.models.loading.reader import Reader
from omnirun.models.loading.weights import RandomWeights
from tests.kernels.conftest import noise

WEIGHTS = {dtype: RandomWeights(dtype=dtype) for dtype in (torch.float32, torch.bfloat16)}
stored_dtypes = st.sampled_from(list(WEIGHTS))


def reader(kernels, dtype=torch.float32, stored=torch.float32, **settings):
    return Reader(WEIGHTS[stored], Backend(device=torch.device("cpu"), dtype=dtype, kernels=kernels, **settings))


def error(actual, expected):
    return (actual.double() - expected.double()).norm() / expected.double().norm()


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def decode(decoder, x, lengths, block_size=5):
    """The states [layers, rows, width] of sequences of these lengths, whose rows follow each other in `x`."""
    pages = -(-max(lengths) // block_size)
    tables = torch.arange(len(lengths) * pages).flip(0).view(len(lengths), pages)
    cache = decoder.new_cache(tables.numel(), block_size)
    for view in decoder.cache_views(cache):
        view.fill_(torch.nan)
    slots = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    positions = torch.cat([torch.arange(length) for length in lengths])
    groups = torch.tensor([(1, length, length) for length in lengths])
    states = decoder(x.to(decoder.dtype), cache, AttentionMetadata(tables, slots, positions, groups))
    return torch.stack(states[1:]), torch.stack(decoder.cache_views(cache))


@given(
    stored=stored_dtypes,
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    width=st.sampled_from([7, 40, 128]),
    inner=st.sampled_from([5, 96, 2100]),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 4),
    dim=st.sampled_from([2, 12, 64]),
    bias=st.booleans(),
    features=st.builds(DecoderFeatures, qk_norm=st.booleans(), layer_scale=st.booleans()),
    window=st.sampled_from([0, 9]),
    lengths=st.lists(st.sampled_from([1, 2, 13, 110]), min_size=1, max_size=3),
)
def test_a_fused_decoder_is_the_plain_one(
    native, stored, dtype, width, inner, kv_heads, group, dim, bias, features, window, lengths
):
    spec = DecoderSpec(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=2,
        num_attention_heads=kv_heads * group,
        num_key_value_heads=kv_heads,
        head_dim=dim,
        attention_bias=bias,
        mlp_bias=bias,
    )
    fused = Decoder(spec, features, reader(native, dtype, stored), 128, window)
    plain = Decoder(spec, features, reader(PYTORCH, torch.float32, stored), 128, window)
    assert [len(caches) for caches in fused.new_cache(1, 16).by_stack] == [1]  # as only a FusedStack has
    x = noise(sum(lengths), width).to(dtype)
    for actual, expected in zip(decode(fused, x, lengths), decode(plain, x, lengths), strict=True):
        assert torch.equal(actual.isnan(), expected.isnan())
        assert error(actual.nan_to_num(), expected.nan_to_num()) < (2e-6 if dtype == torch.float32 else 2e-2)


SPEC = DecoderSpec(hidden_size=128, intermediate_size=192, num_hidden_layers=3, num_attention_heads=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", [None, "int8", "int4"])
def test_a_sequence_is_the_same_in_any_batch_and_on_any_number_of_threads(native, dtype, recipe):
    own = reader(native, dtype, quantizer=recipe and Quantizer(recipe))
    decoder = Decoder(SPEC, DecoderFeatures(qk_norm=True), own, 256)
    lengths = [1, 2, 200, 3, 5, 11]
    x = noise(sum(lengths), 128)
    x[3 + 150, 9] = torch.nan
    with threads(1):
        alone = torch.cat([decode(decoder, rows, [len(rows)])[0] for rows in x.split(lengths)], 1)
    assert alone[-1].isnan().any(1).nonzero().flatten().tolist() == list(range(153, 203))
    for count in 2, 5:
        with threads(count):
            torch.testing.assert_close(decode(decoder, x, lengths)[0], alone, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("block", "slot", "position", "width", "dtype", "message"),
    [
        (0, 1, 0, 128, torch.float32, "slot or position"),
        (0, 0, 16, 128, torch.float32, "slot or position"),
        (0, 0, -1, 128, torch.float32, "slot or position"),
        (2, 0, 0, 128, torch.float32, "block is out of range"),
        (0, 0, 0, 64, torch.float32, "input does not fit"),
        (0, 0, 0, 128, torch.bfloat16, "KV cache does not fit"),
    ],
)
def test_a_fused_decoder_refuses_what_lies_outside_its_memory(native, block, slot, position, width, dtype, message):
    decoder = Decoder(SPEC, DecoderFeatures(), reader(native), 16)
    metadata = AttentionMetadata(*map(torch.tensor, ([[block]], [slot], [position], [[1, 1, 1]])))
    with pytest.raises(RuntimeError, match=message):
        decoder(torch.ones(1, width, dtype=dtype), decoder.new_cache(2, 16), metadata)


def test_a_stack_outlives_its_decoder(native):
    calls = []

    def noting_arguments(function, is_kernel):
        return lambda *arguments: calls.append(arguments) or function(*arguments)

    decoder = Decoder(SPEC, DecoderFeatures(), reader(native, torch.bfloat16, compile=noting_arguments), 16)
    metadata = AttentionMetadata(*map(torch.tensor, ([[0]], [0], [0], [[1, 1, 1]])))
    decoder(noise(1, 128).bfloat16(), decoder.new_cache(1, 16), metadata)
    [(*inputs, stack, cache)] = calls
    assert isinstance(stack, FusedStack)
    expected = run_stack(*inputs, stack, cache)
    weight = weakref.ref(decoder.modules[0].qkv.weight)
    del decoder
    gc.collect()
    assert weight() is not None
    torch.testing.assert_close(run_stack(*inputs, stack, cache), expected, atol=0, rtol=0)


@pytest.mark.parametrize("recipe", [None, "int8"])
def test_a_loaded_layer_takes_any_batch_and_dtype_but_only_its_own_width(kernels, recipe):
    layer = reader(kernels, quantizer=recipe and Quantizer(recipe)).linear(40, 128)
    x = noise(2, 3, 4, 128)
    torch.testing.assert_close(linear(x.double(), layer), linear(x.view(24, 128), layer).view(2, 3, 4, 40).double())
    assert linear(x[0, 0, :0], layer).shape == (0, 40)
    with pytest.raises(ValueError, match="takes 128 inputs, and got 125"):
        linear(x[..., :125], layer)


def stream(conv, x, chunks, frame_length, residual=None):
    """Runs `x` through `conv` in chunks of so many frames, in slots that held garbage."""
    batch = len(x)
    tails = torch.full((batch + 1, conv.tail_length, conv.inputs), torch.nan)
    pieces = []
    start = 0
    for frames in chunks:
        end = start + frames * frame_length
        history = History(iter([tails]), torch.arange(batch, 0, -1), torch.full((batch,), start > 0), frames)
        added = None if residual is None else residual[:, start:end].contiguous()
        pieces.append(run_conv(x[:, start:end], conv, history, added))
        start = end
    return torch.cat(pieces, 1)


def snake_of(x, snake):
    return x.double() + snake.gain * (x.double() * snake.frequency).sin() ** 2


signals = {
    "stored": stored_dtypes,
    "batch": st.integers(1, 3),
    "chunks": st.lists(st.integers(1, 3), min_size=1, max_size=3),
    "frame_length": st.sampled_from([1, 4, 37, 160]),
    "inputs": st.sampled_from([1, 6, 21, 96]),
    "outputs": st.sampled_from([1, 20, 70]),
}


@given(**signals, dilation=st.sampled_from([1, 3, 9]), taps=st.sampled_from([1, 3, 7]), dropped=st.integers(0, 1))
@example(
    stored=torch.float32, batch=2, chunks=[1, 2], frame_length=160, inputs=21, outputs=1, dilation=1, taps=7, dropped=1
)
def test_chunks_add_up_to_a_causal_convolution(
    kernels, stored, batch, chunks, frame_length, inputs, outputs, dilation, taps, dropped
):
    own = reader(kernels, stored=stored)
    snake = Snake(noise(inputs, seed=1).exp(), noise(inputs, seed=2))
    if outputs == dilation == 1:
        conv = load_last_conv(own, inputs, taps, snake)
        assert conv.is_dot_product == kernels.fuses
    elif taps == 7:
        conv = load_long_conv(own, outputs, inputs, dilation, snake)
        assert conv.winograd == kernels.fuses
    else:
        conv = load_conv(own, outputs, inputs, taps, dilation, snake)
    x = noise(batch, sum(chunks) * frame_length, inputs)
    residual = noise(*x.shape[:2], outputs, seed=3)

    activated = snake_of(x, snake)
    activated[:, :dropped] = 0
    padded = F.pad(activated.transpose(1, 2), ((taps - 1) * dilation, 0))
    weight = own.stored("conv.weight", outputs, inputs, taps).double()
    expected = F.conv1d(padded, weight, conv.bias.double(), dilation=dilation).transpose(1, 2) + residual
    actual = stream(conv._replace(dropped=dropped), x, chunks, frame_length, residual)
    assert error(actual, expected) < (4e-6 if conv.winograd else 1e-6)


@given(**signals, taps=st.integers(1, 2), stride=st.integers(1, 5), elu=st.booleans())
def test_chunks_add_up_to_a_transposed_convolution(
    kernels, stored, batch, chunks, frame_length, inputs, outputs, taps, stride, elu
):
    own = reader(kernels, stored=stored)
    conv = load_transposed(own, outputs, inputs, taps, stride, None)._replace(elu=elu)
    x = noise(batch, sum(chunks) * frame_length, inputs)
    weight = own.stored("conv.weight", inputs, outputs, taps * stride).double()
    activated = F.elu(x.double()) if elu else x.double()
    whole = F.conv_transpose1d(activated.transpose(1, 2), weight, conv.bias.double(), stride).transpose(1, 2)
    assert error(stream(conv, x, chunks, frame_length), whole[:, : x.shape[1] * stride]) < 1e-6


@pytest.mark.parametrize("inputs", [24, 96, 128])
def test_winograd_in_16_bit_integers_is_within_50_db(native, inputs):
    own = reader(native, matrix_dtype=torch.int16)
    conv = load_long_conv(own, 40, inputs, 3, None)
    x = noise(2, 4 * 37, inputs)
    weight = own.stored("conv.weight", 40, inputs, 7).double()
    expected = F.conv1d(F.pad(x.double().transpose(1, 2), (18, 0)), weight, conv.bias.double(), dilation=3)
    assert 1e-5 < error(stream(conv, x, [1, 3], 37), expected.transpose(1, 2)) < 10 ** (-50 / 20)


@pytest.mark.parametrize("dtype", [None, torch.int16])
@pytest.mark.parametrize("dilation", [1, 3, 9])
def test_winograd_rounds_alike_in_any_chunks_batch_and_threads_and_never_reads_a_later_frame(native, dilation, dtype):
    conv = load_long_conv(reader(native, matrix_dtype=dtype), 40, 24, dilation, Snake(torch.ones(24), torch.ones(24)))
    x = noise(3, 8 * 50, 24)
    x[1, 7 * 50 :] = torch.nan
    with threads(3):
        whole = stream(conv, x, [8], 50)
    assert whole[:, : 7 * 50].isfinite().all()
    with threads(1):
        apart = torch.cat([stream(conv, one, [1, 2, 5], 50) for one in x.split(1)])
    torch.testing.assert_close(apart, whole, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("largest", "tolerance"), [(4, 5e-7), (10_000, 5e-7), (1e30, 1)])
def test_snake_is_accurate_and_stays_bounded(native, largest, tolerance):
    angles = torch.linspace(-largest, largest, 4096)
    # With so small an input, the result is the sine's term alone. The tail holds the activated signal.
    conv = load_conv(reader(native), 1, 4096, 2, snake=Snake(angles * 2.0**26, torch.ones(4096)))
    tails = torch.zeros(1, 1, 4096)
    history = History(iter([tails]), torch.tensor([0]), torch.tensor([False]), 1)
    run_conv(torch.full((1, 1, 4096), 2.0**-26), conv, history)
    assert (tails.flatten() - angles.double().sin() ** 2).abs().max() <= tolerance
