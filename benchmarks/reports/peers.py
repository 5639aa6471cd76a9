"""Benchmarks omnirun against the fastest engines that PyPI has, on the CPU, in turns, as tables and a plot."""

import argparse
import dataclasses
import functools
import json
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure

from benchmarks.helpers import ceilings, environments, floors
from benchmarks.helpers.alternate import Side, Work, Worker, in_turns, ratio, started
from benchmarks.helpers.paths import ROOT
from benchmarks.helpers.tables import print_table
from omnirun.config.compose import compose
from omnirun.system import machine

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALKER = ["model=qwen3_tts_0_6b", "model.weights=random"]
# No peer has drafts, and random tokens or weights would flatter ours.
NO_DRAFTS = {"speech": "runner.speculation.head_drafts=0", "text": "runner.drafter.max_tokens=0"}
NO_REUSE = "cache.prefix=false"  # No peer keeps prefixes either, so each round has the memory of the last.
DTYPE = str(machine.choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")  # an emulated one flatters us
MODELS = {"speech": "Qwen3-TTS 0.6B", "text": "SmolLM2-135M"}
PACKAGES = {
    "speech": {"qwen-tts": environments.QWEN_TTS, "qwentts.cpp": environments.QWENTTS_CPP},
    "text": {
        "transformers": f"transformers=={version('transformers')}",
        "llama.cpp": environments.LLAMA_CPP,
        "ik_llama.cpp": environments.IK_LLAMA_CPP,
        "OpenVINO": environments.OPENVINO,
    },
}
WORK = {
    "speech": {"one stream": Work(1, 24, 25), "8 streams": Work(8, 24, 25), "first audio": Work(1, 24, 1)},
    "text": {
        "one stream": Work(1, 16, 128),
        "32 streams": Work(32, 64, 64),
        "prefill 32 x 64": Work(32, 64, 1),
        "prefill 1 x 4,096": Work(1, 4096, 1),
    },
}
# By the bits of a weight. Both checkpoints have 16, whatever type an engine computes in.
OURS = {16: DTYPE, 8: "int8", 4: "int4"}
GGML = {16: "BF16" if DTYPE == "bfloat16" else "F16", 8: "Q8_0", 4: "Q4_0"}
OPENVINO = {16: "fp16", 8: "int8"}
# A peer runs only the first round if it takes so many times as long as another peer, or as omnirun.
FAR_BEHIND_A_PEER, FAR_BEHIND_US = 1.4, 2.5
LATEST = ROOT / "outputs" / "peers.json"  # each model's last results, so that separate runs make one plot


class Row(NamedTuple):
    side: str
    figure: str
    floor: str
    speedup: float  # over the fastest peer of the same precision


class Peer(NamedTuple):
    name: str
    module: str  # in sides/
    settings: dict[str, Any]
    install: Callable[[], str] = lambda: sys.executable  # returns its Python


Tables = dict[str, dict[str, list[Row]]]  # by model, and then by work


def speech_peers(bits: int) -> Iterator[Peer]:
    dims = compose(["+runner=ar_mtp", *TALKER])["model"]["dims"]
    if bits == 16:
        yield Peer(f"qwen-tts {DTYPE}", "makers_tts", {"dims": dims, "dtype": DTYPE}, environments.qwen_tts)
    kind = GGML[bits].replace("BF16", "F16")  # It is built for AVX2, which has no bfloat16.
    yield Peer(f"qwentts.cpp {kind}", "qwentts_native", {"dims": dims, "kind": kind}, environments.qwentts_cpp)


def text_peers(bits: int) -> Iterator[Peer]:
    folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    if bits == 16:
        yield Peer(f"transformers {DTYPE}", "hf_transformers", {"path": SMOLLM2, "dtype": DTYPE})
    for name, requirement in ("llama.cpp", environments.LLAMA_CPP), ("ik_llama.cpp", environments.IK_LLAMA_CPP):
        settings = {"folder": folder, "kind": GGML[bits], "is_fork": name != "llama.cpp"}
        yield Peer(f"{name} {GGML[bits]}", "llama_native", settings, functools.partial(environments.llama, requirement))
    if bits in OPENVINO:
        for attention in "paged", "SDPA":
            settings = {"folder": folder, "weights": OPENVINO[bits], "paged": attention == "paged"}
            yield Peer(f"OpenVINO {bits}-bit, {attention}", "openvino_llm", settings, environments.openvino)


def sides(job: str, bits: int, without: list[str]) -> dict[str, Side]:
    """Ours comes last."""
    peers = speech_peers(bits) if job == "speech" else text_peers(bits)
    runner, model = ("ar_mtp", TALKER) if job == "speech" else ("ar", [f"model.path={SMOLLM2}"])
    choice = f"model.{'dtype' if bits == 16 else 'quantize'}={OURS[bits]}"
    overrides = [*model, choice, "device=cpu", "compile=inductor", NO_DRAFTS[job], NO_REUSE]
    ours = Side("ours", {"runner": runner, "overrides": overrides})
    chosen = [peer for peer in peers if peer.name.split()[0] not in without]
    if not chosen:
        sys.exit(f"--without leaves no peer for {job} at {bits} bits. Choose other --bits.")
    theirs = {peer.name: Side(peer.module, peer.settings, peer.install()) for peer in chosen}
    return theirs | {f"omnirun {OURS[bits]}": ours}


def race(workers: dict[str, Worker], work: Work, rounds: int) -> dict[str, list[float]]:
    """Each side's seconds in each round that it ran. The warm-up has the work's shapes, but few steps."""
    warm_up = dataclasses.replace(work, output_tokens=min(work.output_tokens, 2))
    for worker in workers.values():
        worker.seconds(warm_up)
    runs = {name: functools.partial(worker.seconds, work) for name, worker in workers.items()}
    times = in_turns(runs, 1)
    *peers, ours = times
    limit = min(FAR_BEHIND_A_PEER * min(times[peer][0] for peer in peers), FAR_BEHIND_US * times[ours][0])
    contenders = {name: runs[name] for name in reversed(runs) if name == ours or times[name][0] < limit}
    for name, seconds in in_turns(contenders, rounds - 1).items():
        times[name] += seconds
    return times


def floor_s(job: str, work: Work, kind: str, limits: ceilings.Ceilings) -> float:
    if job == "speech":
        return floors.speech(work, kind, "float32" if kind == "float32" else "int16", limits)
    return floors.text(work, kind, limits, floors.Weights.of(compose(["+runner=ar"])["model"]["dims"]["config"]))


def measure(job: str, bits: int, args: argparse.Namespace, probes: ceilings.Probes) -> Iterator[tuple[str, list[Row]]]:
    with started(sides(job, bits, args.without)) as workers:
        for title, work in WORK[job].items():
            figure = work.as_speech if job == "speech" else work.as_text
            times = race(workers, work, args.rounds)
            *peers, ours = times
            medians = {name: statistics.median(seconds) for name, seconds in times.items()}
            rows = [
                Row(name, figure(medians[name]), "", min(map(medians.get, peers)) / medians[name]) for name in peers
            ]
            floor = figure(floor_s(job, work, OURS[bits], probes.steady()))
            floor = re.sub(r"RTF | [a-z].*", "", floor)  # the unit is that of the figure beside it
            most = max(len(times[name]) for name in peers)
            speedup = min(ratio(times[name], times[ours][:most]) for name in peers if len(times[name]) == most)
            rows.append(Row(ours, figure(medians[ours]), floor, speedup))
            print(f"{job}, {title}", *rows, sep="\n  ", file=sys.stderr)
            yield title, rows


def best_back_ends(rows: list[Row]) -> list[Row]:
    """Of the sides whose names differ only after a comma, the fastest."""
    best: dict[str, Row] = {}
    for row in rows:
        name = row.side.partition(",")[0]
        if name not in best or row.speedup > best[name].speedup:
            best[name] = row._replace(side=name)
    return list(best.values())


def with_earlier_runs(tables: Tables) -> Tables:
    """Saves these tables, and adds the last one of any model that they lack."""
    saved = json.loads(LATEST.read_text()) if LATEST.exists() else {}
    saved |= tables
    LATEST.parent.mkdir(exist_ok=True)
    LATEST.write_text(json.dumps(saved))
    models = [model for model in MODELS.values() if model in saved]
    return {model: {title: [Row(*row) for row in rows] for title, rows in saved[model].items()} for model in models}


def relative_speeds(rows: list[Row]) -> list[float]:
    """Each side's speed over that of the fastest peer of any precision, from the figures as they are printed."""
    values = [float(re.sub(r"[^\d.]", "", row.figure)) for row in rows]
    speeds = [value if row.figure.endswith("/s") else 1 / value for row, value in zip(rows, values, strict=True)]
    fastest_peer = max(speed for row, speed in zip(rows, speeds, strict=True) if not row.floor)
    return [speed / fastest_peer for speed in speeds]


def plot(tables: Tables, path: Path) -> None:
    heights = [len(next(iter(columns.values()))) for columns in tables.values()]
    picture = Figure(figsize=(11, 0.22 * sum(heights) + 1.4), layout="constrained")
    shape = len(tables), max(map(len, tables.values()))
    grid = picture.subplots(*shape, sharex=True, sharey="row", squeeze=False, height_ratios=heights)
    for panels, (model, columns) in zip(grid, tables.items(), strict=True):
        for axes in panels[len(columns) :]:
            axes.remove()
        for axes, (title, rows) in zip(panels, columns.items(), strict=False):
            colours = ["#2a6fb0" if row.floor else "#9a9a9a" for row in rows]
            bars = axes.barh([row.side for row in rows], relative_speeds(rows), color=colours)
            axes.bar_label(bars, fmt="%.1fx", padding=3)
            axes.set(xticks=[], xmargin=0.25, ylim=(len(rows) - 0.4, -0.6))
            axes.set_title(f"{model}, {title}", fontsize="small", loc="left")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    where = f"{machine.processor()}, {torch.get_num_threads()} threads"
    picture.suptitle(f"Speed relative to the fastest peer of any precision: {where}")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.savefig(path, dpi=90)


def cell(row: Row) -> str:
    return f"{row.figure}, **{row.speedup:.2f}x** (roofline {row.floor})" if row.floor else row.figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--bits", nargs="+", type=int, choices=OURS, default=list(OURS))
    parser.add_argument("--without", nargs="+", choices=[*PACKAGES["speech"], *PACKAGES["text"]], default=[])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("outputs/peers.png"))
    args = parser.parse_args()
    probes = ceilings.Probes()
    tables = {}
    for job in args.only:
        columns = tables[MODELS[job]] = {title: [] for title in WORK[job]}
        for bits in args.bits:
            for title, rows in measure(job, bits, args, probes):
                columns[title] += best_back_ends(rows)
        rows = ([own[0].side, *map(cell, own)] for own in zip(*columns.values(), strict=True))
        print_table([MODELS[job], *columns], rows)
        packages = [package for name, package in PACKAGES[job].items() if name not in args.without]
        print(f"The peers' packages are {', '.join(packages)}.")
    print(f"The machine's limits: {probes.steady()}.")
    plot(with_earlier_runs(tables), args.plot)


if __name__ == "__main__":
    main()
