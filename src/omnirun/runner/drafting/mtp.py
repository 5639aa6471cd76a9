"""The drafter that runs a checkpoint's own multi-token prediction layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnirun.config.parts import MTPDrafterConfig
from omnirun.errors import ConfigError
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.drafting.passes import DraftRows, Guesser, WindowedBackbone, Windows, still_drafting
from omnirun.runner.drafting.protocols import DrafterContext
from omnirun.runner.drafting.states import RecentStates
from omnirun.runner.parts.protocols import Span


class MTPDrafter:
    """Drafts as transformers' `MtpModel` does, one token for each MTP layer. For more, the last layer runs again.

    At position `p`, layer `n` reads the token at `p + n + 1` and what the layer before it gave at `p`. The first layer
    reads the backbone's final hidden state. So a request's context begins at its first position that was not cached.
    """

    Config = MTPDrafterConfig
    hidden_states = (-1,)

    def __init__(self, config: MTPDrafterConfig, context: DrafterContext) -> None:
        model = context.model
        if model.load_mtp_layers is None:
            raise ConfigError(f"runner/drafter=mtp: '{context.model_config.path}' has no MTP layers. Choose another.")
        size = min(config.context, model.max_len)
        self.max_tokens = min(config.max_tokens, size // 2)
        self._context = context
        self._windows = Windows(size, context)
        self._states = RecentStates(self.hidden_states, size, context)
        self._is_new = [False] * context.max_batch  # by slot: whether no state has been seen since it was admitted
        blank = torch.zeros(2 * context.hidden_size, dtype=context.dtype, device=context.device)
        self._layers = [WindowedBackbone(layer, blank, size, context) for layer in model.load_mtp_layers()]
        self._guess = Guesser(model, context)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._is_new[slot] = True
        self._guess.admit(slot, request)

    def observe(self, spans: dict[int, Span], states: Sequence[Tensor]) -> None:
        self._states.write(spans, states)
        for span in spans.values():
            if self._is_new[span.slot]:
                self._is_new[span.slot] = False
                self._windows.restart(span.slot, span.start)

    def draft(self, spans: Sequence[Span]) -> list[Tensor]:
        stretches = [self._windows.missing(span, span.start) for span in spans]
        rows = DraftRows.of(stretches, self._context.device)
        slots = rows.slots[rows.last]
        positions = rows.positions[rows.last]
        tokens = self._context.rows[rows.slots, rows.positions + 1, 0].long()
        hidden = self._states.read(rows.slots, rows.positions)[:, 0]
        guesses: list[Tensor] = []
        for layer in self._layers:  # Each runs, however few drafts are wanted, so that all caches end alike.
            hidden = self._run(layer, tokens, hidden, rows)
            guesses.append(self._guess(hidden[rows.last], slots, positions + len(guesses) + 1))
            tokens = tokens.roll(-1).index_put_((rows.last,), guesses[-1])
        for stretch in stretches:  # The later layers' last rows have read guesses, and will be fed again.
            self._windows.ends[stretch.slot] = max(stretch.end - len(self._layers) + 1, stretch.origin)

        hidden = hidden[rows.last]
        while count := len(still_drafting(spans, len(guesses))):
            stretches = [x._replace(first=x.end, end=x.end + 1) for x in stretches[:count]]
            rows = DraftRows.of(stretches, self._context.device)
            hidden = self._run(self._layers[-1], guesses[-1][:count], hidden[:count], rows)
            guesses.append(self._guess(hidden, rows.slots, positions[:count] + len(guesses) + 1))
        return guesses

    def _run(self, layer: WindowedBackbone, tokens: Tensor, hidden: Tensor, rows: DraftRows) -> Tensor:
        embeddings = self._context.model.embed(tokens[:, None], rows.places)
        return layer(torch.cat([embeddings, hidden], 1), rows)
