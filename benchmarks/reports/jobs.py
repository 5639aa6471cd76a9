"""Long jobs through the command line: a book in the demo voice, its sentences alone, very many prompts, and a table."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np
import pyarrow.parquet

import omnirun
from benchmarks.helpers.listening import Listener
from benchmarks.helpers.paths import SENTENCES_FILE
from benchmarks.helpers.tables import print_table
from benchmarks.helpers.ways import TINY_MODEL, run_job
from omnirun.narrator.text.segments import split

SENTENCES = SENTENCES_FILE.read_text().splitlines()
SPEECH = "+runner=ar_mtp", "request.seed=0"

Rows = Iterator[tuple[str, str]]  # each a job and its result

# This runs in a process of its own, whose peak memory is therefore that of reading alone.
READ_ALL = """
import sys
from omnirun.system.resources import peak_bytes
from omnirun.jobs.inputs.items import InputFile
print(sum(not isinstance(item.request, Exception) for item in InputFile(sys.argv[1])), peak_bytes() >> 20)
"""
# A child starts with its parent's peak on Linux, so a small process stands between this one and the reader.
RELAY = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"


def book(folder: Path, overrides: list[str], words: int = 5000) -> Rows:
    """Each sentence comes equally often, so the book and the single sentences have the same words."""
    rng, passes = random.Random(0), -(-words // len(" ".join(SENTENCES).split()))
    shuffled = [sentence for _ in range(passes) for sentence in rng.sample(SENTENCES, len(SENTENCES))]
    text = "\n\n".join(textwrap.fill(" ".join(shuffled[n : n + 9]), 72) for n in range(0, len(shuffled), 9))
    (folder / "book.txt").write_text(text)
    metrics = run_job(folder / "book", *SPEECH, f"request.text_file={folder / 'book.txt'}", *overrides)
    yield f"{len(text.split()):,} words in the demo voice, into {metrics['audio_s'] / 60:.0f} minutes", cost(metrics)

    # Whisper hears 30 s at a time, so it gets each segment alone.
    [whole] = omnirun.read_results(folder / "book")
    clips = []
    for segment in whole.segments:
        start, end = (round(segment[key] * whole.sample_rate) for key in ("start_s", "end_s"))
        clips.append(attrs.evolve(whole, audio=whole.audio[start:end]))
    said = [segment["text"] for segment in whole.segments]
    assert (end, " ".join(said)) == (len(whole.audio), " ".join(shuffled))
    yield "that book, heard by Whisper", word_errors(said, clips)


def sentences(folder: Path, overrides: list[str]) -> Rows:
    """Each is spoken alone. Whisper does better on longer clips, so it hears them in runs as long as the book's."""
    run_job(folder, *SPEECH, f"input={SENTENCES_FILE}", *overrides)
    results, said = omnirun.read_results(folder), [x.text for x in split(" ".join(SENTENCES), pack=True)]
    runs = [[x.audio for x, sentence in zip(results, SENTENCES, strict=True) if sentence in text] for text in said]
    assert sum(map(len, runs)) == len(SENTENCES)
    clips = [attrs.evolve(results[0], audio=np.concatenate(audio)) for audio in runs]
    yield "the book's sentences, spoken one by one", word_errors(said, clips)


def prompts(folder: Path, overrides: list[str]) -> Rows:
    job = "+runner=ar", *TINY_MODEL, "request.export=[hidden]", "request.export_positions=last"
    rng = random.Random(0)
    for number, count in enumerate([32, 10_000, 100_000]):
        rows = (json.dumps({"token_ids": rng.choices(range(300), k=rng.randint(8, 56))}) for _ in range(count))
        (folder / "in.jsonl").write_text("\n".join(rows))
        metrics = run_job(
            folder / str(number), *job, "request.max_tokens=0", f"input={folder / 'in.jsonl'}", *overrides
        )
        if number:  # the first run only compiles
            yield f"last hidden states of {count:,} prompts through a tiny model", cost(metrics)


def parquet(folder: Path, overrides: list[str]) -> Rows:
    """Reads every row as a request, without a model. The texts are random, so that they do not compress away."""
    rng = random.Random(0)
    for count, group in (10_000, 10_000), (1_000_000, 10_000), (1_000_000, 1_000_000):
        texts = [rng.randbytes(100).hex() for _ in range(count)]
        table = pyarrow.table({"id": range(count), "text": texts, "label": [text[0] for text in texts]})
        path = folder / "in.parquet"
        pyarrow.parquet.write_table(table, path, row_group_size=group)
        command = sys.executable, "-c", RELAY, sys.executable, "-c", READ_ALL, path
        read, peak = map(int, subprocess.check_output(command).split())
        assert read == count
        yield f"reading {count:,} Parquet rows in groups of {group:,}, without a model", f"peak memory {peak} MB"


def cost(metrics: dict) -> str:
    return f"{metrics['wall_s']:.1f} s, peak memory {metrics['peak_memory_bytes']['host'] >> 20:,} MB"


def word_errors(said: list[str], clips: list[omnirun.Result]) -> str:
    rate, words = Listener().word_error_rate(said, clips)
    return f"word error rate {rate:.1%} of {words:,} words"


def memory(folder: Path, overrides: list[str]) -> Rows:
    job = "+runner=ar_mtp", "model=qwen3_tts_0_6b", "model.weights=random", "task=bench"
    work = "bench.input_tokens=24", "bench.output_tokens=25", "bench.requests=1", "bench.warmup=0", "bench.repeats=1"
    for number, weights in enumerate(["model.dtype=float32", "model.quantize=int8"]):
        metrics = run_job(folder / str(number), *job, *work, weights, *overrides)
        yield f"one request of the 0.6B talker, `{weights}`", cost(metrics)


JOBS = {job.__name__: job for job in (memory, prompts, parquet, book, sentences)}


def measure(names: list[str], overrides: list[str]) -> Rows:
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            yield from JOBS[name](Path(scratch), overrides)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    print_table(["job", "result"], measure(args.only, args.overrides))
