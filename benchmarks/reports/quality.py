"""What quantized weights and a 16-bit codec cost in quality, against float32."""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

import omnirun
from benchmarks.helpers.listening import Listener
from benchmarks.helpers.noise import signal_to_noise_db
from benchmarks.helpers.paths import ROOT, SENTENCES_FILE
from benchmarks.helpers.tables import print_table
from omnirun import Request, quality

QUICK_START = "compile=eager", "compile.cpu_kernels=true", "device=cpu"
VARIANTS = {
    "float32": ["model.dtype=float32"],
    "bfloat16": ["model.dtype=bfloat16"],
    "int8": ["model.quantize=int8"],
    "int4": ["model.quantize=int4"],
}
WINDOW, WINDOWS = 512, 40


def perplexity(overrides: list[str], text: str) -> float:
    with omnirun.load("ar", *QUICK_START, *overrides) as engine:
        token_ids = torch.tensor(engine.tokenize(text))
        if len(token_ids) < WINDOW * WINDOWS:
            raise SystemExit(f"the text has {len(token_ids)} tokens, and {WINDOW * WINDOWS} are needed")
        windows = token_ids.unfold(0, WINDOW, len(token_ids) // WINDOWS)[:WINDOWS]
        requests = [Request(token_ids=ids, max_tokens=0, prompt_logprobs=0) for ids in windows]
        # The windows are equally long, so this is the perplexity of all their tokens.
        return statistics.geometric_mean(map(quality.perplexity, requests, engine.generate(requests)))


def text(overrides: list[str], file: Path | None) -> None:
    words = file.read_text(encoding="utf-8-sig") if file else "\n".join(topics.values())
    found = {name: perplexity([*overrides, *own], words) for name, own in VARIANTS.items()}
    rows = ((name, f"{value:.3f}", f"{value / found['float32'] - 1:+.2%}") for name, value in found.items())
    print_table(["weights", f"perplexity on {WINDOWS * (WINDOW - 1):,} tokens", "against float32"], rows)


def speak(overrides: list[str], lines: list[str]) -> list[omnirun.Result]:
    with omnirun.load("ar_mtp", *QUICK_START, *overrides) as engine:
        return engine.generate(Request(text=line, seed=seed) for seed, line in enumerate(lines))


def speech(overrides: list[str], file: Path | None) -> None:
    files = [file] if file else [SENTENCES_FILE, ROOT / "tests" / "data" / "sentences.txt"]
    lines = [line for path in files for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    exact, narrow = (
        np.concatenate([result.audio for result in speak([*overrides, *VARIANTS["int8"], codec], lines[:4])])
        for codec in ("model.codec_dtype=float32", "model.codec_dtype=auto")
    )
    if "model.weights=random" not in overrides:
        listener = Listener()
        rows = []
        for name, own in VARIANTS.items():
            rate, words = listener.word_error_rate(lines, speak([*overrides, *own], lines))
            rows.append((name, f"{rate:.1%}", f"{words:,}"))
        print_table(["weights", "word error rate", "words"], rows)
    decibels = signal_to_noise_db(exact, narrow)
    print(f"Under int8, the codec's signal-to-noise ratio against float32 is {decibels:.0f} dB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["text", "speech"])
    parser.add_argument("overrides", nargs="*", help="such as model=qwen3_tts_0_6b request.voice=ryan")
    parser.add_argument("--file", type=Path, help="your own text; for speech, an English sentence on each line")
    args = parser.parse_intermixed_args()
    measure = text if args.kind == "text" else speech
    measure(args.overrides, args.file)


if __name__ == "__main__":
    main()
