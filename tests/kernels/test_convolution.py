"""The GPU's convolution against `conv1d` in float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from omnirun.kernels.convolution import convolve_in_pytorch
from omnirun.kernels.linear import Linear, linear
from tests.helpers.simulated_cuda import CUDA

# Batch, length, inputs, outputs, taps and dilation.
SHAPES = [(3, 40, 96, 96, 7, 9), (2, 33, 24, 1, 7, 1), (1, 1, 16, 40, 2, 1), (2, 5, 1, 3, 3, 3)]


def case(dtype, batch, length, inputs, outputs, taps, dilation):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(batch, length + (taps - 1) * dilation, inputs, generator=generator).to(dtype)
    weight = (torch.randn(outputs, inputs, taps, generator=generator) / (inputs * taps) ** 0.5).to(dtype)
    expected = F.conv1d(x.double().transpose(1, 2), weight.double(), dilation=dilation).transpose(1, 2)
    return x, weight.transpose(1, 2).flatten(1).contiguous(), expected


@pytest.mark.replay
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 2**-24), (torch.bfloat16, 2**-8)])
def test_a_card_rounds_the_sum_of_all_taps_once(shape, dtype, rounding):
    x, weight, expected = case(dtype, *shape)
    layer = Linear(weight.to(CUDA), None, *shape[3:])
    batched, alone = linear(x.to(CUDA), layer), linear(x[0].to(CUDA), layer)
    assert batched.is_cuda
    assert batched.is_contiguous()
    torch.testing.assert_close(batched.cpu().double(), expected, rtol=rounding, atol=1e-5)
    torch.testing.assert_close(alone.cpu().double(), expected[0], rtol=rounding, atol=1e-5)


class Allocations(TorchDispatchMode):
    """The shape of each tensor that an op makes in new memory."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and not func._schema.is_mutable:
            self.shapes.append(result.shape)
        return result


@pytest.mark.parametrize(("dtype", "dilation"), [(torch.float32, 3), (torch.bfloat16, 1), (torch.bfloat16, 3)])
def test_only_the_result_is_allocated_if_time_needs_no_padding(dtype, dilation):
    x, weight, expected = case(dtype, 2, 30, 8, 4, 7, dilation)
    with Allocations() as allocations:
        convolve_in_pytorch(x, weight, 7, dilation)
    assert [shape.numel() for shape in allocations.shapes] == [expected.numel()]


@pytest.mark.parametrize("time", [60, 63, 64])
def test_cudnn_is_never_told_of_a_dilation(time):
    x, weight, expected = case(torch.bfloat16, 2, time, 8, 4, 7, 9)
    with mock.patch.object(F, "conv2d", wraps=F.conv2d) as conv2d:
        actual = convolve_in_pytorch(x, weight, 7, 9)
    [(arguments, options)] = conv2d.call_args_list
    assert (len(arguments), options) == (2, {})
    torch.testing.assert_close(actual.double(), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.replay
def test_a_layer_on_a_card_makes_no_copy_of_its_input():
    x, weight, expected = case(torch.float32, *SHAPES[0])
    x, layer = x.to(CUDA), Linear(weight.to(CUDA), None, *SHAPES[0][3:])
    with Allocations() as allocations:
        linear(x, layer)
    assert [shape.numel() for shape in allocations.shapes] == [expected.numel()]
