"""The second phase of a step up to its tokens: grammars, processors, the captured sample unit, and drafts."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.runner.output import Draw
from omnirun.runner.parts.protocols import Parts, RunnerContext, Span
from omnirun.runner.sampling.logits import GrammarOutput, apply_grammars, apply_processors, top_logprobs
from omnirun.runner.transfer import upload


class SampleInputs(NamedTuple):
    """A row for each span that samples, and one more for each of its drafts."""

    logits: Tensor
    hidden: Tensor
    slots: Tensor
    positions: Tensor

    def select(self, rows: list[int]) -> "SampleInputs":
        if len(rows) == len(self.slots):
            return self
        index = upload(rows, self.slots.device)
        return SampleInputs(*(x[index] for x in self))


class TokenChooser:
    def __init__(self, context: RunnerContext, parts: Parts) -> None:
        self._parts, device = parts, context.device
        padding = SampleInputs(
            torch.zeros(context.vocab_size, dtype=torch.float32, device=device),
            torch.zeros(context.hidden_size, dtype=context.dtype, device=device),
            *torch.tensor([context.scratch_slot, 0], device=device),
        )
        self._sample = parts.capture.wrap(self._sample_unit, padding, [1], context.max_batch)

    def __call__(
        self, spans: Sequence[Span], inputs: SampleInputs, grammars: GrammarOutput, ended: set[int]
    ) -> list[Draw]:
        """A draft is accepted when it is the token that would have been drawn without it.

        Noise depends on the position alone, so drafting changes no token, greedy or sampled.
        """
        firsts = itertools.accumulate((1 + len(span.drafts) for span in spans), initial=0)
        open_rows = {row: span for row, span in zip(firsts, spans, strict=False) if span.request.key not in ended}
        draws: list[Draw] = []
        while open_rows:
            depth = len(draws)
            draws.append(draw := self._draw(list(open_rows.values()), inputs.select([*open_rows]), grammars, depth))
            if not any(depth < len(span.drafts) for span in open_rows.values()):
                break
            open_rows = {
                row + 1: span
                for (row, span), (token,) in zip(open_rows.items(), draw.tokens.tolist(), strict=True)
                if token in span.drafts[depth : depth + 1]
                and token not in span.request.sampling.stop_token_ids
                and span.request.key not in draw.errors
            }
        return draws

    def _draw(self, spans: list[Span], inputs: SampleInputs, grammars: GrammarOutput, depth: int) -> Draw:
        logits, errors, processors = inputs.logits, {}, self._parts.logits_processors
        if grammars:
            apply_grammars(logits, spans, grammars)
        counts = {row: n for row, span in enumerate(spans) if (n := span.request.sampling.logprobs) is not None}
        ranked = upload([*counts], logits.device) if counts else None
        raw = None if ranked is None else logits[ranked].float().log_softmax(1)
        if processors:
            logits = logits.float()
            errors = apply_processors(logits, spans, depth, self._parts.request_store.rows, processors)
        tokens = self._sample(1, logits, *inputs[1:])[0].clone()
        keys = [span.request.key for span in spans]
        logprobs = None if raw is None else top_logprobs(raw, tokens[ranked, 0], max(counts.values()))
        return Draw(keys, tokens, {keys[row]: count for row, count in counts.items()}, logprobs, errors)

    def _sample_unit(self, _: int, logits: Tensor, hidden: Tensor, slots: Tensor, positions: Tensor) -> tuple[Tensor]:
        first, mtp_head = self._parts.sampler(logits, slots, positions), self._parts.mtp_head
        tokens = first[:, None]
        if mtp_head is not None:
            tokens = mtp_head(hidden, first.clamp(min=0), slots, positions).where(tokens >= 0, -1)
        self._parts.request_store.append(slots, positions, tokens)
        return (tokens,)
