"""The two ops through which a recurrent layer's tokens reach each other: a short convolution, and a scan.

Both keep their state in a tensor of *entries*, and follow a *route* [rows, 3] through it. A row's route is the entry
that it starts from, and two entries that take the state after it. A start of -1 goes on from the row before. A state
that goes to -1 is not kept: an op may write it to the last entry, which nobody reads.

`groups` is that of attention.py. The rows of a group of length 1 all have an entry to start from. Such a group needs
nothing from the host, and so can be captured.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.registry import define_op

NOWHERE = -1
_CHUNK = 64  # the most rows of one sequence that are computed at once

# Takes states [batch, ...] and inputs [batch, length, ...]. Returns the outputs, and the states after them.
Advance = Callable[..., tuple[Tensor, Tensor]]


def _convolve_rows(
    x: Tensor,  # [rows, channels]
    weight: Tensor,  # [taps, channels] in float32, the oldest tap first
    bias: Tensor,  # [channels] in float32
    silu: bool,
    tails: Tensor,  # [entries, taps - 1, channels]: the latest inputs, in the dtype of x
    route: Tensor,
    groups: Tensor,
) -> Tensor:  # [rows, channels] in float32
    """A causal convolution of each channel by itself."""
    y = _follow(functools.partial(_advance_tails, weight), tails, route, groups, [x]) + bias
    return F.silu(y) if silu else y


def _scan(
    queries: Tensor,  # [rows, key_heads, key_dim]; all of these are float32
    keys: Tensor,  # [rows, key_heads, key_dim]
    values: Tensor,  # [rows, heads, value_dim]
    log_decays: Tensor,  # [rows, heads]
    rates: Tensor,  # [rows, heads]
    delta: bool,
    matrices: Tensor,  # [entries, heads, key_dim, value_dim]
    route: Tensor,
    groups: Tensor,
) -> Tensor:  # [rows, heads, value_dim]
    """Linear attention with a decay. For each row in turn, each head does this with its matrix:

        matrix *= exp(log_decay)
        matrix += outer(key, rate * (value - key @ matrix if delta else value))
        output = query @ matrix

    With `delta` that is the gated delta rule, and without it Mamba 2's selective scan.
    """
    sharing = values.shape[1] // keys.shape[1]
    queries = queries.repeat_interleave(sharing, 1)
    keys = keys.repeat_interleave(sharing, 1)
    inputs = queries, keys, values, log_decays[..., None], rates[..., None]
    return _follow(functools.partial(_advance_matrices, delta), matrices, route, groups, inputs)


def _advance_tails(weight: Tensor, tails: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    window = torch.cat([tails, x], 1)  # [batch, taps - 1 + length, channels]
    y = (window.float().unfold(1, len(weight), 1) * weight.T).sum(3)
    return y, window[:, x.shape[1] :]


def _advance_matrices(delta: bool, matrices: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """All the rows of a chunk at once, as in "Gated Delta Networks" (Yang et al., 2024)."""
    queries, keys, values, log_decays, rates = (x.transpose(1, 2) for x in inputs)  # [batch, heads, length, ...]
    totals = log_decays.cumsum(2)
    since_start = totals.exp()
    since_row = (totals - totals.mT).exp().tril()  # [batch, heads, length, length]: at row i, what is left of row j
    if delta:
        values = values - since_start * (keys @ matrices)
    updates = rates * values
    if delta and keys.shape[2] > 1:  # Each row's update also corrects those of the rows before it.
        overlaps = rates * since_row * (keys @ keys.mT)
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
    outputs = since_start * (queries @ matrices) + (since_row * (queries @ keys.mT)) @ updates
    matrices = since_start[:, :, -1:] * matrices + (since_row[:, :, -1:] * keys.mT) @ updates
    return outputs.transpose(1, 2), matrices


def _follow(advance: Advance, entries: Tensor, route: Tensor, groups: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Take the rows along their route. `inputs` and the result are [rows, ...]."""
    outputs = []
    start = 0
    for sequences, length, _ in groups.tolist():
        rows = slice(start, start + sequences * length)
        start = rows.stop
        if length == 1:
            sources, *targets = route[rows].unbind(1)
            output, states = advance(entries[sources], *(x[rows, None] for x in inputs))
            outputs.append(output[:, 0])
            for target in targets:
                entries[target] = states
            continue
        for chunk, source, kept in _chunks(route[rows].tolist(), rows.start):
            if source != NOWHERE:
                states = entries[source, None]
            output, states = advance(states, *(x[None, chunk] for x in inputs))
            outputs.append(output[0])
            for entry in kept:
                entries[entry] = states[0]
    return torch.cat(outputs).contiguous()


def _chunks(route: list[list[int]], first_row: int) -> Iterator[tuple[slice, int, list[int]]]:
    """Runs of rows within which no state is read or kept. Each comes with its start, and the entries for its end."""
    first = 0
    for end, (_, *targets) in enumerate(route, start=1):
        kept = [entry for entry in targets if entry != NOWHERE]
        if kept or end - first == _CHUNK or end == len(route) or route[end][0] != NOWHERE:
            yield slice(first_row + first, first_row + end), route[first][0], kept
            first = end


def convolve_rows_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


def scan_shape(queries: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return values.new_empty(values.shape)


CONVOLVE_ROWS_SCHEMA = torch.library.infer_schema(_convolve_rows, mutates_args=["tails"])
SCAN_SCHEMA = torch.library.infer_schema(_scan, mutates_args=["matrices"])
convolve_rows = define_op(f"convolve_rows{CONVOLVE_ROWS_SCHEMA}", convolve_rows_shape, _convolve_rows)
scan = define_op(f"scan{SCAN_SCHEMA}", scan_shape, _scan)
