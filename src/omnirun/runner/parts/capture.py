"""Runs the step's units on fixed buffers, padded to a bucket, and on CUDA replays them as graphs."""

import bisect
import functools
import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from omnirun.config.parts import CaptureConfig
from omnirun.errors import ConfigError, gist
from omnirun.runner.graph_recorder import GraphRecorder
from omnirun.runner.parts.protocols import CaptureCounts, RunnerContext, Unit
from omnirun.system import machine

Run = Callable[[], tuple[Tensor, ...]]

# 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on
_GRAPH_BUCKETS = sorted([1, 2, 4, 8, *(rows << power for rows in (16, 24) for power in range(12))])
DRIVER_BYTES = 8 << 20  # an allowance for the memory that the driver keeps for each graph


class BucketCapture:
    """The default `CaptureManager`: pads each batch up to a bucket, and replays one CUDA graph per bucket.

    A unit is one of the step's tensor functions: the forward pass, sampling, or the codec. It is called as
    `unit(size, *inputs)`, where each input is [rows, ...] and `size` is its other variable dimension, such as the
    context length. A graph is recorded for every pair of bucket and size. Without CUDA graphs, the unit is called
    directly: on the same buffers if `buckets` is set, and otherwise on its inputs as they are.

    `counts` holds the number of graph replays, of calls that found no graph, and of padding rows.
    """

    Config = CaptureConfig

    def __init__(self, config: CaptureConfig, context: RunnerContext) -> None:
        self.counts = CaptureCounts()
        self._use_graphs = context.cuda_graphs
        self._device = context.device
        self._buckets = config.buckets
        if config.buckets is None and self._use_graphs:
            self._buckets = _GRAPH_BUCKETS
        self._units: list[_BucketedUnit] = []

    def wrap(self, unit: Unit, padding: Sequence[Tensor], sizes: Sequence[int], max_rows: int) -> Unit:
        candidates = self._buckets or range(1, max_rows)
        buckets = {rows for rows in candidates if rows < max_rows}
        buckets.add(max_rows)
        wrapped = _BucketedUnit(unit, padding, sorted(sizes), sorted(buckets), self.counts)
        self._units.append(wrapped)
        return wrapped.run_unpadded if self._buckets is None else wrapped

    def warm_up(self) -> int:
        """Run each unit once. Returns the bytes of GPU memory that the units and their graphs need.

        One compiled build serves every shape, so one run is enough. A CPU runs the smallest shape, which is the
        quickest. A GPU runs the largest, to measure its peak memory.
        """
        index = -1 if self._device.type == "cuda" else 0
        peak_bytes = 0
        for unit in self._units:
            size = unit.sizes[index] if unit.sizes else 1
            run = unit.bind(unit.buckets[index], size)
            peak_bytes = max(peak_bytes, machine.working_bytes(self._device, run))
        if not self._use_graphs:
            return peak_bytes
        num_graphs = sum(len(unit.buckets) * len(unit.sizes) for unit in self._units)
        graph_bytes = peak_bytes + num_graphs * DRIVER_BYTES  # the graphs have a memory pool of their own
        return peak_bytes + graph_bytes

    def capture(self) -> None:
        if not self._use_graphs:
            return
        record = GraphRecorder(self._device)
        gc_was_enabled = gc.isenabled()
        gc.disable()  # freeing another engine's graph would break the recording
        try:
            for unit in self._units:
                unit.capture(record)
        except RuntimeError as error:
            raise ConfigError(
                f"a CUDA graph could not be recorded ({gist(error.__context__ or error)}). If memory ran out, lower "
                "scheduler.max_batch or the cache's size. A part of your own must not read a tensor's values in Python "
                "or copy from the host. compile.cuda_graphs=false runs without graphs."
            ) from error
        finally:
            if gc_was_enabled:
                gc.enable()


class _BucketedUnit:
    """One unit, with its fixed input buffers and its graphs."""

    def __init__(
        self, unit: Unit, padding: Sequence[Tensor], sizes: list[int], buckets: list[int], counts: CaptureCounts
    ) -> None:
        self.sizes = sizes
        self.buckets = buckets
        self._unit = unit
        self._padding = padding
        self._counts = counts
        self._buffers = [row.new_empty(buckets[-1], *row.shape).copy_(row) for row in padding]
        self._views: dict[int, list[Tensor]] = {}
        self._used_rows = 0  # the buffers hold padding from this row on
        # (bucket, size) -> the graph's replay function, and the tensors that it writes its outputs to
        self._graphs: dict[tuple[int, int], tuple[Callable[[], None], list[Tensor]]] = {}

    def bind(self, rows: int, size: int) -> Run:
        """A function that runs the unit on the first `rows` rows of the buffers."""
        return functools.partial(self._unit, size, *self._first_rows(rows))

    def capture(self, record: Callable[[Callable[[], None]], Callable[[], None]]) -> None:
        """Record the largest graph first, so that the smaller ones fit in memory that the pool already has.

        Each graph ends by copying its results out of the pool. Since none leaves anything there, the graphs can be
        replayed in any order.
        """
        self._fill([buffer[:0] for buffer in self._buffers])  # resets every row to padding
        for size in reversed(self.sizes):
            run_largest = self.bind(self.buckets[-1], size)
            output_buffers = [x.new_empty(x.shape) for x in run_largest()]
            for rows in reversed(self.buckets):
                outputs = [x[:rows] for x in output_buffers]
                replay = record(functools.partial(_run_into, outputs, self.bind(rows, size)))
                self._graphs[rows, size] = (replay, outputs)

    def __call__(self, size: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        rows = len(inputs[0])
        bucket = self.buckets[bisect.bisect_left(self.buckets, rows)]
        size = self._rounded(size)
        self._fill(inputs)
        self._counts.padded_rows += bucket - rows
        outputs: Sequence[Tensor]
        if graph := self._graphs.get((bucket, size)):
            replay, outputs = graph
            replay()
            self._counts.graph_replays += 1
        else:
            run = self.bind(bucket, size)
            outputs = run()
            if self._graphs:
                self._counts.graph_fallbacks += 1
        if rows == bucket:
            return tuple(outputs)
        return tuple(x[:rows] for x in outputs)

    def run_unpadded(self, size: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._unit(self._rounded(size), *inputs)

    def _rounded(self, size: int) -> int:
        """Round up to a captured size. A size beyond them all stays as it is, and runs without a graph."""
        return next((captured for captured in self.sizes if captured >= size), size)

    def _fill(self, inputs: Sequence[Tensor]) -> None:
        """Copy the inputs into the buffers, and restore the padding that an earlier, larger batch overwrote."""
        rows = len(inputs[0])
        dirty_rows = max(self._used_rows, rows)
        self._used_rows = dirty_rows  # set before the copies, in case Ctrl-C interrupts them
        torch._foreach_copy_(self._first_rows(rows), list(inputs))
        if dirty_rows > rows:
            for buffer, padding in zip(self._buffers, self._padding, strict=True):
                buffer[rows:dirty_rows] = padding
        self._used_rows = rows

    def _first_rows(self, rows: int) -> list[Tensor]:
        """Views of the buffers. They are kept, because making them anew would be a visible part of a small step."""
        if rows not in self._views:
            self._views[rows] = [buffer[:rows] for buffer in self._buffers]
        return self._views[rows]


def _run_into(outputs: list[Tensor], run: Run) -> None:
    torch._foreach_copy_(outputs, run())
