"""Scorers for a job's results, as in `+quality.wer._target_=omnirun.quality.word_error_rate`.

A scorer takes a request and its result. It returns a number, or None for an item that it cannot score.
"""

import functools
import importlib.util
import inspect
import math
import re
import statistics
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import soxr

from omnirun.errors import ConfigError, RequestError, gist
from omnirun.request.languages import language_name
from omnirun.request.request import Request
from omnirun.request.result import Result, Samples
from omnirun.system.files import user_path
from omnirun.system.quiet import quiet_transformers

__all__ = ["perplexity", "word_error_rate"]

WHISPER = "openai/whisper-base"
_WHISPER_RATE = 16_000
_WHISPER_WINDOW = 30 * _WHISPER_RATE
_WHISPER_MAX_TOKENS = 440  # Its decoder has 448 positions, and the prompt takes a few.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")  # Chinese and Japanese, in which a character counts as a word.


def perplexity(request: Request, result: Result, *, of: Literal["output", "prompt"] | None = None) -> float | None:
    """The model's own perplexity on its output, or on the prompt. By default `of` is the one that has logprobs."""
    if of is None:
        entries = result.logprobs or result.prompt_logprobs
    else:
        entries = result.logprobs if of == "output" else result.prompt_logprobs
    logprobs = [entry[0]["logprob"] for entry in entries or () if entry]
    if not logprobs:
        require_logprobs(request, of)
        return None
    return math.exp(-statistics.fmean(logprobs))


def require_logprobs(request: Request, of: str | None) -> None:
    """Raises RequestError unless the request asks for what `perplexity` reads."""
    has_output = request.logprobs is not None and request.max_tokens != 0
    has_prompt = request.prompt_logprobs is not None
    if (has_output and of != "prompt") or (has_prompt and of != "output"):
        return
    if of == "output" and request.max_tokens == 0:
        raise RequestError("with max_tokens=0 there is no output to take the perplexity of. Remove of=output.")
    if of == "prompt" or request.max_tokens == 0:
        raise RequestError("perplexity needs the prompt's logprobs. Add request.prompt_logprobs=0.")
    raise RequestError("perplexity needs the output's logprobs. Add request.logprobs=0.")


def word_error_rate(
    request: Request, result: Result, *, model: str = WHISPER, language: str | None = None, device: str = "cpu"
) -> float | None:
    """The share of the text's words that Whisper does not hear right, from 0 to 1. It needs `omnirun[whisper]`.

    `model` is a checkpoint's hub id or folder, by default openai/whisper-base, and `device` is where it runs.
    `language` is by default the request's. Without either, Whisper detects it, a text in ASCII letters is also tried as
    English, and the lower rate counts.
    """
    errors, words = count_word_errors(request, result, model=model, language=language, device=device)
    return errors / words if words else None


def count_word_errors(
    request: Request, result: Result, *, model: str = WHISPER, language: str | None = None, device: str = "cpu"
) -> tuple[int, int]:
    """The errors, and the words. No segment counts as worse than wholly wrong, because Whisper sometimes loops."""
    require_whisper()
    whisper = _load_whisper(model, device)
    errors = 0
    words = 0
    for text, clip in _spoken_segments(request, result):
        segment_errors, segment_words = _count_segment(whisper, text, clip, language or request.language)
        errors += segment_errors
        words += segment_words
    return errors, words


def _count_segment(whisper: "_Whisper", text: str, clip: Samples, language: str | None) -> tuple[int, int]:
    name = language_name(language or "auto")
    if name != "auto":
        return whisper.count_errors(text, clip, re.split("[-_]", name)[0])
    if not all(letter.isascii() for letter in text if letter.isalpha()):
        return whisper.count_errors(text, clip, None)
    # Whisper detects a language badly in poor speech, so English comes first. But many languages have these letters.
    errors, words = whisper.count_errors(text, clip, "english")
    if errors and (other := whisper.other_language(clip)):
        other_errors, other_words = whisper.count_errors(text, clip, other)
        if other_errors * words < errors * other_words:
            return other_errors, other_words
    return errors, words


def require_whisper() -> None:
    if importlib.util.find_spec("jiwer") is None:
        raise ConfigError("word_error_rate needs jiwer. Run: pip install 'omnirun[whisper]'")


