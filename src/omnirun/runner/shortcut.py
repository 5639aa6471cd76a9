"""Calls Inductor's C++ directly. On a CPU, the guards and wrappers around it would be a fifth of a decode step.

It watches one ordinary call, and repeats what reached the C++. Whatever it does not recognize goes the ordinary way.
"""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAX_BINDINGS = 256


class _Call(NamedTuple):
    entry: Callable[[list[Any]], Sequence[Tensor]]
    symbols: list[Any]  # the inputs as they were traced
    inputs: list[Any]
    outputs: list[Tensor]


class _Binding(NamedTuple):
    entry: Callable[[list[Any]], Sequence[Tensor]]
    inputs: list[Tensor | None]
    tensors: list[tuple[int, int]]  # a place among the inputs, and the argument that fills it
    sizes: list[tuple[int, int, Callable[[Tensor, int], int], int]]  # the same, then a size or stride and its dimension
    outputs: list[int]
    held: list[object]  # the arguments that are known by their ids


class Shortcut:
    """A call is repeated if it has the very same objects as one before, but for its tensors.

    Those must have the same dtypes and layouts, and differ in size only in their `open_dims` leading dimensions.
    """

    def __init__(self, open_dims: Sequence[int]) -> None:
        self.bindings: dict[tuple[object, ...], _Binding] = {}
        self._open_dims = open_dims
        self._seen: list[_Call] | None = None

    def watch(self, module: torch.fx.GraphModule, build: Callable[[], Any]) -> Any:
        """Returns what `build` makes of the module, with its innermost call under watch."""
        symbols = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        earlier, built = _compiled_graphs(), build()
        for key, graph in _compiled_graphs().items():
            if key not in earlier:
                graph.current_callable = functools.partial(self._note, graph.current_callable, symbols)
        return built

    def __call__(self, guarded: Callable[..., Any], args: Sequence[Any]) -> Any:
        key = tuple(
            (x.dtype, x.shape[count:], x.is_contiguous() or x.stride()) if isinstance(x, Tensor) else id(x)
            for x, count in zip(args, self._open_dims, strict=True)
        )
        if binding := self.bindings.get(key):
            inputs = binding.inputs.copy()
            for place, argument in binding.tensors:
                inputs[place] = args[argument]
            for place, argument, measure, dim in binding.sizes:
                inputs[place] = _scalar(measure(args[argument], dim))
            outputs = binding.entry(inputs)
            return tuple(outputs[index] for index in binding.outputs)

        args = [x.detach() if isinstance(x, Tensor) else x for x in args]  # one tensor given twice becomes two
        seen = self._seen = []
        try:
            result = guarded(*args)
        finally:
            self._seen = None
        if len(seen) == 1 and len(self.bindings) < _MAX_BINDINGS and (binding := _bind(args, result, seen[0])):
            self.bindings[key] = binding
        return result

    def _note(self, entry: Callable[[list[Any]], Sequence[Tensor]], symbols: list[Any], inputs: list[Any]) -> Any:
        given = list(inputs)  # the entry empties its list
        outputs = entry(inputs)
        if self._seen is not None:
            self._seen.append(_Call(entry, symbols, given, list(outputs)))
        return outputs


def _bind(args: Sequence[object], result: Sequence[Tensor], call: _Call) -> _Binding | None:
    if type(result) is not tuple:
        return None
    arguments = {id(x): index for index, x in enumerate(args) if isinstance(x, Tensor)}
    tensors = [(place, arguments[id(x)]) for place, x in enumerate(call.inputs) if id(x) in arguments]
    made = [id(x) for x in call.outputs]
    if len(call.inputs) != len(call.symbols) or len(tensors) != len(arguments) or not set(map(id, result)) <= set(made):
        return None
    origins = {
        str(size): (argument, measure, dim)
        for measure in (Tensor.stride, Tensor.size)
        for place, argument in tensors
        for dim, size in enumerate(measure(call.symbols[place]))
    }
    symbolic = {place: str(x) for place, x in enumerate(call.symbols) if isinstance(x, torch.SymInt)}
    return _Binding(
        entry=call.entry,
        inputs=[None if id(x) in arguments else x if isinstance(x, Tensor) else _scalar(x) for x in call.inputs],
        tensors=tensors,
        sizes=[(place, *origins[name]) for place, name in symbolic.items() if name in origins],
        outputs=[made.index(id(x)) for x in result],
        held=[x for x in args if not isinstance(x, Tensor)],
    )


@functools.lru_cache(maxsize=4096)
def _scalar(value: int) -> Tensor:
    """The entry takes a size as a tensor, and making one costs more than the rest of the call."""
    return torch.tensor(value, device="cpu")


def _compiled_graphs() -> dict[int, Any]:
    """Inductor hands out only wrappers, and calls no hook when it loads a graph from its cache."""
    from torch._inductor.output_code import CompiledFxGraph

    return {id(x): x for x in gc.get_referrers(CompiledFxGraph) if type(x) is CompiledFxGraph}
