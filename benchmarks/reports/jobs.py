"""Long jobs through the command line: a book in the demo voice, its sentences alone, and very many prompts."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import attrs
import numpy as np
import transformers

import omnirun
from benchmarks.helpers.listening import Listener
from benchmarks.helpers.paths import SENTENCES_FILE
from omnirun.engine.frontend.narration import PARAGRAPH_PAUSE_S
from omnirun.request.segments import split

SENTENCES = SENTENCES_FILE.read_text().splitlines()
SPEECH = "+runner=ar_mtp", "request.seed=0"


def run(folder: Path, *overrides: str) -> dict:
    subprocess.run([sys.executable, "-m", "omnirun", *overrides, f"output={folder}"], check=True, capture_output=True)
    return json.loads((folder / "metrics.json").read_text())


def book(folder: Path, overrides: list[str], words: int = 5000) -> None:
    """Each sentence comes equally often, so the book and the single sentences have the same words."""
    rng, passes = random.Random(0), -(-words // len(" ".join(SENTENCES).split()))
    shuffled = [sentence for _ in range(passes) for sentence in rng.sample(SENTENCES, len(SENTENCES))]
    text = "\n\n".join(textwrap.fill(" ".join(shuffled[n : n + 9]), 72) for n in range(0, len(shuffled), 9))
    (folder / "book.txt").write_text(text)
    metrics = run(folder / "book", *SPEECH, f"request.text_file={folder / 'book.txt'}", *overrides)
    print(f"{metrics['audio_s']:.0f} s of audio in {metrics['wall_s']:.0f} s, {megabytes(metrics)} MB", flush=True)

    # Whisper hears 30 s at a time. The demo voice says n bytes in n + 8 frames, which tells where to cut the file.
    [whole], segments, clips, end = omnirun.read_results(folder / "book"), split(text, pack=True), [], 0
    for segment in segments:
        start = end + round(PARAGRAPH_PAUSE_S * whole.sample_rate) * (segment.opens_paragraph and end > 0)
        end = start + 1920 * (len(segment.text.encode()) + 8)
        clips.append(attrs.evolve(whole, audio=whole.audio[start:end]))
    said = [segment.text for segment in segments]
    assert (end, " ".join(said)) == (len(whole.audio), " ".join(shuffled))
    print("word error rate {:.1%} of {} words".format(*Listener().word_error_rate(said, clips)))


def sentences(folder: Path, overrides: list[str]) -> None:
    """Each is spoken alone. Whisper does better on longer clips, so it hears them in runs as long as the book's."""
    run(folder, *SPEECH, f"input={SENTENCES_FILE}", *overrides)
    results, said = omnirun.read_results(folder), [x.text for x in split(" ".join(SENTENCES), pack=True)]
    runs = [[x.audio for x, sentence in zip(results, SENTENCES, strict=True) if sentence in text] for text in said]
    assert sum(map(len, runs)) == len(SENTENCES)
    clips = [attrs.evolve(results[0], audio=np.concatenate(audio)) for audio in runs]
    print("word error rate {:.1%} of {} words".format(*Listener().word_error_rate(said, clips)))


def prompts(folder: Path, overrides: list[str]) -> None:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **sizes)).save_pretrained(folder / "model")
    job = "+runner=ar", f"model.path={folder / 'model'}", "request.export=[hidden]", "request.export_positions=last"
    rng, short = random.Random(0), [10_000] * 3  # a short run's time varies by a tenth
    for number, count in enumerate([32, *short, 100_000, *short]):  # the first compiles
        rows = (json.dumps({"token_ids": rng.choices(range(300), k=rng.randint(8, 56))}) for _ in range(count))
        (folder / "in.jsonl").write_text("\n".join(rows))
        metrics = run(folder / str(number), *job, "request.max_tokens=0", f"input={folder / 'in.jsonl'}", *overrides)
        print(f"{count:,} prompts: {metrics['wall_s']:.1f} s, {megabytes(metrics)} MB", flush=True)


def megabytes(metrics: dict) -> int:
    return metrics["peak_memory_bytes"]["host"] >> 20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["book", "sentences", "prompts"])
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"book": book, "sentences": sentences, "prompts": prompts}[args.job](Path(scratch), args.overrides)
