"""Guesses a text model's next tokens from its own history."""

import attrs
import numpy as np
import numpy.typing as npt

from omnirun.checking import Count, Positive, checked
from omnirun.runner.parts.protocols import RunnerContext

_LONGEST_DRAFT = 4096  # a step has no use for more, and a larger setting would only fill the memory


class NGramDrafter:
    """Proposes what followed the latest earlier occurrence of the sequence's last few tokens."""

    @attrs.frozen(kw_only=True, field_transformer=checked)
    class Config:
        max_tokens: Count = 0  # in a draft; 0 turns drafting off
        min_match: Positive = 2
        max_match: Positive = 4

    def __init__(self, config: Config, context: RunnerContext) -> None:
        self._config, self.max_tokens = config, min(config.max_tokens, _LONGEST_DRAFT)

    def __call__(self, token_ids: npt.NDArray[np.int32]) -> list[int]:
        ends = np.flatnonzero(token_ids[:-1] == token_ids[-1])  # where matches of length `matched` end
        matched = 1
        while matched < max(self._config.min_match, self._config.max_match):
            earlier = ends[ends >= matched]
            if not len(earlier) or not len(longer := earlier[token_ids[earlier - matched] == token_ids[-1 - matched]]):
                break
            ends, matched = longer, matched + 1
        if not len(ends) or matched < self._config.min_match:
            return []
        following = token_ids[ends[-1] + 1 :][: self.max_tokens]
        return list(np.resize(following, self.max_tokens).tolist())  # a match near the end is a loop: continue it
