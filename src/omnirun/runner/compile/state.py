"""All that a call depends on apart from its input tensors: weights, caches, settings and code.

`State` walks from the call's other arguments along the names that the call reads. The tensors that it finds become
inputs of the build. Everything else is baked into the build, so it goes into the description that keys the build, and
is watched for changes.
"""

import collections
import enum
import functools
import hashlib
import importlib.util
import logging
import operator
import os
import re
import sys
import typing
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from omnirun.runner.compile.reads import Reads, attributes_of_self, is_outside

_CONSTANTS = type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device
# Their insides change by themselves, and mean nothing to a build. The variables that a call looks up count separately.
_OPAQUE = logging.Logger, type(os.environ)
_OPS = type(torch.ops.aten.add), type(torch.ops.aten.add.default)
_CACHED_FUNCTION = type(functools.cache(len))
# The attributes in which these built-in types hold what they call.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    _CACHED_FUNCTION: ("__wrapped__",),
}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    device: str
    shape: tuple[str | int, ...]  # a name stands for a dynamic dimension, and dimensions with one name are equal
    strides: tuple[int, ...] | None  # None if it is contiguous

    @classmethod
    def of(cls, tensor: Tensor, names: tuple[str, ...]) -> "TensorSpec":
        """`names` are those of its leading dimensions that are dynamic, which only a contiguous tensor can have."""
        if tensor.is_contiguous():
            return cls(tensor.dtype, str(tensor.device), (*names, *tensor.shape[len(names) :]), None)
        return cls(tensor.dtype, str(tensor.device), tuple(tensor.shape), tensor.stride())


