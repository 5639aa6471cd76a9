"""Makes omnirun's ops known to torch, which then treats each as one opaque step of a graph."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Op = Callable[..., Tensor]
T = TypeVar("T")

_library = torch.library.Library("omnirun", "FRAGMENT")
_lost = threading.local()  # `error` is what this thread's latest Python op raised, if it raised


def define_op(schema: str, shape: Callable[..., T], implementation: Op | None = None) -> Callable[..., T]:
    """Register an op under `torch.ops.omnirun`, and return it.

    `shape` returns an empty tensor like the op's result, for tracing. An op without an `implementation` gets one from
    C++.

    torch.library.custom_op does the same, but the first call of its op imports Dynamo, which takes seconds.
    """
    name = _library.define(schema, tags=(torch.Tag.needs_contiguous_strides,))
    torch.library.register_fake(f"omnirun::{name}", shape, lib=_library)
    if implementation:
        _library.impl(name, _noting_errors(implementation), "CompositeExplicitAutograd")
    op: Callable[..., T] = getattr(torch.ops.omnirun, name).default
    return op


def raise_lost_error() -> None:
    """Raise again what this thread's latest Python op raised, if anything.

    Compiled code calls those ops through C, which reduces every exception, even Ctrl-C, to an error code.
    """
    error = vars(_lost).pop("error", None)
    if error is not None:
        raise error from None


def _noting_errors(implementation: Op) -> Op:
    def run(*args: object) -> Tensor:
        vars(_lost).pop("error", None)
        try:
            return implementation(*args)
        except BaseException as error:
            _lost.error = error
            raise

    return run
