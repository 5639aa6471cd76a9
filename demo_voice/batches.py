"""Training sequences in Qwen3-TTS's incremental layout: frame t sees character t and speaks character t - DELAY."""

import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demo_voice.acoustic import Acoustic
from demo_voice.bands import STEPS
from demo_voice.codec import Codec
from demo_voice.lexicon import Entry, Lexicon, Word
from demo_voice.script import SILENCE, spell

DELAY = 6  # characters of look-ahead
TAIL = 2  # frames after the last character
SYMBOLS = {s: i for i, s in enumerate([*string.ascii_lowercase, *"' ,.", "role", "pad", "bos", "eos"])}
ROLE = ["role", "t", " "]  # how the tokens of "<|im_start|>assistant\n" are read
CONTROLS = ["pad", "bos", "eos", "think", "nothink", "think_bos", "think_eos", "english", "demo"]
LANGUAGE_TAGS = (["nothink", "think_bos", "think_eos"], ["think", "think_bos", "english", "think_eos"])
PUNCTUATION = {",": 0.04, ".": 0.04, **dict.fromkeys([" ", "'", ", ", ". ", " ,", " .", "...", "  ", " " * 6], 0.003)}


class Batch(NamedTuple):
    text: Tensor  # [B, prompt - 1 + T] symbols; the prompt ends on the first character
    controls: Tensor  # [prompt - len(ROLE)] the codec side of the prompt
    phones: Tensor  # [B, T, STEPS]
    points: Tensor  # [B, T, AXES]
    codes: Tensor  # [B, T, 16]
    spoken: Tensor  # [B, T] false from the stop onwards


class Batches:
    def __init__(self, entries: Sequence[Entry], acoustic: Acoustic, codec: Codec, rng: np.random.Generator) -> None:
        self._lexicon, self._acoustic, self._codec, self._rng = Lexicon(entries, rng), acoustic, codec, rng

    @torch.no_grad()
    def draw(self, count: int, length: int) -> Batch:
        """`count` sequences of `length` positions."""
        tags = [*LANGUAGE_TAGS[self._rng.integers(2)], "demo"]
        opening = [*ROLE, *["pad"] * len(tags), "bos"]
        frames = length - len(opening)
        symbols, phones, stops = [], [], []
        for _ in range(count):
            text, sounds = self._sentence(frames - DELAY - TAIL - 1)
            symbols.append([SYMBOLS[s] for s in [*opening, *text, "eos", *["pad"] * frames][:length]])
            phones += (sounds + [SILENCE] * STEPS * frames)[: STEPS * frames]
            stops.append(DELAY + len(text) + TAIL)
        ids = self._acoustic.ids(phones)  # [count * frames, STEPS]
        points = self._codec.project(self._acoustic.render(ids))
        return Batch(
            text=torch.tensor(symbols),
            controls=torch.tensor([CONTROLS.index(control) for control in [*tags, "pad", "bos"]]),
            phones=ids.unflatten(0, (count, frames)),
            points=points.unflatten(0, (count, frames)),
            codes=self._codec.encode(points).unflatten(0, (count, frames)),
            spoken=torch.arange(frames) < torch.tensor(stops)[:, None],
        )

    def _sentence(self, limit: int) -> tuple[str, list[str]]:
        """A text of nearly `limit` characters, with the phone of each of its steps."""
        length = indent = int(self._rng.choice([0, 1, 3], p=[0.9, 0.05, 0.05]))
        words: list[Word] = []
        for word in self._lexicon.sample(limit // 3, PUNCTUATION):
            length += len(word.letters) + len(word.mark) + 1
            if words and length > limit:
                break
            words.append(word)
        words[-1] = words[-1]._replace(mark=str(self._rng.choice([".", "", ",", ". "], p=[0.65, 0.25, 0.05, 0.05])))
        text, phones = spell(words)
        return " " * indent + text[:-1], [SILENCE] * STEPS * (DELAY + indent) + phones