class State:
    """A snapshot of what `reads` reaches from some objects, which are given by name with their type annotations.

    description: By path, such as `sampler.scale`. Two states with equal descriptions can run on one build.
    tensors, specs: The tensors in the order in which they were found.
    sizes: The name and size of each dynamic dimension.
    """

    def __init__(self, roots: Mapping[str, tuple[object, Any]], reads: Reads) -> None:
        self.description: dict[str, str] = {}
        self.tensors: list[Tensor] = []
        self.specs: list[TensorSpec] = []
        self.sizes: set[tuple[str, int]] = set()
        self._reads = reads
        self._names = set(reads.names)
        self._outside_names = {name for code in reads.outside for name in code.names}
        self._roots = {id(value) for value, _ in roots.values()}
        self._seen: dict[int, tuple[object, str]] = {}  # by id: each object, which must keep that id, and its path
        self._storages: dict[object, str] = {}  # the path of the first tensor on each
        # `has_changed` runs in every step, so what it checks is laid out in columns for `map`.
        self._lookups: tuple[list[Any], list[Any], list[Any]] = ([], [], [])  # a function, an owner and a key
        self._values: list[object] = []
        self._measures: tuple[list[Any], list[Any]] = ([], [])  # a function and its argument
        self._numbers: list[object] = []

        for name, (value, hint) in roots.items():
            self._visit(name, value, hint)
        for number, (code, namespace, _, global_names, imports) in enumerate(reads.outside):
            self.description[f"code {number}"] = _digest(code)
            self._visit_globals(namespace, global_names)
            for name in imports:
                self._visit_import(name, namespace.get("__package__"))
        for name in reads.environment:
            self.description[f"os.environ[{name!r}]"] = repr(os.environ.get(name))
            self._measure(os.environ.get, name)

    def has_changed(self) -> bool:
        """Whether anything that was found has been replaced, even by an equal value. A write into a tensor is not."""
        try:
            if list(map(operator.call, *self._measures)) != self._numbers:
                return True
            return not all(map(operator.is_, map(operator.call, *self._lookups), self._values))
        except (LookupError, AttributeError, ValueError):  # it has been deleted
            return True

    def difference(self, earlier: "State", *, same_memory: bool = False) -> str | None:
        """The path of the first value that differs. With `same_memory`, a tensor that has moved differs too."""
        for path in self.description | earlier.description:
            if self.description.get(path) != earlier.description.get(path):
                return path
        moved = (path for storage, path in self._storages.items() if earlier._storages.get(storage) != path)
        return next(moved, None) if same_memory else None

    def _follow(self, path: str, lookup: Callable[[Any, Any], object], owner: object, key: object) -> None:
        """Visit a value that can be replaced, and watch its place."""
        value = lookup(owner, key)
        for column, item in zip(self._lookups, (lookup, owner, key), strict=True):
            column.append(item)
        self._values.append(value)
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self._measure(Tensor.stride, value)  # it changes with `tensor.t_()` and the like
        self._visit(path, value)

    def _measure(self, function: Callable[..., object], argument: object) -> None:
        self._measures[0].append(function)
        self._measures[1].append(argument)
        self._numbers.append(function(argument))

    def _visit(self, path: str, value: Any, hint: Any = None) -> None:
        if isinstance(value, _CONSTANTS + _OPS):
            self.description[path] = repr(value)
        elif isinstance(value, _OPAQUE) or (isinstance(value, Tensor) and value.layout != torch.strided):
            self.description[path] = type(value).__qualname__  # Dynamo refuses a sparse tensor, so no build holds one
        elif isinstance(value, tuple):
            self._visit_tuple(path, value, hint)
        elif id(value) in self._seen:
            self.description[path] = f"the same as {self._seen[id(value)][1]}"
        else:
            self._seen[id(value)] = (value, path)
            if isinstance(value, Tensor):
                self._visit_tensor(path, value, hint)
            elif isinstance(value, type):
                self._visit_class(path, value)
            elif isinstance(value, FunctionType):
                self._visit_function(path, value)
            elif isinstance(value, ModuleType):
                self._visit_module(path, value)
            else:
                self._visit_object(path, value)

    def _visit_tensor(self, path: str, tensor: Tensor, hint: Any) -> None:
        spec = TensorSpec.of(tensor, dynamic_names(hint))
        first_on_storage = self._storages.setdefault(tensor.untyped_storage(), path)
        self.description[path] = f"{spec} on the memory of {first_on_storage}"
        self.tensors.append(tensor)
        self.specs.append(spec)
        self.sizes.update(pair for pair in zip(spec.shape, tensor.shape, strict=True) if isinstance(pair[0], str))  # type: ignore[misc]
        self._measure(Tensor.data_ptr, tensor)  # it changes with `tensor.data = other`, as in `module.half()`

    def _visit_tuple(self, path: str, value: tuple[Any, ...], hint: Any) -> None:
        kind = type(value)
        self.description[path] = f"{kind.__qualname__} of {len(value)}"
        if kind is tuple or "_fields" not in dir(kind):
            item_hint = typing.get_args(hint)[0] if typing.get_origin(hint) is tuple else None
            for index, item in enumerate(value):
                self._visit(f"{path}[{index}]", item, item_hint)
        else:
            for (name, field_hint), item in zip(_field_hints(kind).items(), value, strict=True):
                self._visit(f"{path}.{name}", item, field_hint)
        if not kind.__module__.startswith(("builtins", "omnirun.")):
            self._visit(f"type({path})", kind)

    def _visit_class(self, path: str, cls: type) -> None:
        """Its attributes and methods, and those of its bases, which `super()` may reach."""
        self.description[path] = f"{cls.__module__}.{cls.__qualname__}"
        if cls.__module__ == "builtins":
            return
        self._measure(len, vars(cls))
        for name, value in vars(cls).items():
            has_run = isinstance(value, FunctionType) and value.__code__ in self._reads.codes
            is_setting = self._reads.reads_any_name and not name.startswith("_") and not callable(value)
            if has_run or is_setting or self._is_read(name):
                self._follow(f"{path}.{name}", operator.getitem, vars(cls), name)
        for index, base in enumerate(cls.__bases__):
            self._visit(f"{path}.__bases__[{index}]", base)

    def _visit_function(self, path: str, function: FunctionType) -> None:
        code = function.__code__
        self.description[path] = f"{function.__globals__.get('__name__')}.{code.co_qualname}"
        if is_outside(code, function.__globals__):
            for name in "__code__", "__defaults__", "__kwdefaults__":
                self._follow(f"{path}.{name}", getattr, function, name)
            if vars(function):
                self._visit_attributes(path, function)
        if code in self._reads.codes:
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if cell != type(cell)():  # a cell is empty until its variable is assigned
                    self._follow(f"{path}.{name}", getattr, cell, "cell_contents")

    def _visit_cached_function(self, function: Any) -> None:
        """Dynamo runs its body, which the observed call did not if the result was cached. So all its names count."""
        if isinstance(function, FunctionType) and is_outside(function.__code__, function.__globals__):
            self._names.update(function.__code__.co_names)
            self._outside_names.update(function.__code__.co_names)
            self._visit_globals(function.__globals__, function.__code__.co_names)

    def _visit_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        module = namespace.get("__name__")
        for name in names:
            if name in namespace and f"{module}.{name}" not in self.description:
                self._follow(f"{module}.{name}", operator.getitem, namespace, name)

    def _visit_import(self, name: str, package: str | None) -> None:
        """A module that a function imports for itself. The name may be relative, by any number of levels."""
        levels = range(package.count(".") + 2 if package else 1)
        for level in levels:
            absolute = importlib.util.resolve_name("." * level + name, package)
            for candidate in absolute, absolute.partition(".")[0]:
                if candidate in sys.modules and candidate not in self.description:
                    self._visit(candidate, sys.modules[candidate])

    def _visit_module(self, path: str, module: ModuleType) -> None:
        """What outside code reads as `settings.scale`. A library's other names mean nothing to the call."""
        self.description[path] = module.__name__
        if module.__name__.partition(".")[0] in ("omnirun", "torch", "sys"):
            return
        for name, value in vars(module).items():
            is_setting = self._reads.reads_any_name and isinstance(value, _CONSTANTS) and not name.startswith("_")
            if is_setting or (name in self._outside_names and not name.startswith("__")):
                self._follow(f"{path}.{name}", operator.getitem, vars(module), name)

    def _visit_object(self, path: str, value: Any) -> None:
        kind = type(value)
        self.description[path] = kind.__qualname__
        if kind in _WRAPPERS:
            for name in _WRAPPERS[kind]:
                self._visit(f"{path}.{name}", getattr(value, name))
            if kind is _CACHED_FUNCTION:
                self._visit_cached_function(value.__wrapped__)
            return
        if isinstance(value, weakref.ref):
            self._visit(f"{path}()", value())
            return
        if isinstance(value, BuiltinMethodType) and isinstance(value.__self__, dict | list | set | Tensor):
            self._visit(f"{path}.__self__", value.__self__)
        if isinstance(value, CodeType):
            self.description[path] = _digest(value)
        elif isinstance(value, dict):
            self._measure(len, value)
            self.description[path] = f"{kind.__qualname__} of {[_plain_repr(key) for key in value]}"
            for key in value:
                self._follow(f"{path}[{_plain_repr(key)}]", dict.__getitem__, value, key)
        elif isinstance(value, list | collections.deque):
            self._measure(len, value)
            self.description[path] = f"{kind.__qualname__} of {len(value)}"
            for index in range(len(value)):
                self._follow(f"{path}[{index}]", operator.getitem, value, index)
        elif isinstance(value, set | frozenset):
            self.description[path] = str(sorted(map(_plain_repr, value)))
            self._follow(f"{path} is unchanged", operator.eq, value, frozenset(value))
        elif not kind.__dictoffset__ and "__slots__" not in dir(kind):  # it is written in C, and shows no more
            self.description[path] = _plain_repr(value)
            return
        if isinstance(value, enum.Enum):
            self.description[path] = _plain_repr(value)
        if kind.__module__ not in ("builtins", "collections"):
            self._visit_attributes(path, value)

    def _visit_attributes(self, path: str, value: object) -> None:
        kind = type(value)
        names = self._names_read_from(kind) if id(value) in self._roots else self._names
        if kind.__dictoffset__:
            attributes = vars(value)
            self._measure(len, attributes)
            for name in attributes:
                if (name in names or self._reads.reads_any_name) and not name.startswith("__"):
                    self._follow(f"{path}.{name}", operator.getitem, attributes, name)
        for name in _slot_names(kind):
            if (name in names or self._reads.reads_any_name) and not name.startswith("__") and hasattr(value, name):
                self._follow(f"{path}.{name}", getattr, value, name)
        self._visit(f"type({path})", kind)

    def _names_read_from(self, part: type) -> set[str]:
        """A user's part may keep notes on requests under any name, even one that our code reads from another object."""
        if part.__module__.partition(".")[0] in ("omnirun", "torch"):
            return self._names
        prefixes = tuple(f"{base.__qualname__}." for base in part.__mro__)
        ours = self._reads.codes.difference(outside.code for outside in self._reads.outside)
        methods = [code for code in ours if code.co_qualname.startswith(prefixes)]
        return self._outside_names.union(*map(attributes_of_self, methods))

    def _is_read(self, name: str) -> bool:
        return name in self._names and not name.startswith("__")


def dynamic_names(hint: Any) -> tuple[str, ...]:
    """The names of a tensor's leading dimensions, such as ("rows",) for `Annotated[Tensor, "rows"]`."""
    return tuple(hint.__metadata__) if typing.get_origin(hint) is Annotated else ()


@functools.cache
def _field_hints(named_tuple: Any) -> dict[str, Any]:
    """Only omnirun's own annotations name dynamic dimensions."""
    is_own = named_tuple.__module__.startswith("omnirun.")
    hints = typing.get_type_hints(named_tuple, include_extras=True) if is_own else {}
    return {name: hints.get(name) for name in named_tuple._fields}


def _slot_names(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _plain_repr(value: object) -> str:
    return _ADDRESS.sub("", repr(value))


def _digest(code: CodeType) -> str:
    """It covers what the code does, and not its comments or its place in a file."""
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_digest(constant))
        else:  # the order of a set differs between processes
            constants.append(repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant))
    content = code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, code.co_freevars, constants
    return hashlib.sha256(ascii(content).encode()).hexdigest()
