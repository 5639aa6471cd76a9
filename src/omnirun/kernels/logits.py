"""Two ops on whole rows of logits: applying a grammar's mask, and reading off logprobs."""

import torch
from torch import Tensor


def forbid(logits: Tensor, allowed: Tensor) -> None:
    """Set some of `logits` [rows, vocab] to -inf, in place.

    In `allowed` [rows, bytes], bit t % 8 of byte t // 8 is set if token t stays. A row has a multiple of four bytes.
    """
    bits = (allowed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1  # [rows, bytes, 8]
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def top_logprobs(logits: Tensor, sampled: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's `sampled` token [rows], and then its `count` best under `logits` [rows, vocab].

    Returns their ids, their logprobs in float32 and their ranks, each [rows, 1 + count].
    """
    logprobs = logits.float().log_softmax(1)
    sampled = sampled.clamp(min=0)[:, None]  # a failed draw is -1
    sampled_logprobs = logprobs.gather(1, sampled)  # [rows, 1]
    best = logprobs.topk(count)
    best_ranks = torch.searchsorted(-best.values, -best.values, right=True)
    if count:  # The last of the best may tie with tokens that topk left out, so count those over the whole vocabulary.
        lowest = best.values[:, -1:]
        best_ranks = torch.where(best.values == lowest, (logprobs >= lowest).sum(1, keepdim=True), best_ranks)
    sampled_ranks = (logprobs >= sampled_logprobs).sum(1, keepdim=True)
    token_ids = torch.cat([sampled, best.indices], 1)
    values = torch.cat([sampled_logprobs, best.values], 1)
    ranks = torch.cat([sampled_ranks, best_ranks], 1)
    return token_ids, values, ranks
