"""Words with their pronunciations, and random text made of them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

FILE = "words.json"
FLATTEN = 0.6  # the power of its frequency by which a word is drawn, so that rare words come up too


class Word(NamedTuple):
    letters: str
    phones: tuple[str, ...]
    mark: str = ""  # the punctuation after it, which is a pause


class Entry(NamedTuple):
    letters: str
    phones: Sequence[str]
    frequency: float


class Lexicon:
    def __init__(self, entries: Sequence[Entry], rng: np.random.Generator) -> None:
        self._words, self._rng = [Word(entry.letters, tuple(entry.phones)) for entry in entries], rng
        odds = np.cumsum([entry.frequency**FLATTEN for entry in entries])
        self._odds = odds / odds[-1]

    def sample(self, count: int, punctuation: Mapping[str, float]) -> list[Word]:
        """Random words, each followed by a mark with its given probability, and a full stop at the end."""
        odds = [1 - sum(punctuation.values()), *punctuation.values()]
        marks = [*self._rng.choice(["", *punctuation], count - 1, p=odds).tolist(), "."]
        chosen = np.searchsorted(self._odds, self._rng.random(count))
        return [self._words[i]._replace(mark=mark) for i, mark in zip(chosen, marks, strict=True)]


def save_words(work: Path, entries: Sequence[Entry]) -> None:
    (work / FILE).write_text(json.dumps(entries, ensure_ascii=False), encoding="utf-8")


def load_words(work: Path) -> list[Entry]:
    return [Entry(*fields) for fields in json.loads((work / FILE).read_bytes())]
