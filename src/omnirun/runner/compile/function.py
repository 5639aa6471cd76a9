"""A function that runs the build that was made for exactly its arguments, or else runs eagerly.

Compiled code trusts its inputs, and has its settings baked in. So each call is first matched with a Variant.
"""

import functools
import inspect
import itertools
import re
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import attrs
import torch
from torch import Tensor

from omnirun.runner.compile.reads import Reads, at_line, is_observing, observe
from omnirun.runner.compile.state import State, TensorSpec, dynamic_names

TensorFunction = Callable[..., tuple[Tensor, ...]]
Run = Callable[[Sequence[Any], list[Tensor]], tuple[Tensor, ...]]  # takes the arguments, and all the build's inputs
RunsAs = Literal["compiled", "kernel", "eager"]

# The most bindings that a function keeps, so that a caller that keeps making new arguments cannot fill the memory.
_MAX_BINDINGS = 4096


def slowest(ways: set[RunsAs]) -> RunsAs:
    """How a part runs whose functions run in these ways. One that has handed over no function is eager."""
    if not ways or "eager" in ways:
        return "eager"
    return "compiled" if "compiled" in ways else "kernel"


@attrs.define(eq=False)
class Variant:
    """What one build serves: the calls whose input tensors have these specs, and whose state has this description."""

    function: TensorFunction
    reads: Reads
    inputs: list[TensorSpec]
    description: dict[str, str]
    run: Run | None = None  # None while it runs eagerly


class Call(NamedTuple):
    """One call of a variant, which is the example that the variant is traced on."""

    variant: Variant
    args: Sequence[Any]
    state: State
    read_state: Callable[[], State]  # takes a new snapshot

    @property
    def specs(self) -> list[TensorSpec]:
        """Those of all the build's inputs: the tensors among the arguments, and then the state's."""
        return [*self.variant.inputs, *self.state.specs]

    def find_side_effect(self) -> str | None:
        """Run it eagerly once more. If that changes Python state, returns what and where, since no graph would."""
        before = self.read_state()
        # The inputs are copies, so that a part which keeps its last input shows a change.
        self.variant.function(*(x.clone() if isinstance(x, Tensor) else x for x in self.args))
        path = self.read_state().difference(before, same_memory=True)
        if path is None:
            return None
        *_, name = re.findall(r"\w+", re.sub(r"\[.*?\]", "", path))
        return at_line(self.variant.reads.line_of(name), f"each call changes {path}")


class CompilerHooks(Protocol):
    """The Compiler's methods through which a wrapped function reports its calls."""

    @property
    def warmed_up(self) -> bool: ...

    def add(self, call: Call) -> None:
        """A new variant has run eagerly during warm-up. Give it a build, now or before warm-up ends."""

    def note(self, runs_as: RunsAs) -> None:
        """A function of the current section's part runs in this way."""

    def note_new_variant(self, changed: str | None) -> None:
        """A call after warm-up fits no variant. `changed` is the path of a value that has changed, if that is why."""


