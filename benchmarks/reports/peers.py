"""Benchmarks omnirun against qwen-tts, transformers and llama.cpp on the CPU, in turns. Writes a table and a plot."""

import argparse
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
from benchmarks.helpers.alternate import Side, Work, alternate, ratio, started
from omnirun import machine
from omnirun.compose import compose

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALKER = ["model=qwen3_tts_0_6b", "model.weights=random"]
DTYPE = str(machine.choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")  # an emulated one flatters us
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
            medians, limits = (
                {name: statistics.median(x) for name, x in times.items()},
                ceilings.median(samples[first:]),
            )
            best = min((name for name in times if not name.startswith("omnirun")), key=medians.__getitem__)
            rows = []
            for name, seconds in medians.items():
                maker, kind = name.split()
                codec = "float32" if kind == "float32" else "bfloat16"
                floor = figure(job, work, floors.seconds(job, work, kind, codec, limits)) if maker == "omnirun" else ""
                rows.append(Row(name, figure(job, work, seconds), floor, ratio(times[best], times[name])))
            print(f"{job}, {title}: {limits}", *rows, sep="\n  ", file=sys.stderr)
            yield f"{job}, {title}", rows


def plot(tables: dict[str, list[Row]], path: Path) -> None:
    picture = Figure(figsize=(13, 2.7 * len(tables) // 3), layout="constrained")
    for axes, (title, rows) in zip(picture.subplots(len(tables) // 3, 3).flat, tables.items(), strict=True):
        colours = ["#2a6fb0" if row.floor else "#9a9a9a" for row in rows]
        bars = axes.barh([row.side for row in rows], [row.speedup for row in rows], color=colours)
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.set(title=title, xticks=[], xmargin=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    picture.suptitle("Speed relative to the fastest peer")
    picture.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORK)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("outputs/peers"))
    args = parser.parse_args()
    samples: list[ceilings.Ceilings] = []
    tables = dict(item for job in ([args.only] if args.only else WORK) for item in measure(job, args.rounds, samples))
    lines = [
        f"{machine.processor()}, {torch.get_num_threads()} threads; {ceilings.median(samples)}.",
        f"torch {version('torch')}, transformers {version('transformers')}, {environments.QWEN_TTS}, "
        f"{environments.LLAMA_CPP}.\n",
        "| work | engine | measured | floor | against the fastest peer |\n|---|---|---|---|---|",
        *(
            f"| {t} | {r.side} | {r.figure} | {r.floor} | {r.speedup:.2f}x |"
            for t, rows in tables.items()
            for r in rows
        ),
    ]
    print(report := "\n".join(lines))
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "peers.md").write_text(report + "\n", encoding="utf-8")
    plot(tables, args.output / "peers.png")
    print(f"\nWrote peers.md and peers.png in {args.output}")


if __name__ == "__main__":
    main()
