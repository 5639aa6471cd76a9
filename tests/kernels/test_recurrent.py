"""The ops of recurrent layers, against their formulas in float64, one row at a time."""

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.conftest import noise

ROWS = 152
GROUPS = torch.tensor([[2, 1, 9], [1, 150, 150]])


def route():
    """Two decodes, and a prompt whose last state replaces the one that it started from."""
    stops = torch.full((ROWS, 3), -1)
    stops[:3] = torch.tensor([[0, 1, -1], [2, 3, 4], [5, -1, -1]])
    stops[20, 2] = 6
    stops[-2:, 1] = torch.tensor([7, 5])
    return stops


def by_rows(step, entries):
    entries = entries.double()
    outputs = []
    for row, (source, *targets) in enumerate(route().tolist()):
        if source >= 0:
            state = entries[source].clone()
        output, state = step(row, state)
        outputs.append(output)
        entries[[target for target in targets if target >= 0]] = state
    return torch.stack(outputs).float(), entries


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("channels", "taps", "silu"), [(530, 4, True), (7, 3, False)])
def test_the_convolution(kernels, dtype, channels, taps, silu):
    x, tails = noise(ROWS, channels).to(dtype), noise(9, taps - 1, channels, seed=1).to(dtype)
    weight, bias = noise(taps, channels, seed=2), noise(channels, seed=3)

    def step(row, tail):
        window = torch.cat([tail, x[row, None].double()])
        y = (window * weight).sum(0) + bias
        return F.silu(y) if silu else y, window[1:]

    expected, entries = by_rows(step, tails)
    torch.testing.assert_close(kernels.convolve_rows(x, weight, bias, silu, tails, route(), GROUPS), expected)
    assert torch.equal(tails[:-1].double(), entries[:-1])


def scan_inputs(value_dim):
    queries, keys = (F.normalize(noise(ROWS, 2, 10, seed=seed), dim=2) for seed in (0, 1))
    log_decays, rates = -0.1 * noise(ROWS, 4, seed=3).abs(), noise(ROWS, 4, seed=4).sigmoid()
    return queries, keys, noise(ROWS, 4, value_dim, seed=2), log_decays, rates


@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize("value_dim", [5, 147])
def test_the_scan(kernels, delta, value_dim):
    inputs = scan_inputs(value_dim)
    matrices = noise(9, 4, 10, value_dim, seed=5)

    def step(row, matrix):
        query, key, value, log_decay, rate = (x[row].double() for x in inputs)
        query, key = query[[0, 0, 1, 1]], key[[0, 0, 1, 1]]
        matrix = matrix * log_decay.exp()[:, None, None]
        if delta:
            value = value - torch.einsum("hk,hkv->hv", key, matrix)
        matrix = matrix + torch.einsum("h,hk,hv->hkv", rate, key, value)
        return torch.einsum("hk,hkv->hv", query, matrix), matrix

    expected, entries = by_rows(step, matrices)
    torch.testing.assert_close(kernels.scan(*inputs, delta, matrices, route(), GROUPS), expected)
    torch.testing.assert_close(matrices[:-1], entries[:-1].float())


def test_a_row_has_the_same_bits_in_a_prompt_and_alone(native):
    inputs = scan_inputs(80)
    matrices = noise(9, 4, 10, 80, seed=5)
    together = native.scan(*inputs, True, matrices.clone(), route(), GROUPS)
    for row in range(2, ROWS):
        alone = native.scan(*(x[row, None] for x in inputs), True, matrices, torch.tensor([[5, 5, -1]]), GROUPS)
        assert torch.equal(alone[0], together[row])


@pytest.mark.parametrize(("first", "message"), [([9, 1, 1], "out of range"), ([-1, 1, 1], "no entry to start from")])
def test_a_wrong_route_is_refused(native, first, message):
    stops = route()
    stops[0] = torch.tensor(first)
    with pytest.raises(RuntimeError, match=message):
        native.scan(*scan_inputs(5), True, noise(9, 4, 10, 5), stops, GROUPS)
