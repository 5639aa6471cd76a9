"""Runs a decoder's layers without transformers' loop around them, which costs a small model a tenth of its step.

That is right for a decoder that is a *chain*: its embeddings go through each layer in turn and then through a norm, and
the layers' other arguments, such as the rotary embeddings, depend on the position alone. Those are looked up in tables.
"""

from collections.abc import Hashable, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from omnirun.models.families.generic import arguments
from omnirun.models.families.generic.layer_step import Layer, step_layer
from omnirun.models.families.generic.layers import run_rows
from omnirun.models.layers.backbone import AttentionMetadata
from omnirun.models.layers.decoder import Groups, Tables
from omnirun.models.loading.backend import Backend, Rows

# Each call of a compiled function has a fixed cost, and each layer inside one adds to the time to compile.
_MOST_COMPILED_LAYERS = 6
_PAGE = 256  # the positions that the tables grow by


class _Recorder:
    """A Visitor whose layers hand their input back. It keeps their other arguments, as a template for each layer."""

    def __init__(self, output_template: Any) -> None:
        self.templates: list[Any] = []
        self._tensors: list[Tensor] = []
        self._output_template = output_template

    def run_layer(self, layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.templates.append(arguments.split((args, tuple(kwargs.items())), self._tensors))
        return arguments.fill(self._output_template, [hidden])

    def tensors(self, rows: int) -> list[Tensor]:
        """Those of the templates, each [rows, ...]."""
        return [x.expand(rows, *x.shape[1:]) for x in self._tensors]


class _Checker(_Recorder):
    """Its layers each return something new, and check that they got what the one before them returned."""

    def __init__(self, output_template: Any, embeddings: Tensor) -> None:
        super().__init__(output_template)
        self.is_passed_on = True
        self.last_state = embeddings[:, None].clone()

    def run_layer(self, layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.is_passed_on &= hidden.dtype == self.last_state.dtype and torch.equal(hidden, self.last_state)
        self.last_state = self.last_state.roll(1, -1)
        return super().run_layer(layer, self.last_state.clone(), args, kwargs)


def is_chain(decoder: nn.Module, final_norm: nn.Module, embeddings: Tensor, positions: Tensor, template: Any) -> bool:
    """Tries it on some embeddings [rows, width] at different positions. `template` is that of a layer's output."""
    if template is None or arguments.count_tensors(template) != 1:
        return False
    inputs = embeddings + torch.linspace(-1, 1, embeddings.shape[1]).to(embeddings)  # None of these rows is flat.
    checker = _Checker(template, inputs)
    output = run_rows(decoder, inputs, positions, checker)
    if not checker.is_passed_on or not torch.equal(output, final_norm(checker.last_state)[:, 0]):
        return False
    recorder = _Recorder(template)
    run_rows(decoder, torch.zeros_like(inputs), positions.flip(0), recorder)
    if recorder.templates != checker.templates:
        return False
    # A cosine may differ in its last bits between two places of a tensor.
    pairs = zip(checker.tensors(len(inputs)), recorder.tensors(len(inputs)), strict=True)
    return all(torch.allclose(x, y.flip(0), rtol=1e-6, atol=0) for x, y in pairs)


class Stack(NamedTuple):
    """Consecutive layers, which are one compiled call."""

    layers: tuple[Layer, ...]
    templates: tuple[Any, ...]
    final_norm: nn.Module


class Chain:
    """For a decoder of stock modules that `is_chain`. `kinds` are equal for the layers that are built alike."""

    def __init__(
        self,
        decoder: Any,
        final_norm: nn.Module,
        output_template: Any,
        kinds: Sequence[Hashable],
        max_len: int,
        backend: Backend,
    ) -> None:
        self._decoder = decoder
        self._final_norm = final_norm
        self._output_template = output_template
        self._max_len = max_len
        self._blank = torch.zeros(decoder.config.hidden_size, dtype=backend.dtype, device=backend.device)
        self._stack_size = _stack_size(kinds)
        self._run_stack = backend.compile(_run_stack, is_fixed=True)
        self._forget_tables()
        if backend.weight_places:
            backend.weight_places.after_update(self._forget_tables)

    def stacks(self, layers: Sequence[Layer]) -> list[Stack]:
        """What a call takes, for the layers on one cache."""
        templates = self._read_page(0).templates
        pieces = (slice(first, first + self._stack_size) for first in range(0, len(layers), self._stack_size))
        return [Stack(tuple(layers[own]), tuple(templates[own]), self._final_norm) for own in pieces]

    def __call__(
        self, x: Tensor, stacks: Sequence[Stack], metadata: AttentionMetadata, route: Tensor | None, depth: int
    ) -> list[Tensor]:
        """A backbone's states. It stops after the stack that computes state number `depth`."""
        self._grow_tables(max(context_len for _, _, context_len in metadata.groups.tolist()))
        states = [x]
        for stack in stacks:
            if len(states) > depth:
                return states
            *outputs, normed = self._run_stack(stack, *metadata, route, states[-1], *self._tables)
            states += outputs
        states[-1] = normed.to(x.dtype)  # Mamba 2 keeps its residual in float32.
        return states

    def _forget_tables(self) -> None:
        self._tables: list[Tensor] = []  # each [positions, ...]
        self._num_positions = 0

    def _grow_tables(self, length: int) -> None:
        if length <= self._num_positions:
            return
        starts = range(self._num_positions, length, _PAGE)
        pages = [self._tables] if self._num_positions else []
        pages += [self._read_page(start).tensors(_PAGE) for start in starts]
        self._tables = [torch.cat(pieces) for pieces in zip(*pages, strict=True)]
        self._num_positions = starts[-1] + _PAGE

    def _read_page(self, start: int) -> _Recorder:
        positions = torch.arange(start, start + _PAGE, device=self._blank.device)
        positions = positions.clamp(max=self._max_len - 1)  # The decoder may look them up in a table of its own.
        recorder = _Recorder(self._output_template)
        run_rows(self._decoder, self._blank.expand(_PAGE, -1), positions, recorder)
        return recorder


def _run_stack(
    stack: Stack,
    tables: Tables,
    slots: Rows,
    positions: Rows,
    groups: Groups,
    route: Annotated[Tensor | None, "rows"],
    x: Rows,
    *by_position: Annotated[Tensor, "positions"],
) -> tuple[Tensor, ...]:
    """Each layer's output, and then the last of those after the final norm. All are [rows, width]."""
    tensors = [table[positions] for table in by_position]
    hidden = x[:, None]
    states = []
    for layer, template in zip(stack.layers, stack.templates, strict=True):
        args, kwargs = arguments.fill(template, tensors)
        output, _ = step_layer(layer, (tables, slots, positions, groups), route, hidden, args, dict(kwargs))
        outputs: list[Tensor] = []
        arguments.split(output, outputs)
        [hidden] = outputs
        states.append(hidden[:, 0])
    return *states, stack.final_norm(hidden)[:, 0]


def _stack_size(kinds: Sequence[Hashable]) -> int:
    """The largest that leaves few layers to compile. Stacks whose layers are of the same kinds share a build."""

    def num_compiled(size: int) -> int:
        stacks = {tuple(kinds[first : first + size]) for first in range(0, len(kinds), size)}
        return sum(map(len, stacks))

    sizes = range(2, _MOST_COMPILED_LAYERS + 1)
    return max((size for size in sizes if num_compiled(size) <= _MOST_COMPILED_LAYERS), default=1)
