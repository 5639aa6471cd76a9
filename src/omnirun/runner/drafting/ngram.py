"""Guesses a text model's next tokens from its own history."""

import numpy as np
import numpy.typing as npt

from omnirun.config.parts import DrafterConfig
from omnirun.runner.parts.protocols import RunnerContext

_LONGEST_DRAFT = 4096  # a step has no use for more, and a larger setting would only fill the memory


class NGramDrafter:
    """A `Drafter`: speculative decoding by n-gram lookup, which needs no draft model.

    It looks for the sequence's last few tokens earlier in the prompt and output, and proposes the tokens that followed
    them there. The longest match wins, and among equally long ones the latest. The next step verifies the draft, so
    drafting changes only the speed, never the output.
    """

    Config = DrafterConfig

    def __init__(self, config: DrafterConfig, context: RunnerContext) -> None:
        self._config = config
        self.max_tokens = min(config.max_tokens, _LONGEST_DRAFT)

    def __call__(self, token_ids: npt.NDArray[np.int32]) -> list[int]:
        """The prompt and output so far, [positions] -> a draft of `max_tokens` ids, or [] if nothing matches."""
        longest = max(self._config.min_match, self._config.max_match)
        # Start from the matches of the last token, and extend them backwards one token at a time.
        match_length = 1
        match_ends = np.flatnonzero(token_ids[:-1] == token_ids[-1])
        while match_length < longest:
            extendable = match_ends[match_ends >= match_length]
            if len(extendable) == 0:
                break
            extended = extendable[token_ids[extendable - match_length] == token_ids[-1 - match_length]]
            if len(extended) == 0:
                break
            match_ends = extended
            match_length += 1
        if len(match_ends) == 0 or match_length < self._config.min_match:
            return []
        following = token_ids[match_ends[-1] + 1 :][: self.max_tokens]
        # A match near the end means that the text is looping, so repeat the loop to fill the draft.
        return list(np.resize(following, self.max_tokens).tolist())
