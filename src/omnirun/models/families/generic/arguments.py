"""Takes a layer's arguments apart into tensors and constants, which is how a compiled function needs them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_TENSOR = "<tensor>"  # A template has the pair of this and a number in the place of a tensor.


def split(value: Any, tensors: list[Tensor]) -> Any:
    """A template of nested tuples. Its tensors are in `tensors`, to which it appends those that are new."""
    if isinstance(value, Tensor):
        for number, known in enumerate(tensors):
            if known is value:
                return _TENSOR, number
        tensors.append(value)
        return _TENSOR, len(tensors) - 1
    return tuple(split(item, tensors) for item in value) if type(value) is tuple else value


def fill(template: Any, tensors: Sequence[Tensor]) -> Any:
    if type(template) is not tuple:
        return template
    return tensors[template[1]] if template[:1] == (_TENSOR,) else tuple([fill(item, tensors) for item in template])


def count_tensors(template: Any) -> int:
    if type(template) is not tuple:
        return 0
    return template[1] + 1 if template[:1] == (_TENSOR,) else max(map(count_tensors, template), default=0)


def is_plain(value: Any, rows: int) -> bool:
    """Whether it holds only constants, and tensors that have a first dimension of `rows` or can be expanded to one."""
    if isinstance(value, Tensor):
        return value.shape[:1] in ((1,), (rows,))
    if type(value) is tuple:
        return all(is_plain(item, rows) for item in value)
    return value is None or isinstance(value, bool | int | float | str)
