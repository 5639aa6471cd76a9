"""A copy that a graph can skip: which rows it moves is read on the device, and not fixed when it is recorded."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["target_rows", "max_rows"])
def _copy_rows(sources, target, target_rows, max_rows, width: tl.constexpr, padded_width: tl.constexpr):
    """Each program handles one row of all the `sources`, which are a tuple of pointers."""
    row = tl.program_id(0).to(tl.int64)
    target_row = tl.load(target_rows + row)
    if target_row >= 0:
        column = tl.arange(0, padded_width)
        for index in tl.static_range(len(sources)):
            values = tl.load(sources[index] + row * width + column, column < width)
            tl.store(target + (index * max_rows + target_row) * width + column, values, column < width)


def copy_rows(sources: Sequence[Tensor], target: Tensor, target_rows: Tensor) -> None:
    """Set `target[n, target_rows[row]] = sources[n][row]`, except where `target_rows[row]` is -1.

    Each source is [rows, width], `target` is [len(sources), max_rows, width], and `target_rows` is [rows] in int64.
    """
    _, max_rows, width = target.shape
    pointers = tuple(source.contiguous() for source in sources)
    _copy_rows[len(target_rows),](
        pointers, target, target_rows.contiguous(), max_rows, width, triton.next_power_of_2(width), num_warps=4
    )
