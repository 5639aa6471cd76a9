"""The drafters that run a whole language model: a smaller one, or a 4-bit copy of the engine's own."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from omnirun.config.parts import ModelDrafterConfig, SelfDrafterConfig
from omnirun.config.schema import ModelConfig
from omnirun.errors import ConfigError, NeedsMTPHeadError
from omnirun.models.api import Model
from omnirun.models.loading.quantizer import Quantizer
from omnirun.models.registry import load_model
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.drafting.passes import DraftRows, Guesser, WindowedBackbone, Windows, still_drafting
from omnirun.runner.drafting.protocols import DrafterContext
from omnirun.runner.forward import LocalForward
from omnirun.runner.parts.protocols import Span
from omnirun.runner.sections import Section
from omnirun.runner.transfer import upload
from omnirun.system import machine


class ModelDrafter:
    """Drafts with a smaller model that has the same vocabulary. It reads the last `context` positions at most."""

    Config = ModelDrafterConfig
    hidden_states = ()

    def __init__(self, config: ModelDrafterConfig, context: DrafterContext) -> None:
        model = _load_smaller(config, context)
        size = min(config.context, model.max_len)
        self.max_tokens = min(config.max_tokens, size // 2)
        self._model = model
        self._rows = context.rows
        self._windows = Windows(size, context)
        blank = self._embed(torch.zeros(1, dtype=torch.int64, device=context.device), context.scratch_place[1][None])
        self._backbone = WindowedBackbone(model.backbone, blank[0], size, context, fed_again=self.max_tokens)
        self._guess = Guesser(model, context)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._windows.restart(slot, 0)
        self._guess.admit(slot, request)

    def draft(self, spans: Sequence[Span]) -> list[Tensor]:
        stretches = [self._windows.missing(span, span.start + 1) for span in spans]
        rows = DraftRows.of(stretches, self._rows.device)
        tokens = self._rows[rows.slots, rows.positions, 0]
        guesses: list[Tensor] = []
        while True:
            hidden = self._backbone(self._embed(tokens, rows.places), rows)
            guesses.append(self._guess(hidden[rows.last], rows.slots[rows.last], rows.positions[rows.last]))
            count = len(still_drafting(spans, len(guesses)))
            if not count:
                return guesses
            stretches = [x._replace(first=x.end, end=x.end + 1) for x in stretches[:count]]
            rows = DraftRows.of(stretches, tokens.device)
            tokens = guesses[-1][:count]

    def observe(self, spans: dict[int, Span], states: Sequence[Tensor]) -> None:
        for span in spans.values():
            if span.drafts:  # The cache keeps the accepted drafts, but the last draft was never fed.
                self._windows.ends[span.slot] = span.start + min(span.length, len(span.drafts))

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """An embedding that a request gave, or a token of the larger model's padding, is read as some token."""
        return self._model.embed(tokens.clamp(0, self._model.vocab_size - 1)[:, None], positions)


class SelfDrafter:
    """Drafts with a 4-bit copy of the model, which reads the model's own KV cache and so has no prompt to catch up on.

    The copy writes keys, values and states only at the drafts' positions, where the step that verifies writes again.
    """

    Config = SelfDrafterConfig
    hidden_states = ()

    def __init__(self, config: SelfDrafterConfig, context: DrafterContext) -> None:
        if context.device.type != "cpu" or not isinstance(context.forward, LocalForward):
            raise ConfigError("runner/drafter=self works only on a CPU, and with one rank. Use runner/drafter=model.")
        self.max_tokens = config.max_tokens
        self._context = context
        backend = attrs.evolve(context.backend, quantizer=Quantizer("int4", everywhere=True))
        copy = load_model(context.model_config, backend, has_mtp_head=False)
        self._model = attrs.evolve(context.model, backbone=copy.backbone, head=copy.head)
        del copy
        machine.release_freed_memory()
        self._guess = Guesser(self._model, context)
        padding = torch.zeros((), dtype=torch.int64), *context.scratch_place
        self._captured = context.capture.wrap(self._unit, padding, [], context.max_batch)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._guess.admit(slot, request)

    def draft(self, spans: Sequence[Span]) -> list[Tensor]:
        slots, positions = upload([[x.slot for x in spans], [x.start for x in spans]], self._context.device)
        tokens = self._context.rows[slots, positions, 0].long()
        guesses: list[Tensor] = []
        while drafting := still_drafting(spans, len(guesses)):
            count = len(drafting)
            place = slots[:count], positions[:count] + len(guesses)
            context_len = max(span.start for span in drafting) + len(guesses) + 1
            [hidden] = self._captured(context_len, tokens[:count], *place)
            tokens = self._guess(hidden, *place)
            guesses.append(tokens)
        return guesses

    def observe(self, spans: dict[int, Span], states: Sequence[Tensor]) -> None:
        pass

    def _unit(self, context_len: int, /, *inputs: Tensor) -> tuple[Tensor]:
        tokens, slots, positions = inputs
        attention = self._context.input_batch.place(slots, positions, (len(slots), 1, context_len))
        x = self._model.embed(tokens[:, None], positions)
        with Section("drafter"):
            return (self._model.backbone(x, self._context.forward.cache, attention)[-1],)


def _load_smaller(config: ModelDrafterConfig, context: DrafterContext) -> Model:
    if config.path is None:
        raise ConfigError("runner/drafter=model needs runner.drafter.path: a smaller model with the same vocabulary.")
    # Without the CPU kernels, a quantized model is the slower one.
    quantizer = Quantizer(config.quantize) if config.quantize and context.backend.kernels.fuses else None
    model_config = ModelConfig(
        path=config.path, revision=config.revision, weights=context.model_config.weights, strict_generation=False
    )
    try:
        model = load_model(model_config, attrs.evolve(context.backend, quantizer=quantizer), has_mtp_head=False)
    except NeedsMTPHeadError:
        raise ConfigError(f"runner.drafter.path: '{config.path}' is a speech model. Use a text model.") from None
    except ConfigError as error:
        raise ConfigError(f"runner.drafter.path: {error}") from error.__cause__
    if model.head is None:
        raise ConfigError(f"runner.drafter.path: '{config.path}' has no language-model head. Use a model that has.")
    if not _has_same_tokens(model, context.model):
        raise ConfigError(
            f"runner.drafter.path: '{config.path}' has another vocabulary than '{context.model_config.path}' "
            f"({model.vocab_size:,} and {context.vocab_size:,} tokens). Use a model with the same tokenizer."
        )
    return model


def _has_same_tokens(one: Model, other: Model) -> bool:
    """Models of one family often pad their vocabulary to different sizes, with ids that spell nothing."""
    if one.vocabulary is None or other.vocabulary is None:
        return one.vocab_size == other.vocab_size
    return one.vocabulary.spell(list(range(one.vocab_size))) == other.vocabulary.spell(list(range(other.vocab_size)))
