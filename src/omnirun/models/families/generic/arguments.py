"""Takes a layer's arguments apart into tensors and constants, which is how a compiled function needs them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

_TENSOR = "<tensor>"  # stands for one in a template


def split(value: Any, tensors: list[Tensor]) -> Any:
    """A template of nested tuples, in which the tensors have been moved to the end of `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return _TENSOR
    return tuple(split(item, tensors) for item in value) if type(value) is tuple else value


def fill(template: Any, tensors: Iterator[Tensor]) -> Any:
    if template == _TENSOR:
        return next(tensors)
    return tuple([fill(item, tensors) for item in template]) if type(template) is tuple else template


def is_plain(value: Any, rows: int) -> bool:
    """Whether it holds only constants, and tensors that have a first dimension of `rows` or can be expanded to one."""
    if isinstance(value, Tensor):
        return value.shape[:1] in ((1,), (rows,))
    if type(value) is tuple:
        return all(is_plain(item, rows) for item in value)
    return value is None or isinstance(value, bool | int | float | str)
