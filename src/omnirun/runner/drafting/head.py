"""Lets the MTP head draft for itself: a 4-bit copy draws the next few codes, and one exact pass checks them."""

import functools
import time
from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from omnirun.config.parts import DrawConfig
from omnirun.kernels import quantized
from omnirun.kernels.draw import DRAWS_PER_POSITION
from omnirun.kernels.linear import Linear, linear
from omnirun.models.api import MTPWeights
from omnirun.models.layers.backbone import AttentionMetadata
from omnirun.models.layers.decoder import Decoder
from omnirun.models.loading.backend import Backend
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.drafting.policy import DraftPolicy, Outcome
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.sampling.seeded_draw import SeededDraw


@attrs.define
class HeadCounts:
    """What the head's drafts report in the metrics."""

    head_draft_tokens: int = 0
    accepted_head_draft_tokens: int = 0


class HeadDrafter:
    """Gives the codes of `CodePredictorHead`, bit for bit, from fewer reads of its weights.

    How many passes a frame takes depends on the codes, so this loop is Python around the CPU kernels. A batch goes on
    in step, from the first code that any of its requests rejects. Both decoders share one KV cache.
    """

    def __init__(self, config: DrawConfig, context: RunnerContext, weights: MTPWeights, policy: DraftPolicy) -> None:
        self.counts = HeadCounts()
        self._weights = weights
        self._policy = policy
        self._scratch_slot = context.scratch_slot
        self._copy = weights.decoder.with_matrices(lambda matrix: _quantized(matrix, 4, context.backend))
        # The output layers keep 8 bits, since 4 would lose more in acceptance than they save in reading.
        self._copied_heads = [_quantized(head, 8, context.backend) for head in weights.heads]
        self._cache = weights.decoder.new_cache(context.num_slots, len(weights.embeddings))
        self._tables = torch.arange(context.num_slots)[:, None]
        self._draw = SeededDraw(context, weights.heads[0].outputs, config.greedy_below)
        self._draw_kernel = context.backend.kernels.draw(weights.heads[0].outputs)
        self._books = torch.arange(len(weights.embeddings))[:, None]

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._draw.admit(slot, request.sampling.mtp, request.sampling.seed)

    def __call__(
        self, plain: Callable[[], Tensor], hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor
    ) -> Tensor:
        """As `MTPHead.__call__`. `plain` makes that call of the head itself, for when drafts would not pay."""
        if int(slots[0]) == self._scratch_slot:  # Warm-up must reach the head, to compile it.
            return plain()
        batch = len(slots)
        length = self._policy.choose(batch)
        started = time.perf_counter()
        if length:
            codes, outcome = self._complete(hidden, first, slots, positions, length)
        else:
            codes, outcome = plain(), Outcome(0, num_steps=len(self._weights.heads))
        self._policy.record(batch, outcome._replace(seconds=time.perf_counter() - started))
        self.counts.head_draft_tokens += batch * int(outcome.length)
        self.counts.accepted_head_draft_tokens += batch * outcome.accepted
        return codes

    def guess(self, codes: Tensor, book: int, positions: Tensor) -> Tensor:
        """Passes on the copy's codes [batch] for a codebook. A benchmark replaces it, to set the acceptance."""
        return codes

    def _complete(
        self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor, length: int
    ) -> tuple[Tensor, Outcome]:
        last_book = len(self._weights.heads)
        heads = self._weights.heads
        draw = self._draw_at(slots, positions)
        codes = [first]
        unfed = [self._project(hidden)]  # each [batch, width]: the inputs before the last code that no pass has had
        num_passes = num_drafts = num_rejected = 0
        while (book := len(codes) - 1) < last_book:
            unfed.append(self._embed(codes[-1], book))
            inputs = unfed.copy()
            guesses = []
            for guessed in range(book + 1, min(book + length, last_book - 1) + 1):
                state = self._run(self._copy, unfed, slots, guessed)[-1]
                logits = linear(state, self._copied_heads[guessed - 1])
                guesses.append(self.guess(draw(logits, guessed), guessed, positions))
                unfed = [self._embed(guesses[-1], guessed)]
                inputs += unfed

            states = self._run(self._weights.decoder, inputs, slots, book + 1 + len(guesses))
            for state, guess in zip(states[-1 - len(guesses) :], [*guesses, None], strict=True):
                codes.append(draw(linear(state, heads[len(codes) - 1]), len(codes)))
                if guess is not None and not torch.equal(codes[-1], guess):
                    num_rejected += 1
                    break
            unfed = []
            num_passes += 1
            num_drafts += len(guesses)
        return torch.stack(codes, 1), Outcome(0, num_passes, num_drafts, last_book - num_passes, num_rejected)

    def _draw_at(self, slots: Tensor, positions: Tensor) -> Callable[[Tensor, int], Tensor]:
        """The head's draw for one frame, as a function of logits and their codebook. It finds its settings once."""
        knobs = self._draw.state.knobs[slots]
        seeds = self._draw.state.seeds[slots]
        counters = (positions * DRAWS_PER_POSITION + self._books).unbind()  # [batch] for each codebook
        return lambda logits, book: self._draw_kernel(logits, knobs, seeds, counters[book])

    def _run(self, decoder: Decoder, inputs: list[Tensor], slots: Tensor, last: int) -> tuple[Tensor, ...]:
        """Inputs [batch, width] at consecutive positions up to `last` -> the output for each, in the same shape."""
        count = len(inputs)
        places, groups = _places(len(slots), count, last)
        if count == 1:
            attention = AttentionMetadata(self._tables, slots, places, groups)
            return (decoder.last_state(inputs[0], self._cache, attention),)
        attention = AttentionMetadata(self._tables, torch.cat([slots] * count), places, groups)
        return decoder.last_state(torch.cat(inputs), self._cache, attention).chunk(count)

    def _embed(self, codes: Tensor, book: int) -> Tensor:
        return self._project(self._weights.embeddings[book].index_select(0, codes))

    def _project(self, x: Tensor) -> Tensor:
        x = x.to(self._weights.decoder.dtype)
        return x if self._weights.projection is None else linear(x, self._weights.projection)


@functools.cache
def _places(batch: int, count: int, last: int) -> tuple[Tensor, Tensor]:
    """The positions [count * batch] and the attention groups of a pass over `count` positions up to `last`."""
    places = torch.arange(last + 1 - count, last + 1, device="cpu").repeat_interleave(batch)
    return places, torch.tensor([[len(places), 1, last + 1]], device="cpu")


def _quantized(matrix: Linear, bits: int, backend: Backend) -> Linear:
    def pack() -> Tensor:
        assert matrix.inputs
        # A product with the identity reads a matrix back, whatever its layout.
        weight = linear(torch.eye(matrix.inputs, dtype=torch.float32), matrix._replace(bias=None)).T
        return backend.kernels.pack(quantized.quantize(weight.contiguous(), bits))

    cache = backend.weight_cache
    return matrix._replace(weight=cache.get_derived(matrix.weight, f"{bits} bits", pack) if cache else pack())
