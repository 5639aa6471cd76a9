"""Runs the step's units on fixed buffers, padded to a bucket, and on CUDA replays them as graphs."""

import bisect
import functools
import gc
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from omnirun import machine
from omnirun.checking import Positive, checked
from omnirun.errors import ConfigError, gist
from omnirun.runner.parts.protocols import CaptureCounts, RunnerContext, Unit

Run = Callable[[], tuple[Tensor, ...]]

_GRAPH_BUCKETS = sorted([1, 2, 4, 8, *(rows << power for rows in (16, 24) for power in range(12))])
_DRIVER_BYTES = 8 << 20  # an allowance for what the driver keeps of each graph


class BucketCapture:
    @attrs.frozen(kw_only=True, field_transformer=checked)
    class Config:
        # Batch sizes to pad to. None: 1, 2, 4, 8, 16, 24, 32, 48... with CUDA graphs; without them padding is waste.
        buckets: list[Positive] | None = None

    def __init__(self, config: Config, context: RunnerContext) -> None:
        self.counts = CaptureCounts()
        self._graphs, self._device = context.cuda_graphs, context.device
        self._buckets = _GRAPH_BUCKETS if config.buckets is None and self._graphs else config.buckets
        self._units: list[_BucketedUnit] = []

    def wrap(self, unit: Unit, padding: Sequence[Tensor], sizes: Sequence[int], max_rows: int) -> Unit:
        buckets = [rows for rows in self._buckets or range(1, max_rows) if rows < max_rows]
        self._units.append(_BucketedUnit(unit, padding, sorted(sizes), sorted({*buckets, max_rows}), self.counts))
        return self._units[-1]

    def warm_up(self) -> int:
        """One build serves every shape. A CPU runs the quickest; a GPU runs the largest, to learn what it needs."""
        end, pool = -1 if self._device.type == "cuda" else 0, 0
        for unit in self._units:
            run = unit.bind(unit.buckets[end], (unit.sizes or [1])[end])
            pool = max(pool, machine.working_bytes(self._device, run))
        graphs = sum(len(unit.buckets) * len(unit.sizes) for unit in self._units)
        return pool + (pool + graphs * _DRIVER_BYTES) * self._graphs

    def capture(self) -> None:
        if not self._graphs:
            return
        record = functools.partial(_record, torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device))
        collecting = gc.isenabled()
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
            if collecting:
                gc.enable()


class _BucketedUnit:
    def __init__(
        self, unit: Unit, padding: Sequence[Tensor], sizes: list[int], buckets: list[int], counts: CaptureCounts
    ) -> None:
        self.sizes, self.buckets = sizes, buckets
        self._unit, self._padding, self._counts = unit, padding, counts
        self._buffers = [row.new_empty(buckets[-1], *row.shape).copy_(row) for row in padding]
        self._used = 0  # the rows from here on hold padding
        self._graphs: dict[tuple[int, int], tuple[Callable[[], None], list[Tensor]]] = {}

    def bind(self, rows: int, size: int) -> Run:
        return functools.partial(self._unit, size, *(buffer[:rows] for buffer in self._buffers))

    def capture(self, record: Callable[[Callable[[], None]], Callable[[], None]]) -> None:
        """Largest first, so that the smaller graphs fit in memory that the pool already has.

        Each graph ends by copying its results out of the pool. None leaves anything there, so they replay in any order.
        """
        self._fill([buffer[:0] for buffer in self._buffers])
        for size in reversed(self.sizes):
            shared = [x.new_empty(x.shape) for x in self.bind(self.buckets[-1], size)()]
            for rows in reversed(self.buckets):
                outputs = [x[:rows] for x in shared]
                self._graphs[rows, size] = record(functools.partial(_run_into, outputs, self.bind(rows, size))), outputs

    def __call__(self, size: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        rows = len(inputs[0])
        bucket = self.buckets[bisect.bisect_left(self.buckets, rows)]
        size = next((captured for captured in self.sizes if captured >= size), size)
        self._fill(inputs)
        self._counts.padded_rows += bucket - rows
        outputs: Sequence[Tensor]
        if graph := self._graphs.get((bucket, size)):
            replay, outputs = graph
            replay()
            self._counts.graph_replays += 1
        else:
            outputs = self.bind(bucket, size)()
            self._counts.graph_fallbacks += bool(self._graphs)
        return tuple(outputs if rows == bucket else (x[:rows] for x in outputs))

    def _fill(self, inputs: Sequence[Tensor]) -> None:
        rows = len(inputs[0])
        used = self._used = max(self._used, rows)  # first, in case Ctrl-C comes in the middle
        for buffer, padding, values in zip(self._buffers, self._padding, inputs, strict=True):
            buffer[:rows] = values
            if used > rows:
                buffer[rows:used] = padding
        self._used = rows


def _run_into(outputs: list[Tensor], run: Run) -> None:
    torch._foreach_copy_(outputs, run())


def _record(pool: "torch.cuda._POOL_HANDLE", stream: torch.cuda.Stream, run: Callable[[], None]) -> Callable[[], None]:
    # Libraries load kernels for a new shape, which a graph cannot do. Not on `stream`: cuBLAS would take its workspace
    # from outside the graphs' pool, where other code can free it.
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        run()
    return graph.replay
