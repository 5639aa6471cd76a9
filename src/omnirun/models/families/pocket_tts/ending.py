"""When the speech ends: a few frames after the first one whose end-of-speech logit is above a threshold.

The logit does not count in the first frames, and a short text gets more frames after it. Each step's token is the
state of that rule, so it lies in the request's rows, and no part has to remember anything.
"""

import torch
from torch import Tensor

from omnirun.models.families.pocket_tts.spec import GenerationSpec, ProcessorSpec

STOP = 0
_LAST_RESORT = -1e30  # a logit that wins only if STOP is banned, by `ignore_eos` or `min_tokens`


class Ending:
    """The TokenRule. Token `1 + n` says that `n` frames are left. The later tokens say that the speech goes on."""

    def __init__(self, generation: GenerationSpec, processor: ProcessorSpec, device: torch.device) -> None:
        self._threshold = generation.eos_threshold
        self._short_text_max_words = processor.short_text_max_words
        tails = processor.frames_after_eos, processor.frames_after_eos_short_text
        num_ignored = generation.min_frames_before_eos
        # For each length of text, token `listening + n` says that the next `n` logits do not count.
        listening = 2 + max(tails), 3 + max(tails) + num_ignored
        self.long_text_token, self._short_text_token = (token + num_ignored for token in listening)
        self.vocab_size = self._short_text_token + 1

        # By default a token counts down to the one before it. The middle index is whether the logit is above.
        logits = torch.full((self.vocab_size, 2, self.vocab_size), -torch.inf, dtype=torch.float32, device="cpu")
        for token in range(self.vocab_size):
            if token in listening:
                logits[token, 0, token] = 0
                logits[token, 1, 1 + tails[listening.index(token)]] = 0
            else:
                logits[token, :, max(token - 1, STOP)] = 0
        logits[: STOP + 2, :, listening[0]] = _LAST_RESORT
        self._logits = logits.to(device)

    def first_token(self, num_words: int) -> int:
        """For the last row of the prompt."""
        return self._short_text_token if num_words <= self._short_text_max_words else self.long_text_token

    def __call__(self, outputs: Tensor, fed: Tensor, /) -> Tensor:
        is_above = outputs[:, 0] > self._threshold
        return self._logits[fed[:, 0], is_above.long()]
