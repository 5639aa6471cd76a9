"""Traces a call with Dynamo, into a graph that takes only tensors and that another process can build."""

import functools
import importlib
import io
import pickle
import re
import types
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from omnirun.runner.compile import torch_private
from omnirun.runner.compile.function import Call
from omnirun.runner.compile.reads import Line, at_line
from omnirun.runner.compile.state import TensorSpec

_LIBRARY_FOLDERS = Path(torch.__file__).parent, Path(__file__).parents[2]


class UntraceableError(Exception):
    """The call does something that no graph can hold. The message says what, and at which line."""


class NeedsPythonError(Exception):
    """The call can be compiled, but its graph cannot stand alone as a C++ library."""


class FlatGraph(NamedTuple):
    source: str  # defines `forward(self, *tensors)`
    globals: bytes  # pickled
    specs: list[TensorSpec]  # of those tensors

    def function(self) -> Callable[..., tuple[Tensor, ...]]:
        namespace = _Unpickler(io.BytesIO(self.globals)).load()
        exec(self.source, namespace)
        return functools.partial(namespace["forward"], None)


def first_call(compiled: Callable[..., Any], call: Call) -> tuple[list[Tensor], Any]:
    """Have Dynamo trace `compiled`, with the dynamic dimensions left open. Raises UntraceableError.

    Returns the tensors that it was given, in the order of `call.specs`, and its result.
    """
    if side_effect := call.find_side_effect():
        raise UntraceableError(side_effect)
    state = call.read_state()
    if changed := state.difference(call.state):
        raise UntraceableError(at_line(call.variant.reads.line_of(), f"{changed} changed during warm-up"))
    # A slice of one row counts as contiguous whatever its first stride is. A build must not take that stride over.
    args = [x.detach().clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in call.args]
    tensors = [x for x in args if isinstance(x, Tensor)] + state.tensors
    for tensor, spec in zip(tensors, call.specs, strict=True):
        torch_private.mark_dynamic(tensor, spec.shape)
    try:
        with torch_private.tracing(), torch.compiler.set_stance("default"):
            result = compiled(*args)
    except torch_private.tracing_errors() as error:
        raise UntraceableError(_explain(error, call)) from error
    return tensors, result


def trace(call: Call) -> FlatGraph:
    """Raises UntraceableError or NeedsPythonError."""
    function = call.variant.function
    runs = []

    def backend(graph: fx.GraphModule, example_inputs: object) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            versions = list(map(torch_private.version_of, inputs))
            outputs = graph(*inputs)
            written = [x for x, version in zip(inputs, versions, strict=True) if torch_private.version_of(x) != version]
            runs.append((graph, inputs, outputs, written))
            return outputs

        return run

    def with_own_outputs(*args: Any) -> list[Tensor]:
        """The copies make each result an output of the graph, even one that is just an input. They cost nothing."""
        return [x.clone() for x in function(*args)]

    compiled = torch.compile(torch_private.fresh_copy(with_own_outputs), backend=backend, fullgraph=True, dynamic=False)
    tensors, results = first_call(compiled, call)
    [(graph, inputs, outputs, written)] = runs
    users = Counter(x.untyped_storage() for x in tensors[len(call.variant.inputs) :])
    if any(users[x.untyped_storage()] > 1 for x in written):
        raise NeedsPythonError("it writes to a tensor that shares its memory with another")
    flat = _flatten(graph.graph, _places(inputs, tensors), _places(results, outputs), len(tensors))
    code = flat.python_code("self")
    pickled = io.BytesIO()
    try:
        _Pickler(pickled).dump(code.globals)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise NeedsPythonError(f"its graph calls more than torch's ops ({error})") from error
    return FlatGraph(code.src, pickled.getvalue(), call.specs)


def _places(values: Sequence[object], among: Sequence[object]) -> list[int | None]:
    places = {id(value): place for place, value in enumerate(among)}
    return [places.get(id(value)) for value in values]


def _flatten(graph: fx.Graph, input_places: list[int | None], output_places: list[Any], num_tensors: int) -> fx.Graph:
    """Dynamo's graph takes the tensors that it uses and their dynamic sizes. The flat one takes all, in our order."""
    flat = fx.Graph()
    tensors = [flat.placeholder(f"tensor_{place}") for place in range(num_tensors)]
    places = dict(zip(graph.find_nodes(op="placeholder", sort=True), input_places, strict=True))
    copies = {node: tensors[place] for node, place in places.items() if place is not None}
    for node in [node for node in places if node not in copies]:
        source = torch_private.find_size(node, list(places))
        if source is not None and source[0] in copies:
            copies[node] = flat.call_method("size", (copies[source[0]], source[1]))
        elif (checks := torch_private.checks_of(node)) is not None:
            # It is the size of a tensor that only dead code has read. Nodes that are in `copies` are not copied.
            copies |= dict.fromkeys([node, *checks], tensors[0])
        else:
            raise NeedsPythonError(f"its input {node.name} is not a tensor that it keeps")
    if graph.find_nodes(op="get_attr") or graph.find_nodes(op="call_module"):
        raise NeedsPythonError("its graph holds a subgraph or a constant")
    outputs: Any = flat.graph_copy(graph, copies)
    flat.output(tuple(outputs[place] for place in output_places))
    return flat


def _explain(error: Exception, call: Call) -> str:
    """Dynamo's message begins with the cause, and ends with the stack of the code that it was tracing."""
    message = str(error).strip()
    lines = [Line(file, int(number)) for file, number in re.findall(r'File "(.+?)", line (\d+)', message)]
    own = [line for line in lines if not any(map(Path(line.file).is_relative_to, _LIBRARY_FOLDERS))]
    cause = message.partition("\n")[0][:200]
    if "data-dependent" in cause:
        cause = "it branches or loops on the batch size, or on a tensor's values"
    return at_line(own[-1] if own else call.variant.reads.line_of(), cause)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> tuple[str, str] | None:
        """Modules and torch's ops cannot be pickled, so they are saved by name."""
        if isinstance(value, types.ModuleType):
            return "module", value.__name__
        if isinstance(value, type(torch.ops.aten.add.default) | type(torch.ops.aten.add)):
            return "op", str(value)
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, saved: tuple[str, str]) -> object:
        kind, name = saved
        if kind == "module":
            return importlib.import_module(name)
        return functools.reduce(getattr, name.split("."), torch.ops)
