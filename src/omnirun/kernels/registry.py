"""Makes omnirun's ops known to torch, which then treats each as one opaque step of a graph."""

from collections.abc import Callable

import torch
from torch import Tensor

Op = Callable[..., Tensor]

_library = torch.library.Library("omnirun", "FRAGMENT")


def define_op(schema: str, shape: Op, implementation: Op | None = None) -> Op:
    """`shape` gives an empty result for tracing. An op without an `implementation` gets one from C++.

    torch.library.custom_op does the same, but the first call of its op imports Dynamo, which takes seconds.
    """
    name = _library.define(schema, tags=(torch.Tag.needs_contiguous_strides,))
    _library.impl(name, shape, "Meta")
    if implementation:
        _library.impl(name, implementation, "CompositeExplicitAutograd")
    op: Op = getattr(torch.ops.omnirun, name).default
    return op
