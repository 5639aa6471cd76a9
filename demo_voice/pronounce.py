"""Common English words from `wordfreq`, with eSpeak NG's pronunciations."""

import re

import wordfreq
from piper.phonemize_espeak import EspeakPhonemizer

from demo_voice.lexicon import Entry
from demo_voice.script import VOWELS, is_vowel

PHONE = re.compile(f"[ˈˌ]?(?:aɪ|aʊ|eɪ|ɔɪ|əʊ|eə|iə|ʊə|[{VOWELS}]ː?)|tʃ|dʒ|.")


def is_read_as_word(letters: str, phones: list[str]) -> bool:
    """False for abbreviations, whose sounds would not fit the frames of their letters."""
    written, spoken = len(re.findall("[aeiouy]", letters)), sum(map(is_vowel, phones))
    return written > 0 and 0 < spoken <= written + 1 and len(phones) <= len(letters) + 1


def common_words(count: int) -> dict[int, Entry]:
    """The usable ones among the `count` most frequent words, by rank."""
    espeak, entries = EspeakPhonemizer(), {}
    for rank, letters in enumerate(wordfreq.top_n_list("en", count)):
        if re.fullmatch("[a-z]+('[a-z]+)?", letters):
            sounds = "ɐ" if letters == "a" else "".join(espeak.phonemize("en", letters)[0])  # the teacher's own accent
            phones = PHONE.findall(sounds.replace(" ", ""))
            if is_read_as_word(letters, phones):
                entries[rank] = Entry(letters, phones, wordfreq.word_frequency(letters, "en"))
    return entries
