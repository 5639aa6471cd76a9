"""Which layer knows whether a sentence is glad or sad? A job exports hidden states, and a linear probe reads them.

    python examples/linear_probe.py

moods.jsonl is model-written and model-labelled. Its `mood` column reaches each result as metadata.
Further arguments are overrides.
"""

import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor

import omnirun

LAYERS = "hidden.2", "hidden.10", "hidden.20", "hidden"


def held_out_accuracy(states: Tensor, labels: Tensor) -> float:
    """Ridge regression from [prompts, width] to signs [prompts], judged on each prompt when fitted without it."""
    states = (states - states.mean(0)) / states.std(0).clamp(min=1e-6)
    inverse = torch.linalg.inv(states @ states.T / states.shape[1] + 1 + torch.eye(len(states)))
    guesses = labels - inverse @ labels / inverse.diagonal()
    return (guesses.sign() == labels).float().mean().item()


def main(*overrides: str) -> dict[str, float]:
    job = "+runner=ar", f"input={Path(__file__).with_name('moods.jsonl')}", "output=outputs/moods", *overrides
    export = f"request.export=[{','.join(LAYERS)}]", "request.export_positions=last"
    subprocess.run(
        [sys.executable, "-m", "omnirun", *job, *export, "request.raw=true", "request.max_tokens=0"], check=True
    )

    scores = {}
    for name in LAYERS:
        matrix = omnirun.read_matrix("outputs/moods", name)
        labels = torch.tensor([1.0 if row["mood"] == "glad" else -1.0 for row in matrix.metadata])
        scores[name] = held_out_accuracy(matrix.values, labels)
    for name, accuracy in scores.items():
        print(f"{name:10} {accuracy:.0%}")
    return scores


if __name__ == "__main__":
    main(*sys.argv[1:])
