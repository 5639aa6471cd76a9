"""Chooses a step's tokens: applies grammars and logits processors, runs the sampler, and verifies drafts."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.errors import Failure
from omnirun.models.loading.backend import Rows
from omnirun.runner.drafting.head import HeadDrafter
from omnirun.runner.output import Draw
from omnirun.runner.parts.built import Parts
from omnirun.runner.parts.protocols import MTPHead, RunnerContext, Sampler, Span
from omnirun.runner.parts.sampler import GumbelSampler
from omnirun.runner.sampling.logits import Constraints, Logprobs, apply_grammars, apply_processors, ban_strings
from omnirun.runner.sections import Section
from omnirun.runner.transfer import upload


class SampleInputs(NamedTuple):
    """There is one row for each span that samples, followed by one more for each of its draft tokens."""

    logits: Tensor  # [rows, vocab]
    hidden: Tensor  # [rows, width]
    slots: Tensor  # [rows]
    positions: Tensor  # [rows]

    def select(self, rows: list[int]) -> "SampleInputs":
        if len(rows) == self.slots.shape[0]:
            return self
        index = upload(rows, self.slots.device)
        return SampleInputs(*(x[index] for x in self))


class TokenChooser:
    """Runs the sampler and the MTP head as one captured unit, and everything around them that cannot be captured."""

    def __init__(self, context: RunnerContext, parts: Parts, head_drafter: HeadDrafter | None = None) -> None:
        self._mtp_head = head_drafter or parts.mtp_head
        self._parts = parts
        self._kernels = context.backend.kernels
        self._processors = [x for x in (context.model.logits_processor, *parts.logits_processors) if x is not None]
        self._dtype = context.dtype
        # Where the default sampler is one op, there is nothing to compile, and it reads the logits in their own dtype.
        self._is_kernel = type(parts.sampler) is GumbelSampler and self._kernels.sample is not None
        self._run_sampler = context.backend.compile(_run_sampler, is_kernel=self._is_kernel)
        self._run_mtp_head = context.backend.compile(run_mtp_head, is_kernel=head_drafter is not None)
        device = context.device
        scratch_slot, position = context.scratch_place
        padding = SampleInputs(
            logits=torch.zeros(context.vocab_size, dtype=torch.float32, device=device),
            hidden=torch.zeros(context.hidden_size, dtype=context.dtype, device=device),
            slots=scratch_slot,
            positions=position,
        )
        self._sample = parts.capture.wrap(self._sample_unit, padding, [1], context.max_batch)

    def __call__(
        self, spans: Sequence[Span], inputs: SampleInputs, constraints: Constraints, ended: set[int]
    ) -> list[Draw]:
        """Draw a token for each span whose request has not `ended`, and one more for each accepted draft token.

        Draw `n` of the result holds the requests that accepted at least `n` draft tokens. A draft token is accepted
        when it is the token that would have been drawn without it. Noise depends on the position alone, so drafting
        changes no token, greedy or sampled.
        """
        first_rows = itertools.accumulate((1 + len(span.drafts) for span in spans), initial=0)
        # The spans that are still drawing, each keyed by the row of `inputs` that it draws from next.
        active = {row: span for row, span in zip(first_rows, spans, strict=False) if span.request.key not in ended}
        draws: list[Draw] = []
        while active:
            depth = len(draws)
            draw = self._draw(list(active.values()), inputs.select(list(active)), constraints, depth)
            draws.append(draw)
            if not any(depth < len(span.drafts) for span in active.values()):
                break  # with no draft to verify, the host need not wait for the tokens
            active = _accept_drafts(active, draw, depth)
        return draws

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Call the sampler, compiled."""
        logits = logits if self._is_kernel else logits.float()
        with Section("sampler"):
            return self._run_sampler(self._parts.sampler, logits, slots, positions)[0]

    def complete_frames(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Call the MTP head, compiled, or else get the same codes through its drafts."""
        assert self._mtp_head is not None
        with Section("mtp_head"):
            return self._run_mtp_head(self._mtp_head, hidden, first, slots, positions)[0]

    def _draw(self, spans: list[Span], inputs: SampleInputs, constraints: Constraints, depth: int) -> Draw:
        """Draw one token for each span. `inputs` has exactly one row for each."""
        logits = inputs.logits.contiguous()
        if constraints.masks:
            apply_grammars(self._kernels, logits, spans, constraints.masks)

        # Raw logprobs are taken after the grammar, but before the processors and the sampler's own rules.
        logprob_counts: dict[int, int] = {}  # by row: how many of the best tokens its request asks for
        for row, span in enumerate(spans):
            if span.request.sampling.logprobs is not None:
                logprob_counts[row] = span.request.sampling.logprobs
        if logprob_counts:
            logprob_rows = upload(list(logprob_counts), logits.device)
            scored_logits = logits.index_select(0, logprob_rows)

        errors: dict[int, Failure] = {}
        if self._processors:
            logits = logits.float()
            errors = apply_processors(logits, spans, depth, self._parts.request_store.rows, self._processors)
        if constraints.outputs:
            ban_strings(logits, spans, depth, constraints.outputs)

        sampler = self._parts.sampler
        processed = [row for row in logprob_counts if spans[row].request.sampling.processed_logprobs]
        if processed:
            assert isinstance(sampler, GumbelSampler)
            rows = upload(processed, logits.device)
            scores = sampler.scores(logits[rows], inputs.slots[rows], inputs.positions[rows])

        outputs = self._sample(1, logits, inputs.hidden, inputs.slots, inputs.positions)
        tokens = outputs[0].clone()  # [rows, codebooks]; the unit's next call overwrites its outputs

        if processed:
            assert isinstance(sampler, GumbelSampler)
            draws = (spans[row].request.sampling.draw for row in processed)
            sorts = any(draw.top_k > 0 or draw.top_p < 1 for draw in draws)
            scored_logits = scored_logits.float()
            places = torch.searchsorted(logprob_rows, rows)
            scored_logits[places] = sampler.as_drawn(scores, inputs.slots[rows], tokens[rows, 0], sorts=sorts)

        logprobs = None
        if logprob_counts:
            sampled = tokens[logprob_rows, 0]
            logprobs = Logprobs(*self._kernels.top_logprobs(scored_logits, sampled, max(logprob_counts.values())))
        keys = [span.request.key for span in spans]
        counts_by_key = {keys[row]: count for row, count in logprob_counts.items()}
        return Draw(keys, tokens, counts_by_key, logprobs, errors)

    def _sample_unit(self, size: int, /, *inputs: Tensor) -> tuple[Tensor]:
        """The captured unit: draws tokens [rows, codebooks], and appends them to the request store."""
        logits, hidden, slots, positions = inputs
        first_codes = self.sample(logits, slots, positions)  # [rows]; -1 where the draw failed
        if self._mtp_head is None:
            tokens = first_codes.unsqueeze(1)
        else:
            tokens = self.complete_frames(hidden.to(self._dtype), first_codes, slots, positions)
        self._parts.request_store.append(slots, positions, tokens)
        return (tokens,)


def _run_sampler(sampler: Sampler, logits: Rows, slots: Rows, positions: Rows) -> tuple[Tensor]:
    """The annotations tell the compiler which dimension is the batch, so that a part needs none."""
    return (sampler(logits, slots, positions),)


def run_mtp_head(mtp_head: MTPHead, hidden: Rows, first: Rows, slots: Rows, positions: Rows) -> tuple[Tensor]:
    """A row whose first code is -1, since its draw has failed, gets -1 in every codebook."""
    frames = mtp_head(hidden, first.clamp(min=0), slots, positions)
    return (frames.where(first[:, None] >= 0, -1),)


def _accept_drafts(active: dict[int, Span], draw: Draw, depth: int) -> dict[int, Span]:
    """The spans that drew their draft token number `depth` and can go on, each keyed by its next row."""
    accepted = {}
    for (row, span), (token,) in zip(active.items(), draw.tokens.tolist(), strict=True):
        matches = depth < len(span.drafts) and token == span.drafts[depth]
        request = span.request
        if matches and token not in request.sampling.stop_token_ids and request.key not in draw.errors:
            accepted[row + 1] = span
    return accepted
