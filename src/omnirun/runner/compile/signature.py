"""What a compiled function is built for, and the check that a call fits it.

Compiled C++ trusts its inputs. Every call is therefore reduced to a Signature first, and runs only the build that was
made for exactly that Signature.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import attrs
import torch
from torch import Tensor

# The most arguments that a Binder caches, so that a caller that keeps making new ones cannot fill the memory.
_MAX_CACHED_ARGUMENTS = 4096


@attrs.frozen
class TensorSpec:
    dtype: torch.dtype
    device: str
    shape: tuple[str | int, ...]  # a name stands for a dynamic dimension, and dimensions with one name are equal


@attrs.frozen
class Signature:
    """A function, and its arguments with a TensorSpec in the place of each tensor."""

    function: Callable[..., tuple[Tensor, ...]]
    arguments: tuple[Any, ...]

    def tensors(self) -> list[TensorSpec]:
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, TensorSpec)]

    def fill(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """The arguments of a call with these tensors, which come in the order of `tensors()`."""
        remaining = iter(tensors)

        def rebuild(value: Any) -> Any:
            if isinstance(value, tuple):
                return same_kind(value, [rebuild(item) for item in value])
            return next(remaining) if isinstance(value, TensorSpec) else value

        return tuple(rebuild(self.arguments))


class _Argument(NamedTuple):
    """An argument that is not itself a tensor: weights, caches or a constant. Each is flattened once, and cached."""

    value: object  # held so that no other object can take its id
    spec: Any  # `value` with a TensorSpec in the place of each tensor
    spec_number: int  # equal for equal specs, and quicker to compare
    tensors: list[Tensor]
    sizes: list[tuple[str, int]]  # the name and size of each dynamic dimension


class Binder:
    """Turns one function's calls into signatures and flat lists of tensors. It is on the path of every decode step."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self._function = function
        hints = typing.get_type_hints(function, include_extras=True)
        self._hints = [hints.get(name) for name in inspect.signature(function).parameters]
        self._names = [_dynamic_names(hint) for hint in self._hints]  # for each parameter, its dynamic dimensions
        self._arguments: dict[tuple[int, int], _Argument] = {}  # by position and id
        self._spec_numbers: dict[Any, int] = {}

    def bind(self, args: Sequence[Any]) -> tuple[tuple[object, ...], list[Tensor]]:
        """Returns a key that is equal for calls of one signature, and the call's tensors as a flat list.

        Raises ValueError if two dynamic dimensions of the same name differ in size.
        """
        key: list[object] = []
        tensors: list[Tensor] = []
        sizes: list[tuple[str, int]] = []
        for position, (value, names) in enumerate(zip(args, self._names, strict=False)):
            if isinstance(value, Tensor):
                shape = value.shape
                key.append((value.dtype, value.device, len(shape), shape[len(names) :]))
                tensors.append(value.contiguous())
                sizes += zip(names, shape, strict=False)
            else:
                argument = self._arguments.get((position, id(value))) or self._flatten(position, value)
                key.append(argument.spec_number)
                tensors += argument.tensors
                sizes += argument.sizes
        distinct = set(sizes)
        if len(distinct) != len(dict(distinct)):  # some name has two sizes
            raise ValueError(f"{self._function.__name__} got tensors whose sizes disagree: {sorted(distinct)}")
        return tuple(key), tensors

    def signature(self, args: Sequence[Any]) -> Signature:
        return Signature(self._function, tuple(map(_describe, args, self._hints)))

    def _flatten(self, position: int, value: object) -> _Argument:
        """Collect the tensors inside an argument, and cache them for later calls that pass the same object."""
        spec = _describe(value, self._hints[position])
        tensors = []
        sizes: set[tuple[str, int]] = set()
        for leaf, leaf_spec in zip(leaves(value), leaves(spec), strict=True):
            if not isinstance(leaf, Tensor):
                continue
            if not leaf.is_contiguous():  # a copy would lose what the function writes to it
                raise ValueError(f"{self._function.__name__} got weights or state that are not contiguous")
            tensors.append(leaf)
            dimensions = zip(leaf_spec.shape, leaf.shape, strict=False)
            sizes.update((name, size) for name, size in dimensions if isinstance(name, str))
        spec_number = self._spec_numbers.setdefault(spec, len(self._spec_numbers))
        argument = _Argument(value, spec, spec_number, tensors, list(sizes))
        if len(self._arguments) >= _MAX_CACHED_ARGUMENTS:
            self._arguments.clear()
        self._arguments[position, id(value)] = argument
        return argument


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested tuples and lists, depth first."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def _describe(value: Any, hint: Any) -> Any:
    """Replace each tensor in `value` with its TensorSpec. The type annotation `hint` names the dynamic dimensions."""
    if isinstance(value, Tensor):
        names = _dynamic_names(hint)
        return TensorSpec(value.dtype, str(value.device), (*names, *value.shape[len(names) :]))
    if type(value) in (tuple, list):
        item_hint = typing.get_args(hint)[0] if typing.get_origin(hint) in (tuple, list) else None
        return tuple(_describe(item, item_hint) for item in value)
    if isinstance(value, tuple):  # a NamedTuple, whose fields have annotations of their own
        fields = list(map(_describe, value, _field_hints(type(value))))
        return same_kind(value, fields)
    return value


def _dynamic_names(hint: Any) -> tuple[str, ...]:
    """The names of a tensor's leading dimensions, such as ("rows",) for `Annotated[Tensor, "rows"]`."""
    return tuple(hint.__metadata__) if typing.get_origin(hint) is Annotated else ()


@functools.cache
def _field_hints(named_tuple: Any) -> list[Any]:
    hints = typing.get_type_hints(named_tuple, include_extras=True)
    return [hints.get(name) for name in named_tuple._fields]


def same_kind(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """`items` as a tuple of the same type as `original`, which may be a NamedTuple."""
    return tuple(items) if type(original) is tuple else type(original)(*items)
