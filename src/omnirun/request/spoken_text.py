"""Measures a text that is to be spoken."""

import re
import unicodedata

from omnirun.errors import SilentTextError

# The characters of Chinese, Japanese and Korean, for use in a regex's character class.
WIDE = "\u1100-\u11ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uff60\U00020000-\U0003ffff"
LONGEST_UNSPLIT = 600  # The `spoken_length` that a talker reads well in one go, unless its model says otherwise.
_WIDE_RUN = re.compile(f"[{WIDE}]+")


def spoken_length(text: str) -> int:
    """Returns the text's length in Latin letters. A wide character takes about as long to say as three."""
    return len(text) + 2 * sum(map(len, _WIDE_RUN.findall(text)))


def has_sound(text: str) -> bool:
    """Whether a text has more than punctuation and white space."""
    return any(unicodedata.category(character)[0] in "LNS" or character in "%&@" for character in text)


def refuse_silent(text: str) -> None:
    """Raises SilentTextError for a text that has no sound."""
    if not has_sound(text):
        raise SilentTextError("the text has no words, so it would be all silence. Give something to say.")
