"""Benchmarks omnirun against qwen-tts, transformers and llama.cpp on the CPU, in turns, as tables and a plot."""

import argparse
import re
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure

from benchmarks.helpers import ceilings, environments, floors
from benchmarks.helpers.alternate import Side, Work, against_fastest, alternate, started
from benchmarks.helpers.tables import print_table
from omnirun.config.compose import compose
from omnirun.system import machine

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALKER = ["model=qwen3_tts_0_6b", "model.weights=random"]
DTYPE = str(machine.choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")  # an emulated one flatters us
MODELS = {"speech": "Qwen3-TTS 0.6B", "text": "SmolLM2-135M"}
WORK = {
    "speech": {"one stream": Work(1, 24, 25), "8 streams": Work(8, 24, 25), "first audio": Work(1, 24, 1)},
    "text": {"one stream": Work(1, 16, 128), "32 streams": Work(32, 64, 64), "prefill": Work(32, 64, 1)},
}


@dataclass(frozen=True)
class Row:
    side: str
    figure: str
    floor: str
    speedup: float  # over the fastest peer


def sides(job: str) -> dict[str, Side]:
    if job == "speech":
        runner, model, dims = "ar_mtp", TALKER, compose(["+runner=ar_mtp", *TALKER])["model"]["dims"]
        found = {f"qwen-tts {DTYPE}": Side("makers_tts", {"dims": dims, "dtype": DTYPE}, environments.qwen_tts())}
    else:
        runner, model = "ar", [f"model.path={SMOLLM2}"]
        folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
        found = {f"transformers {DTYPE}": Side("hf_transformers", {"path": SMOLLM2, "dtype": DTYPE})}
        for kind in ("BF16" if DTYPE == "bfloat16" else "F16", "Q8_0"):
            found[f"llama.cpp {kind}"] = Side(
                "llama_native", {"folder": folder, "kind": kind}, environments.llama_cpp()
            )
    for kind in dict.fromkeys((DTYPE, "bfloat16", "int8", "int4")):
        choice = f"model.{'quantize' if kind.startswith('int') else 'dtype'}={kind}"
        overrides = [*model, choice, "device=cpu", "compile=inductor"]
        found[f"omnirun {kind}"] = Side("ours", {"runner": runner, "overrides": overrides})
    return found


def figure(job: str, work: Work, seconds: float) -> str:
    if job == "text":
        return f"{work.requests * max(work.output_tokens, work.input_tokens) / seconds:.0f} tokens/s"
    return work.as_speech(seconds)


def measure(job: str, rounds: int, samples: list[ceilings.Ceilings]) -> Iterator[tuple[str, list[Row]]]:
    probes = ceilings.Probes()
    with started(sides(job)) as workers:
        for title, work in WORK[job].items():
            first = len(samples)
            times = alternate(workers, work, rounds, before_each=lambda: samples.append(probes.measure()))
            medians = {name: statistics.median(seconds) for name, seconds in times.items()}
            limits = ceilings.median(samples[first:])
            peers = [name for name in times if not name.startswith("omnirun")]
            rows = []
            for name, seconds in medians.items():
                maker, kind = name.split()
                codec = "float32" if kind == "float32" else "bfloat16"
                floor = figure(job, work, floors.seconds(job, work, kind, codec, limits)) if maker == "omnirun" else ""
                floor = re.sub(r"RTF | [a-z].*", "", floor)  # the unit is that of the figure beside it
                rows.append(Row(name, figure(job, work, seconds), floor, against_fastest(times, peers, name)))
            print(f"{job}, {title}: {limits}", *rows, sep="\n  ", file=sys.stderr)
            yield title, rows


def plot(tables: dict[str, list[Row]], path: Path) -> None:
    num_jobs = len(tables) // 3
    picture = Figure(figsize=(11, 2.4 * num_jobs + 0.3), layout="constrained")
    for axes, (title, rows) in zip(picture.subplots(num_jobs, 3).flat, tables.items(), strict=True):
        colours = ["#2a6fb0" if row.floor else "#9a9a9a" for row in rows]
        bars = axes.barh([row.side for row in rows], [row.speedup for row in rows], color=colours)
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.set(xticks=[], xmargin=0.2)
        axes.set_title(title, fontsize="medium", loc="right")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    picture.suptitle(f"Speed relative to the fastest peer: {machine.processor()}, {torch.get_num_threads()} threads")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.savefig(path, dpi=90)


def cell(row: Row) -> str:
    return f"{row.figure}, **{row.speedup:.2f}x** (roofline {row.floor})" if row.floor else row.figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORK)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("outputs/peers.png"))
    args = parser.parse_args()
    samples: list[ceilings.Ceilings] = []
    tables = {}
    for job in [args.only] if args.only else WORK:
        columns = dict(measure(job, args.rounds, samples))
        rows = ([own[0].side, *map(cell, own)] for own in zip(*columns.values(), strict=True))
        print_table([MODELS[job], *columns], rows)
        tables |= {f"{MODELS[job]}, {title}": column for title, column in columns.items()}
    print(
        f"The peers are {environments.QWEN_TTS}, transformers=={version('transformers')} and {environments.LLAMA_CPP}."
    )
    print(f"The machine's limits: {ceilings.median(samples)}.")
    plot(tables, args.plot)


if __name__ == "__main__":
    main()
