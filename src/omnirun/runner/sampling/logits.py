"""Grammar masks, logits processors and banned strings. Few requests need them, so they run outside the graphs."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.errors import Failure
from omnirun.kernels import Kernels
from omnirun.request.prepared import PreparedRequest, TokenIds
from omnirun.runner.parts.protocols import Span
from omnirun.runner.transfer import upload
from omnirun.runner.user_code import blame

GrammarOutput = Mapping[int, bytes]  # by request key: bit t % 8 of byte t // 8 is set if token t is allowed


class Constraints(NamedTuple):
    """What the host knows that limits a step's tokens."""

    masks: GrammarOutput
    outputs: Mapping[int, TokenIds]  # by key: the output so far, of each request that bans strings


class Logprobs(NamedTuple):
    """Column 0 is the sampled token, and the best tokens follow."""

    token_ids: Tensor  # [requests, 1 + n]
    values: Tensor  # [requests, 1 + n]
    ranks: Tensor  # [requests, 1 + n]: how many tokens are at least as likely


def apply_grammars(kernels: Kernels, logits: Tensor, spans: Sequence[Span], masks: GrammarOutput) -> None:
    """Set the logits that a request's grammar forbids to -inf, in place. `logits` has one row for each span."""
    everything = b"\xff" * len(next(iter(masks.values())))
    joined = bytearray().join(masks.get(span.request.key, everything) for span in spans)
    allowed = upload(torch.frombuffer(joined, dtype=torch.uint8), logits.device, torch.uint8)
    kernels.forbid(logits, allowed.view(len(spans), -1))


def apply_processors(
    logits: Tensor,
    spans: Sequence[Span],
    depth: int,
    rows: Tensor,
    processors: Sequence[Callable[[Tensor, Tensor, PreparedRequest], Tensor]],
) -> dict[int, Failure]:
    """Run the processors on each span's row of `logits`, in place.

    `depth` is the number of draft tokens accepted so far in this step, and `rows` is the request store's tensor.
    Returns a failure, by request key, for each request whose processor raised.
    """
    errors = {}
    for row_logits, span in zip(logits, spans, strict=True):
        num_tokens = span.start + span.length - len(span.drafts) + depth
        token_ids = rows[span.slot, :num_tokens, 0].long()
        for processor in processors:
            try:
                row_logits[:] = processor(row_logits, token_ids, span.request).view_as(row_logits)
            except BaseException as error:
                errors[span.request.key] = blame(f"the logits processor {type(processor).__name__}", error)
                break
    return errors


def ban_strings(logits: Tensor, spans: Sequence[Span], depth: int, outputs: Mapping[int, TokenIds]) -> None:
    """Set the logits of the tokens that would complete a banned string to -inf, in place."""
    places = []
    for row, span in enumerate(spans):
        if bad_strings := span.request.sampling.bad_strings:
            latest_first = itertools.chain(reversed(span.drafts[:depth]), reversed(outputs[span.request.key]))
            places += [row * logits.shape[1] + token_id for token_id in bad_strings(latest_first)]
    if places:
        logits.view(-1).index_fill_(0, upload(places, logits.device), -torch.inf)
