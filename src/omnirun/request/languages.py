"""Reads a request's `language`, and chooses the language whose rules cut a text into sentences."""

import re
from collections import Counter

# The keys are Qwen3-TTS's names for the languages. Chinese, Japanese and Korean have no abbreviations that end in a
# full stop, so they need no rules of their own. Text that they quote in Latin letters is cut by its own language.
_CODES = {
    "english": "en",
    "german": "de",
    "french": "fr",
    "spanish": "es",
    "italian": "it",
    "portuguese": "pt",
    "russian": "ru",
}
_NAMES = {code: name for name, code in _CODES.items()} | {"zh": "chinese", "ja": "japanese", "ko": "korean"}
_TAG = re.compile("([a-z]{2})(?:[-_][a-z0-9]{2,8})*")  # as in BCP 47 and in locales: en, en-US, zh_Hans_CN
# Frequent words, and letters, that tell these languages apart. On a tie the earlier language wins.
_WORDS = {
    "en": "the and of to is are was were it that this with for you he she we they not have has his her at on by from i",
    "de": "der die das den dem des und ist sind ein eine nicht mit von zu im am auf wir ich sie er es bei aus bzw nr",
    "fr": "le la les de des du un une et est sont que qui pas dans pour sur avec il elle nous vous je au ce en ne",
    "es": "el la los las de del un una y es son que no en por para con se su al lo está pero muy como",
    "it": "il la lo gli le di del della un una e è sono che non per con si da nel alla ha ma anche qui",
    "pt": "o os de do da dos das um uma e é são que não em no na por para com se ao está mas foi como",
}
_LETTERS = {"de": "[äöüß]", "fr": "[êëîïûœ]", "es": "[ñ¿¡]", "it": "[ìò]", "pt": "[ãõ]", "ru": "[\u0430-\u044f]+"}
_SAMPLE_CHARACTERS = 2000


def language_name(language: str) -> str:
    """Returns Qwen3-TTS's name for a request's `language`, which is such a name already or a tag such as `en-US`."""
    language = language.lower()
    tag = _TAG.fullmatch(language)
    return _NAMES.get(tag[1], language) if tag else language


def language_code(name: str | None) -> str | None:
    """Returns the code for a request's `language`, or None if the language must be detected from the text."""
    return _CODES.get(language_name(name or ""))


def detect_language(text: str, default: str = "en") -> str:
    """Returns the code of the language in which a text begins. `default` wins unless another has more evidence."""
    sample = text[:_SAMPLE_CHARACTERS].lower()
    counts = Counter(re.findall(r"\w+", sample))
    scores = Counter({default: 0})
    for code, words in _WORDS.items():
        scores[code] += sum(counts.get(word, 0) for word in words.split())
    for code, letters in _LETTERS.items():
        scores[code] += len(re.findall(letters, sample))
    return scores.most_common(1)[0][0]
