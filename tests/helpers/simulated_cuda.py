"""A stand-in for a CUDA device, so that omnirun's own `device=cuda` code runs where there is no GPU.

Its tensors say that they are on cuda:0 and keep their values on the CPU. It holds a program to CUDA's rules:

- An op takes tensors of one device, and fresh memory holds rubbish.
- Reading a value, a shape that depends on values, and a copy with unpinned memory all make the host wait.
- A copy to the host happens as late as it may: when its event is waited for.
- A graph records ops and kernel launches without running them, and replays them on the same memory with the same
  Python values. Waiting while it records is an error, and so is replaying after its memory was freed.
- Graphs that share a pool overwrite what the others left in it.
- Streams come in turn from pools of 32. Freeing a graph frees the cuBLAS workspace of all that share its stream.
- cuDNN is refused where it would round float32 to TF32, or plan an attention for every new length.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, memory):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=CUDA, **layout)
        self.held, self.memory = values, memory
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("the simulated device serves only the thread that entered it")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.held})"


class Memory:
    """An allocation. It lives as long as the program holds a tensor on it; a graph does not keep it alive."""

    def __init__(self, card, values):
        self.card, self.values, self.size = card, values, values.untyped_storage().nbytes()
        self.born, self.graph = card.clock, card.recording
        card.allocate(self.size)

    def __del__(self):
        self.card.used -= self.size


class Stream:
    def __init__(self, device=None, priority=0):
        self.priority, self.handle, self.card = priority, None, None
        self.seen, self.copies = 0, []
        if device:
            self._take_from_pool()

    def _take_from_pool(self):
        self.card = weakref.ref(Card.current)
        self.handle = self.priority, next(Card.current.streams_taken[self.priority]) % 32
        self.copies = []

    def __eq__(self, other):
        return self.handle == other.handle

    def wait_stream(self, other):
        if self.card and self.card() is not Card.current:  # The engine's side stream outlives each test's card.
            self._take_from_pool()
        self.seen = Card.current.clock

    def record_event(self):
        event, self.copies = Event(self.copies), []
        return event


class Event:
    def __init__(self, copies):
        self.copies = copies

    def query(self):
        return not self.copies

    def synchronize(self):
        for host, values, memory in self.copies:
            assert memory() is not None, "memory was freed while a side stream was copying it"
            host.copy_(values)
        self.copies = []


class Graph:
    def __init__(self):
        self.card, self.pool, self.launches, self.inputs = Card.current, None, [], []
        self.stream = self.workspace = None

    def __del__(self):
        self.card.workspaces.pop(self.stream, None)

    def replay(self):
        if self.card.workspaces.get(self.stream) is not self.workspace:
            raise RuntimeError("a graph was replayed on a cuBLAS workspace that has been freed")
        if any(memory() is None for memory in self.inputs):
            raise RuntimeError("a graph was replayed on memory that has been freed")
        with torch.utils._python_dispatch._disable_current_modes():
            for launch in self.launches:
                launch()
            for memory in list(self.card.in_pools):
                if memory.graph is not self and memory.graph.pool is self.pool:
                    _spoil(memory.values)


class Card(TorchDispatchMode):
    current = None

    def __init__(self, total_bytes, capability):
        super().__init__()
        self.total, self.capability = total_bytes, capability
        self.used = self.reserved = self.clock = 0
        self.pools, self.in_pools, self.pinned = {}, weakref.WeakSet(), weakref.WeakValueDictionary()
        self.stream = self.default_stream = Stream()
        self.streams_taken, self.workspaces = collections.defaultdict(itertools.count), {}
        self.recording, self.sync_is_an_error = None, False
        self.uploads = 0  # elements

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket is aten.is_pinned:
            return self._is_pinned(args[0])
        if func.overloadpacket in (aten.pin_memory, aten._pin_memory):
            pinned = args[0].clone()
            self.pinned[id(pinned)] = pinned
            return pinned
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        own, target = [x for x in tensors if isinstance(x, OnDevice)], kwargs.get("device")
        if not own and not (target and target.type == "cuda"):
            return func(*args, **kwargs)
        if func.namespace == "omnirun":  # its Python runs on the host, once; only what that launches is recorded
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if func.overloadpacket is not aten.scaled_dot_product_attention and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)

        self.clock += 1
        if func is aten._to_copy.default and own and target and target.type == "cpu":
            return self._download(args[0], kwargs.get("dtype"), kwargs.get("non_blocking"))
        if func is aten._to_copy.default and not own:
            self._upload(args[0], kwargs.get("non_blocking"))
        elif func is aten.copy_.default and len(own) == 1:
            if own[0] is args[1]:
                return args[0].copy_(self._download(args[1], None, False))
            self._upload(args[1], args[2:] == (True,))
        else:
            self._check(func, args, [x for x in tensors if not isinstance(x, OnDevice) and x.dim()])
        return self._run(func, args, {**kwargs, "device": torch.device("cpu")} if target else kwargs, own)

    def _check(self, func, args, on_host):
        if func.overloadpacket is aten.convolution and args[0].dtype == torch.float32:
            assert not torch.backends.cudnn.allow_tf32, "cuDNN would round a float32 convolution to TF32"
        if func.overloadpacket in _INDEXING:
            if on_host or any(x is not None and x.dtype == torch.bool for x in args[1]):
                self.sync("indexing with a mask or from the host")
        elif on_host:
            raise RuntimeError(f"{func} was given tensors on both cuda:0 and the CPU")
        elif _DEPENDS_ON_VALUES & set(func.tags):
            self.sync(str(func))

    def _run(self, func, args, kwargs, own):
        plain, options = tree_map(self.unwrap, (args, kwargs))
        run = functools.partial(func, *plain, **options)
        if func._schema.is_mutable:
            self.launch(run, own)
            return args[0] if func._schema.returns else None
        result, known = run(), {x.held.untyped_storage()._cdata: x.memory for x in own}

        def wrap(values):
            if not isinstance(values, torch.Tensor):
                return values
            return OnDevice(values, known.get(values.untyped_storage()._cdata) or Memory(self, values))

        wrapped = tree_map(wrap, result)
        fresh = [x for x in tree_leaves(wrapped) if isinstance(x, OnDevice) and x.memory not in known.values()]
        if func.overloadpacket in EMPTY:
            result.zero_() if self.recording else _spoil(result)  # ops that follow in a recording need valid indices
        elif fresh and self.recording:
            self.launch(functools.partial(_rerun, run, tree_leaves(result)), own)
        self.in_pools.update(x.memory for x in fresh if self.recording)
        return wrapped

    def unwrap(self, x):
        if isinstance(x, OnDevice):
            return x.held
        return x.clone() if self.recording and isinstance(x, torch.Tensor) else x

    def launch(self, run, tensors):
        if graph := self.recording:
            graph.launches.append(run)
            graph.inputs += [weakref.ref(x.memory) for x in tensors if x.memory.graph is not graph]
        else:
            with torch.utils._python_dispatch._disable_current_modes():
                run()

    def sync(self, cause):
        if self.recording:
            raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
        if self.sync_is_an_error:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")

    def _is_pinned(self, x):
        return self.pinned.get(id(x)) is x

    def _upload(self, host, non_blocking):
        self.uploads += host.numel()
        if host.numel() and (self.recording or not (non_blocking and self._is_pinned(host))):
            self.sync("a copy from the host")

    def _download(self, x, dtype, non_blocking):
        if self.recording or not non_blocking:
            self.sync("a copy to the host")
            return x.held.to(dtype, copy=True)
        assert self.stream is self.default_stream or self.stream.seen >= x.memory.born, "a stream did not wait"
        host = _spoil(torch.empty_like(x.held, dtype=dtype))
        self.stream.copies.append((host, x.held, weakref.ref(x.memory)))
        return host

    def allocate(self, size):
        self.used += size
        self.reserved = max(self.reserved, self.used)
        if self.used + (0 if self.recording else sum(self.pools.values())) > self.total:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def empty_cache(self):
        self.reserved = self.used

    def memory_reserved(self, device=None):
        return self.reserved + sum(self.pools.values())

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    @contextlib.contextmanager
    def capturing(self, graph, pool, stream, capture_error_mode):
        self.empty_cache()
        before, graph.pool, self.recording = self.used, pool, graph
        graph.stream, graph.workspace = stream.handle, self.workspaces.setdefault(stream.handle, object())
        try:
            yield
        finally:
            self.recording = None
        self.pools[pool] = max(self.pools.get(pool, 0), self.reserved - before)
        self.empty_cache()


def _rerun(run, outputs):
    for output, values in zip(outputs, tree_leaves(run()), strict=True):
        output.copy_(values)


def _spoil(x):
    return x.fill_(torch.nan if x.is_floating_point() else 1 if x.dtype == torch.bool else torch.iinfo(x.dtype).max)


@contextlib.contextmanager
def idle_device_guard():
    """Indexing selects its tensor's device in C++. This lends CUDA the CPU's way of doing that, which does nothing."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")  # the CPU's, then CUDA's
    before, guards[1] = guards[1], guards[0]
    try:
        yield
    finally:
        guards[1] = before


