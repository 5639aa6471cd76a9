"""Compiles and captures a drafter that is one call on tensors."""

from collections.abc import Sequence

from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.loading.backend import Rows
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.drafting.protocols import BatchDrafter, DrafterContext
from omnirun.runner.drafting.states import RecentStates
from omnirun.runner.parts.protocols import Span
from omnirun.runner.sections import Section
from omnirun.runner.transfer import upload


class CompiledDrafter:
    """The SpanDrafter that runs a BatchDrafter."""

    def __init__(self, drafter: BatchDrafter, context: DrafterContext) -> None:
        depth = context.model.backbone.spec.num_hidden_layers
        if not all(-depth - 1 <= index <= depth for index in drafter.hidden_states):
            raise ConfigError(f"runner.drafter: its hidden_states must be from 0 to {depth}, or -1 for the last.")
        self.max_tokens = drafter.max_tokens
        self.hidden_states = drafter.hidden_states
        self.part = drafter
        self._rows = context.rows
        self._states = RecentStates(drafter.hidden_states, 1, context)
        self._run = context.backend.compile(_run_drafter)
        self._captured = context.capture.wrap(self._unit, context.scratch_place, [1], context.max_batch)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self.part.admit(slot, request)

    def observe(self, spans: dict[int, Span], states: Sequence[Tensor]) -> None:
        self._states.write(spans, states)

    def draft(self, spans: Sequence[Span]) -> Sequence[Tensor]:
        slots, positions = upload([[x.slot for x in spans], [x.start for x in spans]], self._rows.device)
        return self._captured(1, slots, positions)[0].unbind(1)

    def _unit(self, size: int, /, *inputs: Tensor) -> tuple[Tensor]:
        slots, positions = inputs
        tokens = self._rows[slots, positions, 0].long().clamp(min=0)
        with Section("drafter"):
            [guesses] = self._run(self.part, tokens, self._states.read(slots, positions - 1), slots, positions)
        if guesses.shape != (len(slots), self.max_tokens):
            raise ConfigError(f"runner.drafter must return [batch, max_tokens], and returned {list(guesses.shape)}.")
        return (guesses,)


def _run_drafter(drafter: BatchDrafter, tokens: Rows, hidden: Rows, slots: Rows, positions: Rows) -> tuple[Tensor]:
    return (drafter(tokens, hidden, slots, positions),)
