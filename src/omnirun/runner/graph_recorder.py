"""Records CUDA graphs, on a stream that no other engine's graphs were recorded on."""

import functools
import threading
import weakref
from collections.abc import Callable

import torch

from omnirun.errors import ConfigError

_POOLED_STREAMS = 32  # PyTorch hands out this many in turn, for each device and priority
_HIGH_PRIORITY = -1  # ordinary streams, such as the one that copies outputs to the host, come from another pool

_lock = threading.Lock()
_live: "weakref.WeakSet[GraphRecorder]" = weakref.WeakSet()


class GraphRecorder:
    """Records one engine's graphs into one memory pool.

    Graphs that were recorded on one stream share a cuBLAS workspace, and freeing any of them frees it under the others
    (https://github.com/pytorch/pytorch/issues/193402). So a recorder keeps its stream for as long as a graph lives.
    """

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        with _lock:
            self.stream: torch.cuda.Stream = _unused_stream(device)
            _live.add(self)

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        """Record `run` as a graph, and return the function that replays it."""
        # Run once first, because libraries load kernels for a new shape, which they cannot do during a recording.
        # On our stream, cuBLAS would now take its workspace from outside the pool, where other code can free it.
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self.stream, capture_error_mode="thread_local"):
            run()
        return functools.partial(self._replay, graph)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """It is a method so that whoever can replay a graph keeps its recorder alive."""
        graph.replay()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    taken = [recorder.stream for recorder in _live]
    for _ in range(_POOLED_STREAMS):
        stream = torch.cuda.Stream(device, priority=_HIGH_PRIORITY)
        if stream not in taken:
            return stream
    raise ConfigError(
        f"{_POOLED_STREAMS} engines have CUDA graphs on {device} already. Close one, or set compile.cuda_graphs=false."
    )
