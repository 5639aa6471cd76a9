"""Whether a long text can be played as it is streamed, with pacing and without.

The player starts with the first chunk and keeps no audio in reserve. When it runs dry, it goes on as soon as the next
chunk comes. It is worked out from the times at which chunks came, so nothing waits for real playback.
"""

import argparse
import contextlib
import logging
import math
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import attrs

import omnirun
from benchmarks.helpers.paths import SENTENCES_FILE
from benchmarks.helpers.tables import print_table
from omnirun import Request
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.step.loop import StepLoop
from omnirun.engine.step.protocols import Submission

TALKER = ["model=qwen3_tts_0_6b", "model.weights=random"]
# About half of the 0.6B model's work, for a machine on which the whole is slower than real time.
HALF = [
    "model.dims.config.talker_config.num_hidden_layers=14",
    "model.dims.config.talker_config.code_predictor_config.num_hidden_layers=2",
    "model.dims={speech_tokenizer/config: {decoder_config: {decoder_dim: 1024}}}",
]
CONFIGS = {
    "demo": [],
    "half-int4": [*TALKER, *HALF, "model.quantize=int4"],
    "half-int8": [*TALKER, *HALF, "model.quantize=int8"],
    "int4": [*TALKER, "model.quantize=int4"],
    "int8": [*TALKER, "model.quantize=int8"],
    "unquantized": TALKER,
}
SENTENCE = "The baker opened his shop before the sun came up, and the street smelled of bread."
CHARACTERS_PER_S = 15  # about 160 words a minute


@attrs.define
class Player:
    """Its times count from the request."""

    first_audio_s: float = math.nan
    last_audio_s: float = math.nan
    audio_s: float = 0.0
    underruns: int = 0
    underrun_s: float = 0.0
    least_slack_s: float = math.inf  # the least that it had left to play when a chunk came

    def take(self, now_s: float, chunk_s: float) -> None:
        if self.audio_s:
            slack_s = self.first_audio_s + self.underrun_s + self.audio_s - now_s
            self.least_slack_s = min(self.least_slack_s, slack_s)
            if slack_s < 0:
                self.underruns += 1
                self.underrun_s -= slack_s
        else:
            self.first_audio_s = now_s
        self.last_audio_s = now_s
        self.audio_s += chunk_s

    @property
    def rtf(self) -> float:
        return self.last_audio_s / self.audio_s


def play(engine: omnirun.Engine, text: str, limit_s: float) -> Player:
    player = Player()
    started = time.perf_counter()
    with contextlib.closing(engine.stream(Request(text=text, seed=0))) as chunks:
        for chunk in chunks:
            now_s = time.perf_counter() - started
            if chunk.error:
                raise SystemExit(chunk.error)
            if len(chunk.audio):
                player.take(now_s, len(chunk.audio) / chunk.sample_rate)
            if now_s > limit_s:
                break
    return player


def at_a_speaking_rate() -> contextlib.AbstractContextManager:
    """Random weights do not know when to stop, so each segment gets as many frames as its text would take to say."""
    prepare = InputProcessor.prepare

    def bounded(processor: InputProcessor, resolved: Request, *arguments, **options):
        if text := resolved.text:
            speech = processor.model.speech
            frames = math.ceil(len(text) / CHARACTERS_PER_S * speech.codec.sample_rate / speech.codec.samples_per_frame)
            resolved = attrs.evolve(resolved, max_tokens=frames * speech.layout.steps_per_frame, ignore_eos=True)
        return prepare(processor, resolved, *arguments, **options)

    return mock.patch.object(InputProcessor, "prepare", bounded)


def without_listeners() -> contextlib.AbstractContextManager:
    add = StepLoop.add

    def unheard(loop: StepLoop, submission: Submission) -> None:
        add(loop, attrs.evolve(submission, listener=None))

    return mock.patch.object(StepLoop, "add", unheard)


def measure(name: str, overrides: list[str], text: str, limit_s: float) -> Iterator[tuple[str, ...]]:
    overrides = [*CONFIGS[name], "cache.prefix=false", *overrides]
    has_random_weights = "model.weights=random" in overrides
    with (
        omnirun.load("ar_mtp", *overrides) as engine,
        at_a_speaking_rate() if has_random_weights else contextlib.nullcontext(),
    ):
        sentence_rtf = statistics.median(play(engine, SENTENCE, limit_s).rtf for _ in range(3))
        for paced, context in ("yes", contextlib.nullcontext()), ("no", without_listeners()):
            with context:
                player = play(engine, text, limit_s)
            stopped = " (stopped)" if player.last_audio_s > limit_s else ""
            yield (
                name,
                f"{sentence_rtf:.2f}",
                paced,
                f"{player.first_audio_s * 1e3:.0f} ms",
                f"{player.underruns}, for {player.underrun_s:.1f} s" if player.underruns else "0",
                f"{player.least_slack_s * 1e3:,.0f} ms",
                f"{player.audio_s:.0f} s{stopped}",
                f"{player.rtf:.2f}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every engine")
    parser.add_argument("--only", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--characters", type=int, default=4000)
    parser.add_argument("--limit", type=float, default=240, help="seconds after which one stream is stopped")
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # with random weights, every segment ends at its length limit
    sentences = " ".join(SENTENCES_FILE.read_text().splitlines()) + " "
    text = (sentences * math.ceil(args.characters / len(sentences)))[: args.characters]
    headings = "model", "one sentence's RTF", "paced", "first audio", "underruns", "least slack", "audio", "its RTF"
    print_table(headings, (row for name in args.only for row in measure(name, args.overrides, text, args.limit)))


if __name__ == "__main__":
    main()
