"""Orpheus's tokens. It extends Llama 3's vocabulary with a few markers, and with a range for each place in a frame."""

import torch
from torch import Tensor

from omnirun.models import ABSENT

BEGIN_OF_TEXT = 128_000
END_OF_TEXT = 128_009
START_OF_SPEECH = 128_257
END_OF_SPEECH = 128_258
START_OF_HUMAN = 128_259
END_OF_HUMAN = 128_260
START_OF_AI = 128_261

CODEBOOK_SIZE = 4096
PLACES = 7  # tokens in a frame
FIRST_CODE = 128_266  # code `c` at place `p` of a frame is the token FIRST_CODE + p * CODEBOOK_SIZE + c
END_OF_CODES = FIRST_CODE + PLACES * CODEBOOK_SIZE
DRAWN = slice(END_OF_SPEECH, END_OF_CODES)  # the head computes only these, a fifth of the vocabulary


class FrameRule:
    """The TokenRule. A code must be of the place after that of the last token, and speech ends only between frames."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.vocab_size = vocab_size
        token_ids = torch.arange(DRAWN.start, DRAWN.stop, device=device)
        self._places = _place_of(token_ids).masked_fill(token_ids == END_OF_SPEECH, 0)

    def __call__(self, outputs: Tensor, fed: Tensor, /) -> Tensor:
        next_places = (_place_of(fed[:, :1]) + 1) % PLACES  # [rows, 1]
        logits = outputs.new_full((len(outputs), self.vocab_size), -torch.inf)
        logits[:, DRAWN] = outputs.masked_fill(self._places != next_places, -torch.inf)
        return logits


def _place_of(token_ids: Tensor) -> Tensor:
    """Each token's place in a frame, or -1 for one that is no code."""
    return ((token_ids - FIRST_CODE) // CODEBOOK_SIZE).clamp(min=-1)


class CodeLayout:
    """The FrameLayout. It turns seven tokens into a frame of SNAC's: one coarse code, two middle and four fine ones.

    The model writes them depth first: the coarse code, then each middle code followed by its two fine ones.
    """

    codes_per_step = 1
    steps_per_frame = PLACES
    delay_steps = 0

    def __init__(self, device: torch.device) -> None:
        self._order = torch.tensor([0, 1, 4, 2, 3, 5, 6], device=device)

    def gather(self, steps: Tensor, /) -> Tensor:
        token_ids = steps.reshape(len(steps), -1, PLACES)[:, :, self._order]
        return ((token_ids - FIRST_CODE) % CODEBOOK_SIZE).masked_fill(token_ids < FIRST_CODE, ABSENT)
