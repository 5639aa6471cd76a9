"""Winograd's F(4, 7): four outputs of a seven-tap convolution from 10 products, instead of 28.

A convolution is a product of polynomials, so it can be done by evaluating at 10 points, multiplying the values, and
interpolating. With `d` the 10 inputs that four outputs read, and `g` the 7 taps, those outputs are

    output_transform @ ((weight_transform @ g) * (input_transform @ d))

Over many channels, each of the 10 multiplications becomes a matrix product, and the transforms cost little beside them.
See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015). cpu/conv.cpp runs it.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TAPS = 7
STEPS = 4
POINTS = TAPS + STEPS - 1

# The tenth point is infinity. The points decide how much rounding errors grow. These were searched for among multiples
# of 1/8, for which the input and output transforms are exact in float32. The kernel relies on their order.
_FINITE_POINTS = np.array([0, 3, -3, 7, -7, 10, -10, 20, -20]) / 8


@functools.cache
def transforms() -> Tensor:
    """The input transform [POINTS, POINTS] above the output transform [STEPS, POINTS], in float32."""
    input_transform = np.zeros((POINTS, POINTS))
    for row in range(POINTS):  # the coefficients of the polynomial whose roots are all the other finite points
        coefficients = np.polynomial.polynomial.polyfromroots(_other_points(row))
        input_transform[row, : len(coefficients)] = coefficients
    both = np.concatenate([input_transform, _evaluation(STEPS).T])
    return torch.tensor(both, dtype=torch.float32, device="cpu")


def transform_weight(weight: Tensor) -> Tensor:
    """[outputs, inputs, TAPS] -> [outputs, POINTS * padded(inputs)], in float32."""
    divisors = [np.prod(point - _other_points(row)) for row, point in enumerate(_FINITE_POINTS)]
    weight_transform = torch.from_numpy(_evaluation(TAPS) / np.array([*divisors, 1])[:, None])
    transformed = weight.double() @ weight_transform.T  # [outputs, inputs, POINTS]
    inputs = weight.shape[1]
    return F.pad(transformed.float().transpose(1, 2), (0, padded(inputs) - inputs)).flatten(1)


def padded(inputs: int) -> int:
    """The kernel reads each point's inputs in groups of up to 32."""
    return -(-inputs // 32) * 32


def _other_points(row: int) -> np.ndarray:
    return np.compress(np.arange(POINTS - 1) != row, _FINITE_POINTS)


def _evaluation(length: int) -> np.ndarray:
    """[POINTS, length]: takes a polynomial's coefficients to its values. At infinity, that is the last coefficient."""
    return np.vstack([np.vander(_FINITE_POINTS, length, increasing=True), np.eye(length)[-1]])
