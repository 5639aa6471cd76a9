"""A patching sweep: each layer's input at each position of a corrupted prompt is set to the clean prompt's.

Each library's sweep takes the two prompts, and gives the last position's logits, [layers, positions, vocab].
A peer runs so many layers' patches in one batch, and its head only at the last position.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.helpers.sides import Generate

Sweep = Callable[[list[int], list[int]], Tensor]
LAYERS = range(12)


def omnirun_sweep(path: str, overrides: list[str]) -> Sweep:
    import omnirun

    listed = f"runner.steering.layers={list(LAYERS)}"
    engine = omnirun.load("ar", f"model.path={path}", "model.dtype=float32", "device=cpu", listed, *overrides)

    def sweep(clean: list[int], corrupted: list[int]) -> Tensor:
        [source] = engine.generate([omnirun.Request(token_ids=clean, max_tokens=0, export=["hidden.*"])])
        results = engine.generate(
            omnirun.Request(
                token_ids=corrupted,
                max_tokens=0,
                export=["logits"],
                export_positions="last",
                steer=[{"layer": layer, "op": "set", "positions": [position], "vector": vector}],
            )
            for layer in LAYERS
            for position, vector in enumerate(source.tensors[f"hidden.{layer}"])
        )
        return torch.cat([result.tensors["logits"] for result in results]).view(len(LAYERS), len(clean), -1)

    return sweep


def nnsight_sweep(path: str, layers_in_a_batch: int) -> Sweep:
    import nnsight
    import transformers

    model = nnsight.NNsight(transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32))

    def sweep(clean: list[int], corrupted: list[int]) -> Tensor:
        sources = []
        with model.trace(torch.tensor([clean]), use_cache=False, logits_to_keep=1):
            for layer in LAYERS:
                sources.append(model.transformer.h[layer].input)
        logits = []
        for first in LAYERS[::layers_in_a_batch]:
            batch = torch.tensor([corrupted] * len(clean) * layers_in_a_batch)
            with model.trace(batch, use_cache=False, logits_to_keep=1):
                for number in range(layers_in_a_batch):
                    _patch(sources[first + number], number, model.transformer.h[first + number].input)
                logits.append(model.output.logits[:, -1])
        return torch.cat(logits).view(len(LAYERS), len(clean), -1)

    return sweep


def transformer_lens_sweep(path: str, layers_in_a_batch: int) -> Sweep:
    from transformer_lens import TransformerBridge

    model = TransformerBridge.boot_transformers(path, device="cpu", dtype=torch.float32)
    names = [f"blocks.{layer}.hook_in" for layer in LAYERS]

    def sweep(clean: list[int], corrupted: list[int]) -> Tensor:
        _, sources = model.run_with_cache(torch.tensor([clean]), names_filter=names)
        logits = []
        for first in LAYERS[::layers_in_a_batch]:
            batch = torch.tensor([corrupted] * len(clean) * layers_in_a_batch)
            own = names[first : first + layers_in_a_batch]
            hooks = [(name, functools.partial(_patch, sources[name], number)) for number, name in enumerate(own)]
            logits.append(model.run_with_hooks(batch, fwd_hooks=hooks, use_cache=False, logits_to_keep=1)[:, -1])
        return torch.cat(logits).view(len(LAYERS), len(clean), -1)

    return sweep


def _patch(source: Tensor, number: int, hidden: Tensor, hook: object = None) -> Tensor:
    """In the batch's group `number` of prompts, prompt `p` takes position `p` of `source` [1, positions, width]."""
    positions = torch.arange(source.shape[1])
    hidden[number * len(positions) + positions, positions] = source[0]
    return hidden


def load(library: str, saved: str, **settings: Any) -> Generate:
    """The latest sweep's logits of the first 64 tokens go to the file `saved`, so that the sides can be compared."""
    sweep = {"omnirun": omnirun_sweep, "nnsight": nnsight_sweep, "TransformerLens": transformer_lens_sweep}[library](
        **settings
    )

    @torch.no_grad()
    def generate(prompts: list[list[int]], count: int) -> list[int]:
        torch.save(sweep(*prompts)[..., :64].clone(), saved)
        return [0, 0]

    return generate
