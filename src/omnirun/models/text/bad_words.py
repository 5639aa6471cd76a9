"""Keeps a model from getting round a banned string by spelling it with other tokens, as in " Par" and "is"."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence


class TokenTable:
    """The bytes of each token, and the tokens that have given bytes."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces
        self.ids: dict[bytes, list[int]] = {}
        for token_id, piece in enumerate(pieces):
            self.ids.setdefault(piece, []).append(token_id)


class BadStrings:
    """Finds each token with which the output's last tokens would spell one of some strings."""

    def __init__(self, strings: Iterable[str], table: TokenTable) -> None:
        self._pieces = table.pieces
        # For each beginning of a string, the empty one included: the tokens that hold the rest of it.
        self._endings: dict[bytes, list[int]] = defaultdict(list)
        for string in map(str.encode, strings):
            for cut in range(len(string)):
                if token_ids := table.ids.get(string[cut:]):
                    self._endings[string[:cut]] += token_ids
        self._longest = max(map(len, self._endings), default=0)

    def __call__(self, latest_first: Iterable[int]) -> list[int]:
        """The tokens that may not follow an output, which is given from its latest token back."""
        banned: list[int] = []
        begun = b""
        for token_id in itertools.islice(latest_first, self._longest):  # A token has at least one byte.
            begun = self._pieces[token_id] + begun
            banned += self._endings.get(begun, ())
        return banned

    @property
    def whole_tokens(self) -> list[int]:
        """The tokens that are one of the strings by themselves. The caller bans them, since they need no context."""
        return self._endings.get(b"", [])
