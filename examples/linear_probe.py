"""Which layer knows whether a sentence is glad or sad? A job exports hidden states, and a linear probe reads them.

    python examples/linear_probe.py

moods.jsonl is model-written and model-labelled: each id begins with its label. Further arguments are overrides.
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

    results = omnirun.read_results("outputs/moods")
    labels = torch.tensor([1.0 if result.id.startswith("glad") else -1.0 for result in results])
    scores = {name: held_out_accuracy(torch.cat([x.tensors[name] for x in results]), labels) for name in LAYERS}
    for name, accuracy in scores.items():
        print(f"{name:10} {accuracy:.0%}")
    return scores


if __name__ == "__main__":
    main(*sys.argv[1:])
