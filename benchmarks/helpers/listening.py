"""How well Whisper-base understands some speech."""

from collections.abc import Sequence

import jiwer
import soxr
import transformers

from omnirun import Result

WHISPER = "openai/whisper-base"


class Listener:
    def __init__(self, path: str = WHISPER) -> None:
        self._whisper = transformers.pipeline("automatic-speech-recognition", path, device="cpu")

    def word_error_rate(self, texts: Sequence[str], results: Sequence[Result]) -> tuple[float, int]:
        """The rate, and the number of words. No text counts as worse than wholly wrong: Whisper sometimes loops."""
        clips = [soxr.resample(result.audio, result.sample_rate, 16_000) for result in results]
        limit = max(64, max(map(len, texts)) // 2)  # tokens
        transcripts = self._whisper(clips, generate_kwargs={"language": "en", "max_length": limit})
        wrong = words = 0
        for text, transcript in zip(texts, transcripts, strict=True):
            said, heard = map(self._whisper.tokenizer.normalize, (text, transcript["text"]))
            wrong += min(jiwer.wer(said, heard), 1) * len(said.split())
            words += len(said.split())
        return wrong / words, words
