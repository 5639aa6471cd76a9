"""What happens to the logits of the few requests that ask for it, eagerly, between the captured units."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.errors import Failure
from omnirun.runner.parts.protocols import LogitsProcessor, Span
from omnirun.runner.transfer import upload
from omnirun.runner.user_code import blame

GrammarOutput = Mapping[int, bytes]  # by request key: bit t % 8 of byte t // 8 is set if token t is allowed


class Logprobs(NamedTuple):
    """Column 0 is the sampled token, and the best tokens follow."""

    token_ids: Tensor  # [requests, 1 + n]
    values: Tensor
    ranks: Tensor  # how many tokens are at least as likely


def apply_grammars(logits: Tensor, spans: Sequence[Span], masks: GrammarOutput) -> None:
    if rows := [row for row, span in enumerate(spans) if span.request.key in masks]:
        joined = bytearray().join(masks[spans[row].request.key] for row in rows)
        packed = upload(torch.frombuffer(joined, dtype=torch.uint8), logits.device, torch.uint8).view(len(rows), -1, 1)
        bits = (packed >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1
        index = upload(rows, logits.device)
        logits[index] = logits[index].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def apply_processors(
    logits: Tensor, spans: Sequence[Span], depth: int, rows: Tensor, processors: Sequence[LogitsProcessor]
) -> dict[int, Failure]:
    """`depth` counts the drafts accepted so far. Returns why some requests failed, by key."""
    errors = {}
    for own, span in zip(logits, spans, strict=True):
        token_ids = rows[span.slot, : span.start + span.length - len(span.drafts) + depth, 0].long()
        for processor in processors:
            try:
                own[:] = processor(own, token_ids, span.request).view_as(own)
            except BaseException as error:
                errors[span.request.key] = blame(f"the logits processor {type(processor).__name__}", error)
                break
    return errors


def top_logprobs(logprobs: Tensor, sampled: Tensor, count: int) -> Logprobs:
    """[requests, vocab] and [requests]"""
    sampled = sampled.clamp(min=0)[:, None]
    own, best = logprobs.gather(1, sampled), logprobs.topk(count)
    best_ranks = torch.searchsorted(-best.values, -best.values, right=True)
    if count:  # tokens that tie with the last of the best lie beyond it
        border = best.values[:, -1:]
        best_ranks = torch.where(best.values == border, (logprobs >= border).sum(1, keepdim=True), best_ranks)
    ranks = torch.cat([(logprobs >= own).sum(1, keepdim=True), best_ranks], 1)
    return Logprobs(torch.cat([sampled, best.indices], 1), torch.cat([own, best.values], 1), ranks)
