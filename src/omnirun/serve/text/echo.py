"""A prompt as /v1/completions gives it back: its text, and the part of that text which each token spells."""

from typing import NamedTuple

from omnirun.models.text.detokenizer import Detokenizer
from omnirun.models.text.vocabulary import Vocabulary

_MAX_PENDING = 64  # tokens. Each is decoded again with every later one, until one ends on a whole character


class Echo(NamedTuple):
    text: str
    pieces: list[str]  # one for each token


def echo_of(token_ids: list[int], text: str | None, vocabulary: Vocabulary | None) -> Echo:
    """`text` is the prompt as the client wrote it, unless that gave the ids. Control tokens are written out."""
    if vocabulary is None:
        return Echo("", [f"token_id:{token_id}" for token_id in token_ids])
    pieces = []
    first = token_ids[:1]
    if text is not None and not vocabulary.decode(first) and not text.startswith(vocabulary.spell(first)):
        pieces.append("")  # the tokenizer added this one, such as BOS
    detokenizer = Detokenizer(vocabulary.spell, ())
    for token_id in token_ids[len(pieces) :]:
        detokenizer.add(token_id, may_stop=False)
        gives_up = detokenizer.num_pending > _MAX_PENDING
        pieces.append(detokenizer.take(last=gives_up))
        if gives_up:
            detokenizer = Detokenizer(vocabulary.spell, ())
    pieces[-1] += detokenizer.take(last=True)
    return Echo("".join(pieces) if text is None else text, pieces)
