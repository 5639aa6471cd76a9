"""Grammar masks, logits processors and logprobs. Few requests need them, so they run eagerly, outside the graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.errors import Failure
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import Span
from omnirun.runner.transfer import upload
from omnirun.runner.user_code import blame

GrammarOutput = Mapping[int, bytes]  # by request key: bit t % 8 of byte t // 8 is set if token t is allowed


class Logprobs(NamedTuple):
    """Column 0 is the sampled token, and the best tokens follow."""

    token_ids: Tensor  # [requests, 1 + n]
    values: Tensor  # [requests, 1 + n]
    ranks: Tensor  # [requests, 1 + n]: how many tokens are at least as likely


def apply_grammars(logits: Tensor, spans: Sequence[Span], masks: GrammarOutput) -> None:
    """Set the logits that a request's grammar forbids to -inf, in place. `logits` has one row for each span."""
    rows = [row for row, span in enumerate(spans) if span.request.key in masks]
    if not rows:
        return
    joined = bytearray().join(masks[spans[row].request.key] for row in rows)
    packed = upload(torch.frombuffer(joined, dtype=torch.uint8), logits.device, torch.uint8)
    packed = packed.view(len(rows), -1, 1)
    bits = (packed >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1  # [rows, bytes, 8]
    forbidden = bits.flatten(1)[:, : logits.shape[1]] == 0  # [rows, vocab]
    index = upload(rows, logits.device)
    logits[index] = logits[index].masked_fill(forbidden, -torch.inf)


def apply_processors(
    logits: Tensor,
    spans: Sequence[Span],
    depth: int,
    rows: Tensor,
    processors: Sequence[Callable[[Tensor, Tensor, PreparedRequest], Tensor]],
) -> dict[int, Failure]:
    """Run the processors, and then the request's own, on each span's row of `logits`, in place.

    `depth` is the number of draft tokens accepted so far in this step, and `rows` is the request store's tensor.
    Returns a failure, by request key, for each request whose processor raised.
    """
    errors = {}
    for row_logits, span in zip(logits, spans, strict=True):
        own = span.request.sampling.processor
        applied = [*processors, own] if own else processors
        if not applied:
            continue
        num_tokens = span.start + span.length - len(span.drafts) + depth
        token_ids = rows[span.slot, :num_tokens, 0].long()
        for processor in applied:
            try:
                row_logits[:] = processor(row_logits, token_ids, span.request).view_as(row_logits)
            except BaseException as error:
                errors[span.request.key] = blame(f"the logits processor {type(processor).__name__}", error)
                break
    return errors


def top_logprobs(logprobs: Tensor, sampled: Tensor, count: int) -> Logprobs:
    """Pick each request's `sampled` token [requests] and its `count` best out of `logprobs` [requests, vocab]."""
    sampled = sampled.clamp(min=0)[:, None]  # a failed draw is -1
    sampled_logprobs = logprobs.gather(1, sampled)  # [requests, 1]
    best = logprobs.topk(count)
    best_ranks = torch.searchsorted(-best.values, -best.values, right=True)
    if count:  # The last of the best may tie with tokens that topk left out, so count those over the whole vocabulary.
        lowest = best.values[:, -1:]
        best_ranks = torch.where(best.values == lowest, (logprobs >= lowest).sum(1, keepdim=True), best_ranks)
    sampled_ranks = (logprobs >= sampled_logprobs).sum(1, keepdim=True)
    return Logprobs(
        token_ids=torch.cat([sampled, best.indices], 1),
        values=torch.cat([sampled_logprobs, best.values], 1),
        ranks=torch.cat([sampled_ranks, best_ranks], 1),
    )
