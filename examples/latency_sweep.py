"""Plots the wait for first audio against throughput, as more requests run at once. It needs matplotlib.

    python examples/latency_sweep.py

Further arguments are overrides.
"""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

FOLDER = Path("outputs/latency")


def main(*overrides: str, concurrency: str = "1,4,16") -> Figure:
    sweep = "-m", "+runner=ar_mtp", "task=bench", f"bench.concurrency={concurrency}", f"output={FOLDER}", *overrides
    subprocess.run([sys.executable, "-m", "omnirun", *sweep], check=True)

    runs = [point["metrics"] for point in json.loads((FOLDER / "sweep.json").read_text())]
    points = [(run["audio_s"] / run["wall_s"], run["first_output_ms"]["p50"]) for run in runs]
    axes = (figure := Figure(layout="constrained")).subplots()
    axes.plot(*zip(*points, strict=True), marker="o")
    for run, point in zip(runs, points, strict=True):
        axes.annotate(f"{run['bench']['concurrency']} at once", point, (-6, 6), textcoords="offset points", ha="right")
    axes.set(xlabel="seconds of audio a second", ylabel="median wait for first audio, ms", xlim=0, ylim=0)
    figure.savefig(FOLDER / "latency.png")
    print(f"Wrote {FOLDER / 'latency.png'}")
    return figure


if __name__ == "__main__":
    main(*sys.argv[1:])
