"""Scores a prompt: each of its tokens, under the logits of the position before it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.runner.parts.protocols import RunnerContext, Span
from omnirun.runner.sampling.logits import Logprobs
from omnirun.runner.transfer import upload

# The most that exist at once, however long the prompts are. glibc reuses blocks of up to 32 MiB, and maps larger ones
# afresh each time, which costs a page fault for every 4 KiB.
MAX_LOGITS = 8_000_000


class PromptScores(NamedTuple):
    """The logprobs of some consecutive tokens of one prompt."""

    key: int
    is_token: list[bool]  # false at a position that was given as an embedding
    logprobs: Logprobs | None  # None for position 0, which nothing predicts


class _Stretch(NamedTuple):
    """The positions of one span whose logits score a token of its prompt."""

    span: Span
    positions: range
    first_row: int  # in the step's hidden states


def score_prompts(
    context: RunnerContext, spans: dict[int, Span], hidden: Tensor, rows: Tensor
) -> Iterator[PromptScores]:
    """`hidden` is the step's final state [rows, width], and `spans` are keyed by their first rows in it.

    `rows` is the request store's. The prompts that ask for the same number of best tokens go through the head together.
    """
    by_count = defaultdict(list)
    for first_row, span in spans.items():
        request = span.request
        count = request.sampling.prompt_logprobs
        if count is None:
            continue
        # The positions that were fed before a preemption have been scored. The prompt's last one predicts the output.
        start = max(span.start, request.num_fed_before)
        stop = min(span.start + span.length, request.prompt.length - 1)
        if start == 0:
            yield PromptScores(request.key, [False], None)
        if start < stop:
            by_count[count].append(_Stretch(span, range(start, stop), first_row + start - span.start))

    for count, stretches in by_count.items():
        lengths = [len(stretch.positions) for stretch in stretches]
        shares = (x.split(lengths) for x in _score(context, stretches, hidden, rows, count))
        for (span, positions, _), *logprobs in zip(stretches, *shares, strict=True):
            is_token = span.request.prompt.rows[positions.start + 1 : positions.stop + 1, 0] >= 0
            yield PromptScores(span.request.key, is_token.tolist(), Logprobs(*logprobs))


def _score(context: RunnerContext, stretches: list[_Stretch], hidden: Tensor, rows: Tensor, count: int) -> Logprobs:
    """The logprobs of all the stretches, one after another."""
    model = context.model
    places = [
        (row, span.slot, position)
        for span, positions, first_row in stretches
        for row, position in enumerate(positions, start=first_row)
    ]
    pieces = []
    for piece in upload(places, context.device).split(max(MAX_LOGITS // model.vocab_size, 1)):
        hidden_rows, slots, positions = piece.unbind(1)
        logits = model.unembed(hidden[hidden_rows])
        if model.token_rule:
            logits = model.token_rule(logits, rows[slots, positions])
        next_ids = rows[slots, positions + 1, 0].long()
        pieces.append(context.backend.kernels.top_logprobs(logits.contiguous(), next_ids, count))
    return Logprobs(*map(torch.cat, zip(*pieces, strict=True)))
