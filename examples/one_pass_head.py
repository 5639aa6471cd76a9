"""An MTP head of your own: it guesses a frame's other codebooks in one pass, where the model's own takes fifteen.

    python examples/one_pass_head.py head.safetensors
    PYTHONPATH=examples omnirun +runner=ar_mtp runner.mtp_head._target_=one_pass_head.OnePassHead \
        +runner.mtp_head.weights=head.safetensors

The first command fits it to the model's own head, by least squares on exported hidden states and codes.
"""

import random
import sys

import attrs
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import omnirun
from omnirun.parts import RunnerContext

WORDS = "the quick brown fox jumps over a lazy dog while five boxing wizards watch with great joy".split()  # noqa: SIM905


class OnePassHead:
    @attrs.frozen(kw_only=True)
    class Config:
        weights: str

    def __init__(self, config: Config, context: RunnerContext) -> None:
        # It is copied, since what load_file returns changes when the file does.
        weights = load_file(config.weights)["weights"]  # [width, codebooks - 1, codes]
        self.weights = weights.to(context.device, copy=True)

    def admit(self, slot: int, request: object) -> None:
        """It is greedy, so it keeps nothing for a request."""

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        others = torch.einsum("bw,wqc->bqc", hidden.float(), self.weights).argmax(2)
        return torch.cat([first[:, None], others], 1)


def frames(engine: omnirun.Engine, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Each frame's hidden state [frames, width], and its other codebooks [frames, codebooks - 1]."""
    rng = random.Random(seed)
    texts = [" ".join(rng.choices(WORDS, k=8)) for _ in range(count)]
    results = engine.generate(omnirun.Request(text=text, temperature=0, export=["hidden", "codes"]) for text in texts)
    hidden, codes = [], []
    for result in results:  # a position's state gives the next token, so the last states go with the tokens
        codes.append(result.tensors["codes"][:, 1:])
        hidden.append(result.tensors["hidden"][-len(result.token_ids) :][: len(codes[-1])])
    return torch.cat(hidden), torch.cat(codes)


def main(path: str, *overrides: str) -> float:
    with omnirun.load("ar_mtp", *overrides) as engine:
        (hidden, codes), (new_hidden, new_codes) = frames(engine, 48, seed=0), frames(engine, 8, seed=1)
    wanted = torch.nn.functional.one_hot(codes).float()
    weights = torch.linalg.solve(hidden.T @ hidden + torch.eye(hidden.shape[1]), hidden.T @ wanted.flatten(1))
    weights = weights.unflatten(1, wanted.shape[1:]).contiguous()
    save_file({"weights": weights}, path)
    agreement = (torch.einsum("bw,wqc->bqc", new_hidden, weights).argmax(2) == new_codes).float().mean().item()
    print(f"On new text, it picks {agreement:.0%} of the codes that the model's own head picks.")
    return agreement


if __name__ == "__main__":
    main(*sys.argv[1:])
