"""Text as phones on a fixed clock: each character lasts one frame, so the talker needs no alignment."""

import re
from functools import cache

import numpy as np

from demo_voice.bands import STEPS
from demo_voice.lexicon import Word

VOWELS = "aeiouæɐɑɒɔəɚɛɜɪʊʌᵻ"
SILENCE = ""


def is_vowel(phone: str) -> bool:
    return phone.lstrip("ˈˌ")[:1] in VOWELS


def weight(phone: str) -> float:
    """A phone's share of the time between two anchors."""
    if is_vowel(phone):
        return 1.3 + 0.6 * (phone[0] == "ˈ") + 0.5 * (len(phone.lstrip("ˈˌ")) > 1)
    return 1.25 if phone in ("s", "ʃ", "f", "tʃ", "dʒ") else 0.7 if phone == "ð" else 1.0


@cache
def schedule(letters: str, phones: tuple[str, ...]) -> np.ndarray:
    """Each step's position in the phones. A word fills its letters and one more; later vowels start at theirs."""
    groups = list(re.finditer("[aeiouy]+", letters))
    vowels = [i for i, phone in enumerate(phones) if is_vowel(phone)]
    for group in reversed(groups[1:]):
        if len(groups) > len(vowels) and group[0] in ("e", "ue"):  # silent
            groups.remove(group)
    starts = [group.start() for group in groups]
    anchors = list(zip(vowels, starts, strict=True))[1:] if len(starts) == len(vowels) else []
    indices, frames = zip((0, 0), *anchors, (len(phones), len(letters) + 1), strict=True)
    elapsed = np.cumsum([0, *map(weight, phones)])
    bounds = np.interp(elapsed, elapsed[list(indices)], frames)
    return np.interp((np.arange(frames[-1] * STEPS) + 0.5) / STEPS, bounds, np.arange(len(bounds)))


def spell(words: list[Word]) -> tuple[str, list[str]]:
    """The text, with a space after every word, and the phone of each of its steps."""
    phones = []
    for word in words:
        phones += [word.phones[int(i)].lstrip("ˌ") for i in schedule(word.letters, word.phones).tolist()]
        phones += [SILENCE] * STEPS * len(word.mark)
    return "".join(word.letters + word.mark + " " for word in words), phones
