"""Scores a prompt: each of its tokens, under the logits of the position before it."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from omnirun.models.api import Model
from omnirun.runner.parts.protocols import Span
from omnirun.runner.sampling.logits import Logprobs, top_logprobs

MAX_LOGITS = 2**24  # that exist at once: 64 MiB in float32, however long the prompt is


class PromptScores(NamedTuple):
    """The logprobs of some consecutive tokens of one prompt."""

    key: int
    is_token: list[bool]  # false at a position that was given as an embedding
    logprobs: Logprobs | None  # None for position 0, which nothing predicts


def score_prompts(model: Model, spans: dict[int, Span], hidden: Tensor, rows: Tensor) -> Iterator[PromptScores]:
    """`hidden` is the step's final state [rows, width], and `spans` are keyed by their first rows in it.

    `rows` is the request store's.
    """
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
        piece_length = max(MAX_LOGITS // model.vocab_size, 1)
        for first in range(start, stop, piece_length):
            end = min(first + piece_length, stop)
            logits = model.unembed(hidden.narrow(0, first_row + first - span.start, end - first))
            if model.token_rule:
                logits = model.token_rule(logits, rows[span.slot, first:end])
            next_ids = rows[span.slot, first + 1 : end + 1, 0].long()
            is_token = request.prompt.rows[first + 1 : end + 1, 0] >= 0
            yield PromptScores(
                request.key, is_token.tolist(), top_logprobs(logits.float().log_softmax(1), next_ids, count)
            )