class PlainFunction:
    """A function that is not to be compiled. It only tells the compiler how it runs."""

    def __init__(self, function: TensorFunction, compiler: CompilerHooks, runs_as: RunsAs) -> None:
        self._function = function
        self._compiler = compiler
        self._runs_as = runs_as

    def __call__(self, *args: Any) -> tuple[Tensor, ...]:
        if torch.compiler.is_compiling() or is_observing():  # it becomes a piece of the function that calls it
            return self._function(*args)
        return self._run_alone(args)

    def _run_alone(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        self._compiler.note(self._runs_as)
        return self._function(*args)


class CompiledFunction(PlainFunction):
    """The arguments that are not tensors may be any objects. It is on the path of every decode step."""

    def __init__(self, function: TensorFunction, compiler: CompilerHooks, *, is_fixed: bool = False) -> None:
        super().__init__(function, compiler, "compiled")
        self._is_fixed = is_fixed
        hints = typing.get_type_hints(function, include_extras=True)
        self._parameters = [(name, hints.get(name)) for name in inspect.signature(function).parameters]
        dimensions = [dynamic_names(hint) for _, hint in self._parameters]
        self._key = functools.lru_cache(_MAX_BINDINGS)(functools.partial(_binding_key, dimensions))
        self._variants: list[Variant] = []
        self._bindings: dict[tuple[object, ...], Call] = {}  # by the input tensors' specs and the other arguments' ids

    def accept_changes(self) -> None:
        """Have `find_change` compare with the state as it is now."""
        self._bindings = {key: call._replace(state=call.read_state()) for key, call in self._bindings.items()}

    def forget_bindings(self) -> None:
        """Have every call matched with a variant anew, even if its arguments were said to be fixed."""
        self._bindings.clear()

    def find_change(self) -> str | None:
        """The path of a value that has changed or a tensor that has moved, if there is one."""
        for key, call in self._bindings.items():
            if self._has_changed(call):
                state = call.read_state()
                if path := state.difference(call.state, same_memory=True):
                    return path
                self._bindings[key] = call._replace(state=state)
        return None

    def _has_changed(self, call: Call) -> bool:
        return not self._is_fixed and call.state.has_changed()

    def _run_alone(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        args = list(args)
        inputs = []
        signature: list[object] = []
        for position, value in enumerate(args):
            if isinstance(value, Tensor):
                args[position] = value.contiguous()
                inputs.append(args[position])
                signature.append((value.dtype, value.device, value.shape))
            else:
                signature.append(id(value))
        key, sizes = self._key(*signature)
        call = self._bindings.get(key)
        if call is None or (call.variant.run and self._has_changed(call)):
            earlier = call
            call = self._match(args)
            if call is None:
                return self._run_new_variant(key, args, earlier)
            self._bind(key, call)
        if call.variant.run is None:
            return self._function(*args)
        sizes = sizes | call.state.sizes
        if len(sizes) != len(dict(sizes)):  # some name has two sizes
            raise ValueError(f"{self._function.__name__} got tensors whose sizes disagree: {sorted(sizes)}")
        return call.variant.run(args, inputs + call.state.tensors)

    def _match(self, args: Sequence[Any]) -> Call | None:
        """Other layers, or a new cache, read the same as those that a variant was made for, and so share its build."""
        inputs, roots = self._split(args)
        for variant in self._variants:
            if variant.inputs == inputs:
                call = _new_call(variant, args, roots)
                if call.state.description == variant.description:
                    return call
        return None

    def _run_new_variant(
        self, key: tuple[object, ...], args: Sequence[Any], earlier: Call | None
    ) -> tuple[Tensor, ...]:
        if earlier:
            self._compiler.note_new_variant(earlier.read_state().difference(earlier.state))
        elif self._compiler.warmed_up:
            self._compiler.note_new_variant(None)
        result, reads = observe(self._function, args, may_repeat=not self._compiler.warmed_up)
        inputs, roots = self._split(args)
        call = _new_call(Variant(self._function, reads, inputs, {}), args, roots)
        call.variant.description = call.state.description
        self._variants.append(call.variant)
        self._bind(key, call)
        if not earlier and not self._compiler.warmed_up:
            self._compiler.add(call)
        return result

    def _split(self, args: Sequence[Any]) -> tuple[list[TensorSpec], dict[str, tuple[object, Any]]]:
        """The specs of the input tensors, and the other arguments by name, each with its annotation."""
        inputs = []
        roots: dict[str, tuple[object, Any]] = {"function": (self._function, None)}
        for position, value in enumerate(args):
            name, hint = self._parameters[min(position, len(self._parameters) - 1)]
            if isinstance(value, Tensor):
                inputs.append(TensorSpec.of(value, dynamic_names(hint)))
            else:
                roots[name if position < len(self._parameters) else f"{name}[{position}]"] = (value, hint)
        return inputs, roots

    def _bind(self, key: tuple[object, ...], call: Call) -> None:
        """The binding holds the arguments that it is keyed by, so no other object can take their ids."""
        if len(self._bindings) >= _MAX_BINDINGS:
            self._bindings.clear()
        self._bindings[key] = call._replace(args=[x for x in call.args if not isinstance(x, Tensor)])


def _binding_key(
    dimensions: list[tuple[str, ...]], *args: int | tuple[torch.dtype, torch.device, torch.Size]
) -> tuple[tuple[object, ...], set[tuple[str, int]]]:
    """The key of a call's binding, and the name and size of each dynamic dimension of its input tensors.

    `dimensions` are the names for each parameter. Each of `args` describes a tensor, or is another argument's id.
    """
    key: list[object] = []
    sizes: set[tuple[str, int]] = set()
    all_names = itertools.chain(dimensions, itertools.repeat(dimensions[-1]))  # for a `*tensors`
    for value, names in zip(args, all_names, strict=False):
        if isinstance(value, int):
            key.append(value)
        else:
            dtype, device, shape = value
            key.append((dtype, device, len(shape), shape[len(names) :]))
            sizes.update(zip(names, shape, strict=False))
    return tuple(key), sizes


def _new_call(variant: Variant, args: Sequence[Any], roots: dict[str, tuple[object, Any]]) -> Call:
    def read_state() -> State:
        return State(roots, variant.reads)

    return Call(variant, args, read_state(), read_state)
