"""Where does GPT-2 carry the name that it should say next? Each layer and position is patched in turn, in one batch.

    python examples/patching_heat_map.py

It writes patching.png, and needs matplotlib. Further arguments are overrides.
"""

import sys

import torch
from matplotlib.figure import Figure
from torch import Tensor

import omnirun
from omnirun import Request

CLEAN = "After John and Mary went to the store together, John gave a bottle to"
CORRUPTED = "After John and Mary went to the store together, Mary gave a bottle to"
LAYERS = range(12)


def main(*overrides: str) -> Tensor:
    # With blocks of one position, the patches share all that comes before them through the prefix cache.
    settings = "model.path=openai-community/gpt2", f"runner.steering.layers={list(LAYERS)}", "cache.block_size=1"
    with omnirun.load("ar", *settings, *overrides) as engine:
        [clean] = engine.generate([Request(text=CLEAN, max_tokens=0, export=["hidden.*"])])
        patches = [
            {"layer": layer, "op": "set", "positions": [position], "vector": vector}
            for layer in LAYERS
            for position, vector in enumerate(clean.tensors[f"hidden.{layer}"])
        ]
        results = engine.generate(
            Request(text=CORRUPTED, max_tokens=0, steer=[patch], export=["logits"], export_positions="last")
            for patch in patches
        )
        mary, john = engine.tokenize(" Mary John")
        tokens = [engine.detokenize([token_id]) for token_id in engine.tokenize(CORRUPTED)]

    logits = torch.cat([result.tensors["logits"] for result in results])
    leads = (logits[:, mary] - logits[:, john]).view(len(LAYERS), len(tokens))
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(leads, origin="lower"), label="logit of Mary, less that of John")
    axes.set_xticks(range(len(tokens)), tokens, rotation=90)
    axes.set_ylabel("layer whose input is patched")
    figure.savefig("patching.png")
    return leads


if __name__ == "__main__":
    main(*sys.argv[1:])
