"""Under `compile.fused_products`, gives a small batch the fused products and a large one the plain ones.

One build serves every number of rows, so a compiled function cannot branch on that number. The choice is made here,
before the call. It changes an argument, and so the variant: each kind of batch has a build of its own, and that of a
large batch is the same as without the key.
"""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from omnirun.kernels.products import MAX_FUSED_ROWS
from omnirun.models.layers.decoder import Stack
from omnirun.models.loading.backend import Function


def fuse_small_batches(function: Function, is_building: Callable[[], bool]) -> Function:
    """Wrap `function`, so that any Stack among its arguments runs its `fused_project` when there are few rows.

    A function that takes a Stack must have the rows as its first argument. It must also be harmless to call twice with
    the same arguments, since while `is_building()` each call runs both ways. That makes both builds, whichever batch
    sizes warm-up happens to run.
    """
    # By id: each argument that is a Stack, which is kept so that nothing else takes its id, and its fused twin.
    twins: dict[int, tuple[object, object]] = {}

    def twin_of(argument: object) -> object:
        if id(argument) in twins:
            return twins[id(argument)][1]
        twin = _with_fused_products(argument)
        if twin is not argument:
            twins[id(argument)] = (argument, twin)
        return twin

    def run(*args: Any) -> tuple[Tensor, ...]:
        fused_args = tuple(map(twin_of, args))
        if _are_same(fused_args, args):
            return function(*args)
        chosen, other = (fused_args, args) if len(args[0]) <= MAX_FUSED_ROWS else (args, fused_args)
        if is_building():
            function(*other)
        return function(*chosen)

    return cast(Function, run)


def _with_fused_products(value: object) -> object:
    """A copy of a Stack that uses its fused products, or `value` itself if it has none."""
    if isinstance(value, Stack) and value.fused_project:
        return value._replace(project=value.fused_project)
    return value


def _are_same(first: tuple[object, ...], second: tuple[object, ...]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))
