"""An MTP head of your own: the model's, stopped after the first few codebooks. Those carry most of the sound.

    PYTHONPATH=examples omnirun +runner=ar_mtp runner.mtp_head._target_=shallow_head.ShallowHead \
        +runner.mtp_head.codebooks=8

The other codes are all 0. With every codebook, it draws what the default head draws.
"""

import attrs
import torch
from torch import Tensor

from omnirun import models, parts


class ShallowHead:
    @attrs.frozen(kw_only=True)
    class Config:
        codebooks: int = 8

    def __init__(self, config: Config, context: parts.RunnerContext) -> None:
        self.codebooks = config.codebooks
        self.mtp = context.model.speech.mtp
        self.draw = parts.SeededDraw(context, self.mtp.heads[0].outputs)
        # A frame is a short sequence of its own, and each slot has one block of KV for it.
        self.cache = self.mtp.decoder.new_cache(context.num_slots, len(self.mtp.embeddings))
        self.tables = torch.arange(context.num_slots, device=context.device)[:, None]

    def admit(self, slot: int, request: parts.PreparedRequest) -> None:
        self.draw.admit(slot, request.sampling.mtp, request.sampling.seed)

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        self.feed(hidden, slots, position=0)
        codes = [first]
        for book in range(1, self.codebooks):
            state = self.feed(self.mtp.embeddings[book - 1][codes[-1]], slots, position=book)
            codes.append(self.draw(models.linear(state, self.mtp.heads[book - 1]), slots, positions, book))
        codes += [torch.zeros_like(first)] * (len(self.mtp.embeddings) - len(codes))
        return torch.stack(codes, 1)

    def feed(self, x: Tensor, slots: Tensor, position: int) -> Tensor:
        """Run one position of each request's frame through the model's small decoder."""
        x = x.to(self.mtp.decoder.dtype)
        if self.mtp.projection is not None:
            x = models.linear(x, self.mtp.projection)
        groups = torch.tensor([[len(slots), 1, position + 1]], device="cpu")
        metadata = models.AttentionMetadata(self.tables, slots, torch.full_like(slots, position), groups)
        return self.mtp.decoder.last_state(x, self.cache, metadata)
