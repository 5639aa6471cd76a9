"""Lets the MTP head draft for itself: a 4-bit copy draws the next few codes, and one exact pass checks them."""

import functools
import time

import attrs
import torch
from torch import Tensor

from omnirun.config.parts import DrawConfig
from omnirun.kernels import native, quantized
from omnirun.kernels.draw import DRAWS_PER_POSITION
from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.packing import format_of, is_packed
from omnirun.models.api import MTPWeights
from omnirun.models.layers.fused import address_table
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
    """An MTPHead that gives the codes of `CodePredictorHead`, bit for bit, from fewer reads of its weights.

    It chooses the drafts' length, and kernels/cpu/frames.cpp does the rest.
    """

    def __init__(self, config: DrawConfig, context: RunnerContext, weights: MTPWeights, policy: DraftPolicy) -> None:
        self.counts = HeadCounts()
        self._weights = weights
        self._policy = policy
        self._scratch_slot = context.scratch_slot
        self._draw = SeededDraw(context, weights.heads[0].outputs, config.greedy_below)
        stack, layers = weights.decoder.as_fused()
        quantize = functools.partial(_quantized, backend=context.backend)
        copy_layers = [x._replace(matrices=tuple(quantize(matrix, 4) for matrix in x.matrices)) for x in layers]
        # The output layers keep 8 bits, since 4 would lose more in acceptance than they save in reading.
        copy_outputs = [quantize(head, 8).weight for head in weights.heads]
        [[cache]] = weights.decoder.new_cache(context.num_slots, len(weights.embeddings)).by_stack
        self._fixed_arguments = {
            **self._draw.state._asdict(),
            **stack._asdict(),
            **cache._asdict(),
            "tables": torch.arange(context.num_slots)[:, None],
            "copy_addresses": address_table(copy_layers),
            "copy_outputs": copy_outputs,
            "copy_formats": list(map(format_of, copy_outputs)),
        }

    @staticmethod
    def fits(weights: MTPWeights) -> bool:
        """Whether the CPU kernels can run all of this head."""
        matrices = [*weights.heads, *filter(None, [weights.projection])]
        has_packed_matrices = all(is_packed(matrix.weight) for matrix in matrices)
        decoder = weights.decoder
        has_bias = any(head.bias is not None for head in weights.heads)
        has_plain_tables = all(table.dtype in native.DTYPES and table.is_contiguous() for table in weights.embeddings)
        return decoder.is_fused and decoder.ends_in_norm and has_packed_matrices and has_plain_tables and not has_bias

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._draw.admit(slot, request.sampling.mtp, request.sampling.seed)

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        batch = len(slots)
        if slots.tolist()[0] == self._scratch_slot:  # The policy must not learn from warm-up.
            return self._complete(hidden, first, slots, positions, length=0)[0]
        length = self._policy.choose(batch)
        started = time.perf_counter()
        codes, (num_passes, num_drafts, num_rejected) = self._complete(hidden, first, slots, positions, length)
        seconds = time.perf_counter() - started
        num_accepted = len(self._weights.heads) - num_passes
        self._policy.record(batch, Outcome(seconds, num_passes, num_drafts, num_accepted, num_rejected))
        self.counts.head_draft_tokens += batch * num_drafts
        self.counts.accepted_head_draft_tokens += batch * num_accepted
        return codes

    def guesses(self, positions: Tensor) -> Tensor | None:
        """Codes [codebooks, batch] that overwrite the copy's. A benchmark replaces this, to set the acceptance."""
        return None

    def _complete(
        self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor, length: int
    ) -> tuple[Tensor, list[int]]:
        """The codes [batch, codebooks], and how many exact passes, drafts and rejected drafts they took."""
        weights = self._weights
        projection = weights.projection
        outputs = [head.weight for head in weights.heads]
        codes, counts = torch.ops.omnirun.complete_frames_cpu.default(
            hidden=hidden.to(weights.decoder.dtype).contiguous(),
            first=first.contiguous(),
            slots=slots.contiguous(),
            positions=positions.contiguous(),
            length=length,
            guesses=self.guesses(positions),
            embeddings=list(weights.embeddings),
            projection=projection.weight if projection else None,
            projection_format=format_of(projection.weight) if projection else 0,
            bias=projection.bias.float() if projection and projection.bias is not None else None,
            vocab=weights.heads[0].outputs,
            draws_per_position=DRAWS_PER_POSITION,
            outputs=outputs,
            formats=list(map(format_of, outputs)),  # An update of the weights may change them.
            **self._fixed_arguments,
        )
        return codes, counts.tolist()


def _quantized(matrix: Linear, bits: int, backend: Backend) -> Linear:
    def pack() -> Tensor:
        assert matrix.inputs
        # A product with the identity reads a matrix back, whatever its layout.
        weight = linear(torch.eye(matrix.inputs, dtype=torch.float32), matrix._replace(bias=None)).T
        return backend.kernels.pack(quantized.quantize(weight.contiguous(), bits))

    cache = backend.weight_cache
    return matrix._replace(weight=cache.get_derived(matrix.weight, f"{bits} bits", pack) if cache else pack())
