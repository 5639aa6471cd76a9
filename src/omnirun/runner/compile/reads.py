"""Finds out which Python code a call runs, and which names that code reads, by running it once under a tracer.

A compiled build has that code and those values baked in. Dynamo's guards would say the same, but importing Dynamo takes
seconds, and a start that finds its builds must not.
"""

import contextlib
import dataclasses
import dis
import functools
import gc
import itertools
import os
import re
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import attrs
import torch

T = TypeVar("T")

# The versions of these are part of every build's key, so their code need not be.
_VERSIONED_PACKAGES = {"omnirun", "torch"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# A graph holds an op and not its implementation. Imports and finalizers only happen to run during the call.
_OP_CALLS = {type(op).__call__.__code__ for op in (torch.ops.aten.add, torch.ops.aten.add.default)}
_OUTSIDE_THE_GRAPH = {"__torch_dispatch__", "_find_and_load", "__del__"}
_ENVIRONMENT_LOOKUP = type(os.environ).__getitem__.__code__
_LOOKUPS_BY_STRING = {"getattr", "hasattr", "vars", "attrgetter", "__dict__"}
_VARIABLE = r"LOAD_(FAST\w*|DEREF) (LOAD_ATTR )*"
_CONSTANT_AS_SECOND_ARGUMENT = re.compile(rf"{_VARIABLE}LOAD_CONST (LOAD_CONST |{_VARIABLE})?(PRECALL|CALL)\b")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def at_line(line: Line | None, message: str) -> str:
    return f"{line}: {message}" if line else message


class OutsideCode(NamedTuple):
    """A function that ran, from outside omnirun, torch and the standard library."""

    code: CodeType
    globals: dict[str, Any]
    # These three are of the lines that ran.
    names: dict[str, Line]
    global_names: list[str]
    imports: list[str]


@attrs.frozen
class Reads:
    """What one call may have depended on."""

    codes: set[CodeType]  # of every function that ran
    outside: list[OutsideCode]
    names: set[str]  # of the attributes that any of that code may read
    environment: list[str]  # the variables that it looked up
    reads_any_name: bool  # whether it looks up an attribute whose name it computes

    def line_of(self, name: str | None = None) -> Line | None:
        """A line of outside code that uses this name, or else the start of the first such function."""
        lines = [code.names[name] for code in self.outside if name in code.names]
        lines += [Line(code.co_filename, code.co_firstlineno) for code, *_ in self.outside]
        return next((line for line in lines if line.file != "<string>"), None)  # generated code, as of a dataclass


class _Observing(threading.local):
    now = False


_observing = _Observing()


def is_observing() -> bool:
    """Whether the caller is part of a call that `observe` is following."""
    return _observing.now


def observe(function: Callable[..., T], args: Sequence[object], *, may_repeat: bool = False) -> tuple[T, Reads]:
    """Call `function`, and return its result and what it read.

    With `may_repeat`, a function that runs outside code is called twice, since its first call may take another path.
    """
    tracer = _Tracer()
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # the caller may have compiled a function of its own, which must be seen too
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if gc.isenabled():  # a collection would run other objects' callbacks
            gc.disable()
            stack.callback(gc.enable)
        stack.callback(setattr, _observing, "now", _observing.now)
        _observing.now = True
        earlier_tracer = sys.gettrace()  # a debugger's, or that of a tool for coverage
        sys.settrace(tracer.on_call)
        try:
            result = function(*args)
            if may_repeat and tracer.has_seen_outside_code:
                function(*args)
        finally:
            sys.settrace(earlier_tracer)
    return result, tracer.reads()


def is_outside(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether this function's code is from outside omnirun, torch and the standard library."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in _VERSIONED_PACKAGES or package.startswith("namedtuple_"):  # the latter is a NamedTuple's constructor
        return False
    file = code.co_filename
    is_standard = file.startswith("<frozen") or Path(file).is_relative_to(_STANDARD_LIBRARY)
    return not (is_standard and package in sys.stdlib_module_names)


class _Tracer:
    def __init__(self) -> None:
        self._is_outside: dict[CodeType, bool] = {}
        self._globals: dict[CodeType, dict[str, Any]] = {}  # of outside code, in the order in which it first ran
        self._lines: defaultdict[CodeType, set[int]] = defaultdict(set)
        self._environment: set[str] = set()

    @property
    def has_seen_outside_code(self) -> bool:
        return bool(self._globals)

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """Returns the function that is to follow this frame's lines and its return, if any."""
        if not _observing.now:
            return None
        code = frame.f_code
        if code in _OP_CALLS or code.co_name in _OUTSIDE_THE_GRAPH:
            _observing.now = False
            return self._until_return
        if code is _ENVIRONMENT_LOOKUP:
            self._environment.add(frame.f_locals["key"])
        if code not in self._is_outside:
            self._is_outside[code] = is_outside(code, frame.f_globals)
        if not self._is_outside[code]:
            return None
        self._globals[code] = frame.f_globals
        return self._on_line

    def _until_return(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "return":
            _observing.now = True
        return self._until_return

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        self._lines[frame.f_code].add(frame.f_lineno)
        return self._on_line

    def reads(self) -> Reads:
        """Outside code counts by the line, so that layers which differ only in what they never read share a build."""
        names: set[str] = set()
        for code, outside in self._is_outside.items():
            if not outside:
                names.update(code.co_names)
                names.update(constant for constant in code.co_consts if isinstance(constant, str))
        outside_codes = []
        reads_any_name = any(code.co_filename == dataclasses.__file__ for code in self._is_outside)  # as in `asdict`
        for code, namespace in self._globals.items():
            lines = self._lines[code]
            instructions = [x for x in dis.get_instructions(code) if x.positions and x.positions.lineno in lines]
            used = _names_in(instructions, code.co_filename)
            reads_any_name = reads_any_name or _computes_a_name(instructions)
            names.update(used)
            global_names = [x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")]
            imports = [x.argval for x in instructions if x.opname == "IMPORT_NAME"]
            outside_codes.append(OutsideCode(code, namespace, used, global_names, imports))
        return Reads(set(self._is_outside), outside_codes, names, sorted(self._environment), reads_any_name)


@functools.cache
def attributes_of_self(method: CodeType) -> set[str]:
    """The names that a method uses as `self.name`, or as strings."""
    names = {constant for constant in method.co_consts if isinstance(constant, str)}
    for before, instruction in itertools.pairwise(dis.get_instructions(method)):
        variable = before.argval
        if isinstance(variable, tuple) and "LOAD_FAST" in before.opname:  # from Python 3.13, one may load two
            variable = variable[-1]
        if instruction.opcode in dis.hasname and variable == "self":
            names.add(instruction.argval)
    return names


def _names_in(instructions: list[Any], file: str) -> dict[str, Line]:
    """The globals and attributes that they name, and their strings, any of which may be given to `getattr`."""
    found: dict[str, Line] = {}
    for instruction in instructions:
        if instruction.opcode in dis.hasname or instruction.opcode in dis.hasconst:
            for value in instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]:
                if isinstance(value, str):
                    found.setdefault(value, Line(file, instruction.positions.lineno))
    return found


def _computes_a_name(instructions: list[dis.Instruction]) -> bool:
    """Whether they look up attributes in any other way than `x.name` or `getattr(x, "name")`."""
    for index, instruction in enumerate(instructions):
        if instruction.opcode in dis.hasname and instruction.argval in _LOOKUPS_BY_STRING:
            following = " ".join(x.opname for x in instructions[index + 1 : index + 16])
            if not _CONSTANT_AS_SECOND_ARGUMENT.match(following):
                return True
    return False
