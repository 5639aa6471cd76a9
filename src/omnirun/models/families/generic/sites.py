"""Finds the two modules of a transformers layer whose outputs it adds to the residual stream, and makes them sites.

Families name them differently, and some add a norm's output instead of the attention's. So they are found by trial.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from omnirun.models.families.generic.layers import call_layer
from omnirun.models.layers.recurrent import Recurrence
from omnirun.models.layers.steering import ATTENTION_OUT, MLP_OUT, LayerSites

_ROUNDINGS = 4  # how often a layer may round on its way to the sum
_PROBE_SIZE = 2**-10  # so small that a third addend cannot hide in the sum's rounding


class SitePort:
    """Where a listed layer's two modules find the sites of the call in progress."""

    def __init__(self) -> None:
        self.sites: LayerSites | None = None


class SiteFinder:
    """A Visitor that gives each listed layer a SitePort, and leads the outputs of its sublayers through that.

    with_outputs: The listed layers in which it has found them.
    """

    def __init__(self, listed: Sequence[int], recurrences: dict[int, Recurrence]) -> None:
        self.with_outputs: set[int] = set()
        self._listed = listed
        self._recurrences = recurrences  # by layer
        self._indices = itertools.count()

    def run_layer(self, layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        index = next(self._indices)

        def run(x: Tensor) -> Any:
            return call_layer(layer, _attend_to_itself, x.clone(), args, kwargs, self._recurrences.get(index))

        if index not in self._listed:
            return run(hidden)

        calls: Counter[nn.Module] = Counter()  # of the children whose output is of the input's size, in their order

        def note_call(module: nn.Module, args: object, output: Any) -> None:
            if isinstance(x := _first(output), Tensor) and x.numel() == hidden.numel():
                calls[module] += 1

        with contextlib.ExitStack() as hooks:
            for child in layer.children():
                hooks.enter_context(child.register_forward_hook(note_call))
            output = run(hidden)

        port = vars(layer)["omnirun_sites"] = SitePort()
        scale = float(vars(layer).get("residual_multiplier", 1))  # Granite's, by which it multiplies both
        pairs = itertools.combinations([child for child, count in calls.items() if count == 1], 2)
        if addends := next((pair for pair in pairs if _are_addends(pair, scale, run, hidden)), None):
            self.with_outputs.add(index)
            for site, module in zip((ATTENTION_OUT, MLP_OUT), addends, strict=True):
                module.forward = functools.partial(_forward_to_site, module, port, site, scale)
        return output


def _are_addends(pair: Sequence[nn.Module], scale: float, run: Callable[[Tensor], Any], hidden: Tensor) -> bool:
    """Whether a layer turns a probe into 7 times itself, when these two modules are made to add it 2 and 4 times."""
    signs = torch.arange(hidden.numel(), device=hidden.device) % 2 * 2 - 1
    probe = (_PROBE_SIZE * signs).to(hidden.dtype).view(hidden.shape)

    def replace(multiple: int, module: nn.Module, args: object, output: Any) -> Any:
        x = _first(output)
        return _with_first(output, (probe * multiple / scale).view(x.shape).to(x.dtype))

    first, second = pair
    with (
        first.register_forward_hook(functools.partial(replace, 2)),
        second.register_forward_hook(functools.partial(replace, 4)),
    ):
        total = _first(run(probe))
    tolerance = _ROUNDINGS * torch.finfo(total.dtype).eps
    return torch.allclose(total.float(), 7 * probe.float(), rtol=tolerance, atol=0)


def _forward_to_site(module: nn.Module, port: SitePort, site: int, scale: float, *args: Any, **kwargs: Any) -> Any:
    output = type(module).forward(module, *args, **kwargs)
    if port.sites is None:
        return output
    x = _first(output)
    x = port.sites.at(site, x) if scale == 1 else port.sites.at(site, x * scale) / scale
    return _with_first(output, x)


def _attend_to_itself(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
    return value.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(1, 2).contiguous()


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _with_first(output: Any, x: Tensor) -> Any:
    return (x, *output[1:]) if isinstance(output, tuple) else x