@contextlib.contextmanager
def simulated_cuda(total_bytes=2**30, capability=(9, 0)):
    from triton.runtime.interpreter import InterpretedFunction

    card, interpret = Card(total_bytes, capability), InterpretedFunction.run

    def launch_kernel(kernel, *args, **kwargs):
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        if not all(isinstance(x, OnDevice) for x in tensors):
            raise ValueError("a Triton kernel was given a tensor on the CPU")
        card.launch(functools.partial(interpret, kernel, *tree_map(card.unwrap, args), **kwargs), tensors)

    def attend(query, *args, attend=torch.nn.functional.scaled_dot_product_attention, **kwargs):
        """Autograd takes this op apart before the card sees it, so it is checked here."""
        on_cudnn = query.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()
        assert not on_cudnn, "cuDNN would plan this attention for each length"
        return attend(query, *args, **kwargs)

    class Selected(contextlib.nullcontext):
        """torch.cuda.device"""

    stand_ins = {
        "_lazy_init": lambda: None,
        "device": Selected,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_capability": lambda device=None: card.capability,
        "get_device_properties": lambda device=None: SimpleNamespace(memory_clock_rate=10**6, memory_bus_width=5120),
        "get_device_name": lambda device=None: "a simulation",
        "Stream": Stream,
        "stream": card.on_stream,
        "current_stream": lambda device=None: card.stream,
        "default_stream": lambda device=None: card.default_stream,
        "set_sync_debug_mode": lambda mode: setattr(card, "sync_is_an_error", mode == "error"),
        "CUDAGraph": Graph,
        "graph": card.capturing,
        "graph_pool_handle": object,
        "empty_cache": card.empty_cache,
        "memory_reserved": card.memory_reserved,
        "max_memory_allocated": card.memory_reserved,
        "mem_get_info": lambda device=None: (card.total - card.memory_reserved(), card.total),
    }
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(Card, "current", card)
        patch.setattr(InterpretedFunction, "run", launch_kernel)
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
        # `module.to(device)` would otherwise put our tensor's data into a plain parameter.
        patch.setattr(torch.__future__, "get_overwrite_module_params_on_conversion", lambda: True)
        stack.enter_context(idle_device_guard())
        torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=...) shows as a copy
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)
        yield stack.enter_context(card)
