"""Benchmarks a model of Qwen3.5-0.8B's published dimensions against transformers and its memory floor, on the CPU."""

import argparse
import functools
import statistics
import tempfile
import time

import torch
import transformers
from transformers.initialization import no_init_weights

import omnirun
from benchmarks.helpers.alternate import in_turns, ratio
from benchmarks.helpers.ceilings import Probes
from benchmarks.helpers.tables import print_table
from omnirun.models.loading.weights import RandomWeights
from omnirun.system import machine

CONFIG = transformers.Qwen3_5TextConfig(
    vocab_size=248_320,
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 6,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    max_position_embeddings=262_144,
    tie_word_embeddings=True,
    dtype="bfloat16",
)
SHORT, PROMPT, FAR = 16, 512, 4000  # positions
STEPS = 16


class Peer:
    """transformers, on the same random weights."""

    def __init__(self, dtype: torch.dtype) -> None:
        with no_init_weights():
            self.model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=dtype).eval()
        self.model.tie_weights()
        weights = RandomWeights()
        for name, parameter in self.model.named_parameters():
            parameter.data = weights.take(name, tuple(parameter.shape)).to(parameter.dtype)

    @torch.inference_mode()
    def generate(self, prompt: list[int], count: int) -> None:
        ids = torch.tensor([prompt])
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)


class Ours:
    def __init__(self, folder: str) -> None:
        settings = f"model.path={folder}", "model.weights=random", "device=cpu", "compile=inductor"
        self._engine = omnirun.load("ar", *settings, "scheduler.max_batch=1")

    def generate(self, prompt: list[int], count: int) -> None:
        request = omnirun.Request(token_ids=prompt, max_tokens=count, temperature=0, ignore_eos=True)
        [result] = self._engine.generate([request])
        assert len(result.token_ids) == count, result.error


def new_prompt(length: int) -> list[int]:
    return torch.randint(256, (length,)).tolist()


def seconds(side: Peer | Ours, prompt: list[int], count: int) -> float:
    started = time.perf_counter()
    side.generate(prompt, count)
    return time.perf_counter() - started


def step_seconds(side: Peer | Ours, prompt: list[int]) -> float:
    """A decode step's. The time to the first token is taken off, and both runs have the same hits."""
    return (seconds(side, prompt, 1 + STEPS) - seconds(side, prompt, 1)) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    dtype = machine.choose_dtype("auto", torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        CONFIG.save_pretrained(folder)
        ours = Ours(folder)
    peer = Peer(dtype)
    probes = Probes()
    weight_bytes = 2 * sum(x.numel() for x in peer.model.parameters())  # Float32 runs on weights of two bytes too.
    short, far = new_prompt(SHORT), new_prompt(FAR)
    ours.generate(far, 1)
    for side in ours, peer:
        side.generate(short, 2)

    runs = {
        "peer": functools.partial(step_seconds, peer, short),
        "floor": lambda: weight_bytes / probes.measure().bytes_per_s,
        "ours": functools.partial(step_seconds, ours, short),
        "far": functools.partial(step_seconds, ours, far),
        "our prefill": lambda: seconds(ours, new_prompt(PROMPT), 1),
        "peer's prefill": lambda: seconds(peer, new_prompt(PROMPT), 1),
    }
    times = in_turns(runs, args.rounds)
    comparisons = [
        ("one stream", 1, "ours", "transformers", "peer"),
        ("one stream", 1, "ours", "the time to read its weights", "floor"),
        (f"one stream at position {FAR:,}", 1, "far", f"omnirun at position {SHORT}", "ours"),
        (f"a prompt of {PROMPT} tokens", PROMPT, "our prefill", "transformers", "peer's prefill"),
    ]
    rows = []
    for work, tokens, own, against, other in comparisons:
        own_speed, other_speed = (f"{tokens / statistics.median(times[name]):,.1f}" for name in (own, other))
        rows.append((work, own_speed, against, other_speed, f"**{ratio(times[other], times[own]):.2f}x**"))
    name = str(dtype).removeprefix("torch.")
    print_table([f"Qwen3.5-0.8B in {name}", "tokens/s", "against", "its tokens/s", "speed"], rows)


if __name__ == "__main__":
    main()