def _spoken_segments(request: Request, result: Result) -> Iterator[tuple[str, Samples]]:
    """Each segment's text, which has no markup, and its audio at Whisper's rate."""
    audio = np.empty(0, np.float32) if result.audio is None else result.audio
    rate = result.sample_rate or _WHISPER_RATE
    whole = {"text": result.text or request.text or "", "start_s": 0, "end_s": len(audio) / rate}
    segments: list[Any] = result.segments or [whole]
    for segment in segments:
        start = round(segment["start_s"] * rate)
        end = round(segment["end_s"] * rate)
        yield segment["text"], soxr.resample(audio[start:end], rate, _WHISPER_RATE)


def _load_unmapped(cls: Any, path: str) -> Any:
    """A transformers model that holds no mapping of its files, so that overwriting them cannot crash the process."""
    can_avoid_mapping = "disable_mmap" in inspect.signature(cls.from_pretrained).parameters
    model = cls.from_pretrained(path, disable_mmap=True) if can_avoid_mapping else cls.from_pretrained(path)
    for parameter in model.parameters():  # A pickled checkpoint is mapped in any case.
        parameter.data = parameter.data.clone()
    return model


class _Whisper:
    """A loaded model, with the rules by which its makers compare a transcript with a text.

    It runs quietly, because transformers' Whisper warns about its own arguments, which a user can do nothing about.
    """

    @quiet_transformers()
    def __init__(self, model: str, device: str) -> None:
        import transformers

        path = str(user_path(model)) if user_path(model).is_dir() else model
        try:
            self._processor: Any = transformers.WhisperProcessor.from_pretrained(path)
            self._model = _load_unmapped(transformers.WhisperForConditionalGeneration, path).to(device)
        except Exception as error:
            raise ConfigError(f"Whisper cannot be loaded from '{model}' on {device} ({gist(error)}).") from None

    def count_errors(self, text: str, clip: Samples, language: str | None) -> tuple[int, int]:
        """The errors, and the text's words. With no `language`, Whisper detects it."""
        import jiwer

        said = self.words(text, language)
        if not said:
            return 0, 0
        heard = self.words(self.transcribe(clip, language, len(text)), language)
        edits = jiwer.process_words(" ".join(said), " ".join(heard))
        return min(edits.substitutions + edits.deletions + edits.insertions, len(said)), len(said)

    @quiet_transformers()
    def other_language(self, clip: Samples) -> str | None:
        """The code of the language that Whisper detects, unless that is English."""
        if not len(clip) or not self._model.generation_config.is_multilingual:
            return None
        features = self._processor(clip, sampling_rate=_WHISPER_RATE, return_tensors="pt").input_features
        [token_id] = self._model.detect_language(features.to(self._model.device, self._model.dtype)).tolist()
        code = str(self._processor.tokenizer.convert_ids_to_tokens(token_id)).strip("<|>")
        return None if code == "en" else code

    @quiet_transformers()
    def transcribe(self, clip: Samples, language: str | None, characters: int) -> str:
        """`characters` is the length of what should be heard, which bounds the time that a loop can take."""
        if not len(clip):
            return ""
        is_long = len(clip) > _WHISPER_WINDOW
        inputs = self._processor(
            clip,
            sampling_rate=_WHISPER_RATE,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        is_multilingual = self._model.generation_config.is_multilingual
        tokens = self._model.generate(
            **inputs.to(self._model.device, self._model.dtype),
            language=language if is_multilingual else None,
            return_timestamps=is_long,  # Whisper moves its window by them.
            num_beams=5,  # As in transformers' pipeline. A greedy search mishears far more of a poor voice.
            max_length=min(64 + 2 * characters, _WHISPER_MAX_TOKENS),
        )
        return str(self._processor.decode(tokens[0], skip_special_tokens=True))

    def words(self, text: str, language: str | None) -> list[str]:
        """Without case and punctuation. In English, numbers and spellings are made uniform too."""
        tokenizer = self._processor.tokenizer
        normalize = tokenizer.normalize if language == "english" else tokenizer.basic_normalize
        spaced = _UNSPACED.sub(r" \g<0> ", normalize(text))
        return [word for word in spaced.split() if any(map(str.isalnum, word))]


_load_whisper = functools.lru_cache(1)(_Whisper)
