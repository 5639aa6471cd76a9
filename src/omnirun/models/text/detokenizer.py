"""Tokens to text, a piece at a time, up to the first stop string."""

from collections.abc import Callable, Sequence

from omnirun.request.prepared import ABSENT, PreparedRequest

Decode = Callable[[list[int]], str]

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer gives for bytes that are not a whole character
_MAX_CONTEXT = 32


def prompt_context(request: PreparedRequest, decode: Decode) -> list[int]:
    """The end of the prompt, if the output continues its text.

    Some tokenizers drop the space before a text's first word. That suits a chat's answer, but not a continuation.
    """
    prompt = request.prompt
    if prompt.is_chat and not request.sampling.grammar:
        return []
    end = prompt.rows[max(prompt.length - _MAX_CONTEXT, 0) : prompt.length, 0]
    token_ids: list[int] = end[end != ABSENT].tolist()
    for count in range(1, len(token_ids) + 1):
        text = decode(token_ids[-count:])
        if text and not text.startswith(_BROKEN):
            return token_ids[-count:]
    return token_ids


class Detokenizer:
    """Decodes one turn's tokens incrementally, and looks for its stop strings.

    `tokenizers.decoders.DecodeStream` does not fit. It cannot give up the text that it holds back when an output ends
    inside a character, it raises if a stray byte changes how the bytes before it decode, and it takes a Tokenizer
    where a Vocabulary has any function.
    """

    def __init__(self, decode: Decode, stops: Sequence[str], context: Sequence[int] = ()) -> None:
        """The text is what the added tokens append to that of `context`."""
        self._decode = decode
        self._stops = stops
        # A token's text can depend on the ones before it, so the last decoded ones are decoded again with the new.
        self._context = list(context)
        self._at_start = True
        self._new: list[int] = []
        self._absorbed = 0  # how many characters of the new tokens are in the text already
        self._text = ""  # decoded and not yet taken

    @property
    def num_pending(self) -> int:
        """The tokens that have been added since the text last ended on a whole character."""
        return len(self._new)

    def add(self, token_id: int, *, may_stop: bool) -> bool:
        """Returns whether the token completes a stop string. The text then ends before that string."""
        self._new.append(token_id)
        if not self._stops:
            return False
        old = len(self._text)
        partial = self._absorb()
        text = self._text + partial
        found = [at for stop in self._stops if (at := text.find(stop, max(old - len(stop) + 1, 0))) >= 0]
        if not (found and may_stop):
            return False
        self._text = text[: min(found)]
        self._new = []
        return True

    def take(self, *, last: bool) -> str:
        """New text. Unless it is the `last`, half a character and the start of a possible stop string are held back."""
        partial = self._absorb()
        if last:
            text = self._text + partial
            self._text = ""
            self._new = []
            return text
        longest_stop = max(map(len, self._stops), default=0)
        starts = range(max(len(self._text) - longest_stop, 0), len(self._text))
        cut = next((at for at in starts if any(s.startswith(self._text[at:]) for s in self._stops)), len(self._text))
        text = self._text[:cut]
        self._text = self._text[cut:]
        return text

    def _absorb(self) -> str:
        """Adds the new tokens' whole characters to the text. Returns what stands for an unfinished one after them."""
        if not self._new:
            return ""
        text = self._decode_new()
        whole = text.rstrip(_BROKEN)
        self._text += whole[self._absorbed :]
        self._absorbed = max(self._absorbed, len(whole))
        if not text or whole != text:
            return text[self._absorbed :]
        # The first new tokens may end a character that the prompt began, and cannot be decoded without it.
        self._context = self._context + self._new if self._at_start else self._new
        self._at_start = False
        self._new = []
        self._absorbed = 0
        return ""

    def _decode_new(self) -> str:
        before = self._decode(self._context)
        after = self._decode(self._context + self._new)
        if after.startswith(before):
            return after[len(before) :]
        if before.endswith(_BROKEN):  # the prompt ends inside a character, which has at most four bytes
            shorter = (self._decode(self._context[:end]).rstrip(_BROKEN) for end in (None, -1, -2, -3))
            whole = max(shorter, key=len)
            if after.startswith(whole):
                return after[len(whole) :]
        # One unfinished character can make a tokenizer give up on all the single bytes before it.
        return self._decode(self._new)
