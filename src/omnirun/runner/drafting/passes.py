"""The captured units that drafters with a model are made of: a backbone's pass, and a guess from its output."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.models.api import Model
from omnirun.models.layers.backbone import AttentionMetadata, Backbone
from omnirun.models.layers.recurrent import HybridCache, RecurrentStates, StateSizes, state_shapes
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.drafting.protocols import DrafterContext
from omnirun.runner.parts.protocols import Span, Unit
from omnirun.runner.sampling.seeded_draw import SeededDraw
from omnirun.runner.sections import Section
from omnirun.runner.transfer import upload

_CAPTURED_ROWS = 4  # for each request of a full batch. More rows than that are a prefill, which needs no graph.


class Guesser:
    """Draws from a model's logits with the noise that the sampler will use, so that like logits give the same token."""

    def __init__(self, model: Model, context: DrafterContext) -> None:
        self._model = model
        self._draw = SeededDraw(context, model.vocab_size)
        hidden = torch.zeros(model.backbone.spec.hidden_size, dtype=context.dtype, device=context.device)
        self._captured = context.capture.wrap(self._unit, (hidden, *context.scratch_place), [1], context.max_batch)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._draw.admit(slot, request.sampling.draw, request.sampling.seed)

    def __call__(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Final hidden states [batch, width] -> the token after each of these `positions`, [batch]."""
        return self._captured(1, hidden, slots, positions)[0].clone()

    def _unit(self, size: int, /, *inputs: Tensor) -> tuple[Tensor]:
        hidden, slots, positions = inputs
        return (self._draw(self._model.unembed(hidden), slots, positions),)


class Stretch(NamedTuple):
    """Consecutive positions of one request, of which a drafter's cache begins with `origin`."""

    slot: int
    first: int
    end: int
    origin: int


class DraftRows(NamedTuple):
    """Some stretches as the rows of a pass."""

    stretches: Sequence[Stretch]
    slots: Tensor  # [rows]
    positions: Tensor  # [rows]
    places: Tensor  # [rows]: in the drafter's cache
    last: Tensor  # [stretches]: each one's last row

    @classmethod
    def of(cls, stretches: Sequence[Stretch], device: torch.device) -> "DraftRows":
        rows = [(x.slot, position, position - x.origin) for x in stretches for position in range(x.first, x.end)]
        lengths = upload([x.end - x.first for x in stretches], device)
        slots, positions, places = upload(list(zip(*rows, strict=True)), device)
        return cls(stretches, slots, positions, places, lengths.cumsum(0) - 1)


class Windows:
    """Tracks which of each request's positions a drafter's cache holds.

    That cache has `size` positions for each slot. When they run out, it starts again with the latest half. So a long
    prompt costs a drafter no more than a short one, and a request that gets no drafts costs it nothing.
    """

    def __init__(self, size: int, context: DrafterContext) -> None:
        self.size = size
        self.origins = [0] * context.max_batch  # by slot
        self.ends = [0] * context.max_batch  # the cache is right for the positions from the origin up to this one

    def restart(self, slot: int, position: int) -> None:
        self.origins[slot] = self.ends[slot] = position

    def missing(self, span: Span, end: int) -> Stretch:
        """The positions before `end` that must be fed, after making room for them and for the span's drafts."""
        slot = span.slot
        if end + len(span.drafts) - self.origins[slot] > self.size:
            self.restart(slot, end - self.size // 2)
        return Stretch(slot, min(self.ends[slot], end - 1), end, self.origins[slot])


class WindowedBackbone:
    """A drafter's backbone, with a KV cache of one block for each slot."""

    def __init__(
        self, backbone: Backbone, blank: Tensor, size: int, context: DrafterContext, fed_again: int = 0
    ) -> None:
        """`blank` is a harmless input row. A pass may start up to `fed_again` positions before the last one's end."""
        self._backbone = backbone
        self._cache = backbone.new_cache(context.num_slots, size)
        self._rows_per_request = _CAPTURED_ROWS
        if shapes := state_shapes(backbone):
            state_sizes = StateSizes(context.num_slots, ring=1 + fed_again)
            states = RecurrentStates(shapes, state_sizes, context.num_slots, size, context.device)
            self._cache = HybridCache(self._cache, states)
            self._rows_per_request = 1  # A recurrence cannot take a request's rows one by one, as a graph does.
        self._tables = torch.arange(context.num_slots, device=context.device)[:, None]
        self._most_captured = self._rows_per_request * context.max_batch
        sizes = [size] if context.cuda_graphs else []
        self._captured: Unit = self._unit
        if backbone.capturable:
            padding = blank, *context.scratch_place
            self._captured = context.capture.wrap(self._unit, padding, sizes, self._most_captured)

    def __call__(self, x: Tensor, rows: DraftRows) -> Tensor:
        """Inputs [rows, ...] -> final hidden states [rows, width], which last until the next call."""
        groups = [(1, stretch.end - stretch.first, stretch.end - stretch.origin) for stretch in rows.stretches]
        if len(x) <= min(self._most_captured, self._rows_per_request * len(groups)):
            return self._captured(max(context_len for _, _, context_len in groups), x, rows.slots, rows.places)[0]
        return self._run(x, rows.slots, rows.places, groups)

    def _unit(self, context_len: int, /, *inputs: Tensor) -> tuple[Tensor]:
        x, slots, places = inputs
        return (self._run(x, slots, places, [(len(x), 1, context_len)]),)

    def _run(self, x: Tensor, slots: Tensor, places: Tensor, groups: list[tuple[int, int, int]]) -> Tensor:
        attention = AttentionMetadata(self._tables, slots, places, torch.tensor(groups, device="cpu"))
        with Section("drafter"):
            return self._backbone(x, self._cache, attention)[-1]


def still_drafting(spans: Sequence[Span], depth: int) -> Sequence[Span]:
    """The spans that want more than `depth` drafts. They are the first ones, since the longest come first."""
    return [span for span in spans if len(span.drafts) > depth]
