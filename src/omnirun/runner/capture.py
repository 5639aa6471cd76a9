"""Runs the step's units on fixed buffers, padded to a bucket, and on CUDA replays them as graphs."""

import bisect
import functools
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from omnirun.checking import Positive, checked
from omnirun.runner.protocols import RunnerContext, Unit

Replay = Callable[[], tuple[Tensor, ...]]


class BucketCapture:
    @attrs.frozen(kw_only=True, field_transformer=checked)
    class Config:
        # Batch sizes to pad to. None: powers of two with CUDA graphs; without them padding is only waste.
        buckets: list[Positive] | None = None

    def __init__(self, config: Config, context: RunnerContext) -> None:
        self._context = context
        self._buckets = config.buckets
        if self._buckets is None and context.cuda_graphs:
            self._buckets = [2**power for power in range(context.max_batch.bit_length())]
        self._units: list[_BucketedUnit] = []

    def wrap(self, unit: Unit, padding: Sequence[Tensor], sizes: Sequence[int], max_rows: int) -> Unit:
        buckets = [rows for rows in self._buckets or range(1, max_rows) if rows < max_rows]
        self._units.append(_BucketedUnit(unit, padding, sorted(sizes), sorted({*buckets, max_rows})))
        return self._units[-1]

    def capture(self) -> None:
        for unit in self._units:
            unit.bind(unit.buckets[0], unit.sizes[0] if unit.sizes else 1)()  # one build serves every shape
        if self._context.cuda_graphs:
            pool = torch.cuda.graph_pool_handle()
            # Largest first, so that the smaller graphs fit in memory that the pool already has.
            for unit in self._units:
                for rows in reversed(unit.buckets):
                    for size in reversed(unit.sizes):
                        unit.replays[rows, size] = _record(unit.bind(rows, size), pool)


class _BucketedUnit:
    def __init__(self, unit: Unit, padding: Sequence[Tensor], sizes: list[int], buckets: list[int]) -> None:
        self.sizes, self.buckets = sizes, buckets
        self.replays: dict[tuple[int, int], Replay] = {}
        self._unit, self._padding = unit, padding
        self._buffers = [row.new_empty(buckets[-1], *row.shape).copy_(row) for row in padding]

    def bind(self, rows: int, size: int) -> Replay:
        return functools.partial(self._unit, size, *(buffer[:rows] for buffer in self._buffers))

    def __call__(self, size: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        rows = len(inputs[0])
        bucket = self.buckets[bisect.bisect_left(self.buckets, rows)]
        size = next((captured for captured in self.sizes if captured >= size), size)
        for buffer, padding, values in zip(self._buffers, self._padding, inputs, strict=True):
            buffer[:rows] = values
            if bucket > rows:
                buffer[rows:bucket] = padding
        replay = self.replays.get((bucket, size)) or self.bind(bucket, size)
        return tuple(output[:rows] for output in replay())


def _record(run: Replay, pool: "torch.cuda._POOL_HANDLE") -> Replay:
    run()  # libraries pick algorithms and load kernels on a shape's first use, which a graph cannot record
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        outputs = run()

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return tuple(output.clone() for output in outputs)  # any graph in the pool may overwrite the originals

    return replay
