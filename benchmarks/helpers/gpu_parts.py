"""The parts of the GPU report, on a speech model with random weights. Each prints its figures as it gets them."""

import argparse
import contextlib
import dataclasses
import logging
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import NamedTuple

import torch

import omnirun
from benchmarks.helpers import floors
from benchmarks.helpers.alternate import RefusedError, Side, Work, Worker, alternate
from benchmarks.helpers.ceilings import Ceilings
from omnirun.config.compose import compose
from omnirun.kernels.products import MAX_FUSED_ROWS
from omnirun.system import machine

INPUT_TOKENS = 24
CHECKED = "scheduler.max_batch=4", "scheduler.max_step_tokens=64", "model.max_len=128"
FLOAT32 = "model.dtype=float32", "compile=eager"
FUSED, UNFUSED = "compile.fused_products=true", "compile.fused_products=false"


class Difference(NamedTuple):
    """Errors are relative, in the Euclidean norm. The prompt's states do not depend on what is sampled."""

    prompt_states: float
    frames_alike: float  # a share, counting up to each request's first different code
    audio: float  # of those frames

    def __str__(self) -> str:
        return f"prompt states {self.prompt_states:.1e}, frames alike {self.frames_alike:.0%}, audio {self.audio:.1e}"


def speak(*overrides: str) -> list[omnirun.Result]:
    """Of different lengths, so that the batch shrinks through its buckets."""
    fields = {"ignore_eos": True, "export": ["hidden", "codes"]}
    requests = [omnirun.Request(token_ids=list(range(n, 5 * n)), max_tokens=n, seed=n, **fields) for n in (7, 5, 3, 2)]
    with omnirun.load("ar_mtp", *CHECKED, *overrides) as engine:
        results = engine.generate(requests)
    if errors := [result.error for result in results if result.error]:
        sys.exit(errors[0])
    return results


def difference(results: list[omnirun.Result], expected: list[omnirun.Result]) -> Difference:
    states, audio, alike = [], [], 0
    for pair in zip(results, expected, strict=True):
        ours, right = (result.tensors["codes"] for result in pair)
        alike += (frames := int((ours == right).all(1).cumprod(0).sum()))
        states.append(torch.stack([x.tensors["hidden"][: 1 - len(right)] for x in pair]))
        audio.append(torch.stack([torch.from_numpy(x.audio).view(len(right), -1)[:frames] for x in pair]))

    def error(pairs: list[torch.Tensor]) -> float:
        ours, right = torch.cat(pairs, 1)
        return float((ours - right).norm() / right.norm())

    return Difference(error(states), alike / sum(len(x.token_ids) for x in expected), error(audio))


def report_machine(args: argparse.Namespace, device: torch.device) -> bool:
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "A rehearsal on the CPU")
    packages = (f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(machine.processor(), f"Python {platform.python_version()}", *packages, sep=", ")
    return True


def parity(args: argparse.Namespace, device: torch.device) -> bool:
    """In float32 the codes must be the CPU's. In 16 bits, our kernels may be twice as far from it as PyTorch's."""
    exact = speak(*args.overrides, *FLOAT32, "device=cpu")
    kernels = "compile.cpu_kernels=true", "compile.gpu_kernels=true", "compile.cuda_graphs=true"
    full, fused = (difference(speak(*args.overrides, *FLOAT32, *kernels, key), exact) for key in (UNFUSED, FUSED))
    print("float32, our kernels and graphs:", full)
    print("the same, with fused products:", fused)
    print("default dtype, compile=eager:", eager := difference(speak(*args.overrides, "compile=eager"), exact))
    print("default dtype, compiled:", ours := difference(speak("compile=inductor", *args.overrides), exact))
    close = all(x.frames_alike == 1 and x.prompt_states < 1e-4 and x.audio < 1e-3 for x in (full, fused))
    distorted = ours.audio > max(2 * eager.audio, 1e-3)  # unknown, and so false, if either has no frame alike
    return close and not distorted and ours.prompt_states < max(2 * eager.prompt_states, 1e-4)


def graphs(args: argparse.Namespace, device: torch.device) -> bool:
    """Both sides pad alike and launch the same kernels, so no bit may differ."""
    alike = "runner.capture.buckets=[1,2,4,16]", "runner.input_batch.context_buckets=[128]"
    common = "compile=inductor", *args.overrides, *alike, "runner.input_batch.short_span=9999"
    found = difference(*(speak(*common, f"compile.cuda_graphs={on}") for on in ("true", "false")))
    print("replayed against launched one by one:", found)
    return found == (0, 1, 0)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    def best_s(run: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(5):
            started = time.perf_counter()
            results = [run() for _ in range(4)]
            results[-1].flatten()[0].item()  # waits for the device
            times.append((time.perf_counter() - started) / len(results))
        return min(times)

    data, side = torch.ones(2**29, device=device), 8192 if device.type == "cuda" else 1024
    halves, square = data.chunk(2), torch.randn(side, side, device=device).to(dtype)
    quickest = min(best_s(data.sum), best_s(lambda: halves[0].copy_(halves[1])))
    return Ceilings(data.nbytes / quickest, {kind(dtype): side**3 / best_s(lambda: square @ square)}, of_cpu=False)


def kind(dtype: torch.dtype) -> str:
    return "float32" if dtype == torch.float32 else "bfloat16"  # float16 has the same bytes


def speed(args: argparse.Namespace, device: torch.device) -> bool:
    model = compose(["+runner=ar_mtp", *args.overrides])["model"]
    limits = measure_ceilings(device, dtype := machine.choose_dtype(model["dtype"], device))
    torch.cuda.empty_cache()
    print(f"{dtype}: {limits.bytes_per_s / 1e9:,.0f} GB/s, {2e-9 * limits.products_per_s[kind(dtype)]:,.0f} GFLOP/s")
    works = [Work(1, INPUT_TOKENS, 1), *(Work(count, INPUT_TOKENS, args.frames) for count in sorted(args.streams))]
    default = ["compile=inductor", *args.overrides]

    # One engine runs at a time, since the state of 512 streams takes 11 GB.
    ours = {}
    for work, seconds in timed(default, works, rounds=5):
        ours[work] = seconds
        line = f"{title(work)}: omnirun {work.as_speech(seconds)}"
        if talker := floors.TALKERS.get(model["path"]):
            line += f"; floor {work.as_speech(floors.speech(work, kind(dtype), kind(dtype), limits, talker))}"
        print(line)
    opposite, key = ("unfused products", UNFUSED) if machine.overlaps_kernels(device) else ("fused products", FUSED)
    others = {
        opposite: ([*default, key], [work for work in ours if work.requests <= MAX_FUSED_ROWS], 5),
        "eager": ([*args.overrides, "compile=eager"], list(ours), 1),
    }
    for name, (overrides, same_works, rounds) in others.items():
        for work, seconds in timed(overrides, same_works, rounds):
            against = f"; omnirun is {seconds / ours[work]:.2f}x {name}" if work in ours else ""
            print(f"{title(work)}: {name} {work.as_speech(seconds)}{against}")
    return True


def title(work: Work) -> str:
    return "first audio" if work.output_tokens == 1 else f"{work.requests} at once"


def timed(overrides: list[str], works: list[Work], rounds: int) -> Iterator[tuple[Work, float]]:
    """The seconds that one engine takes for each work. Those with more streams than the card holds get fewer."""
    worker, most = largest_engine(overrides, works)
    with contextlib.closing(worker):
        for work in dict.fromkeys(dataclasses.replace(work, requests=min(work.requests, most)) for work in works):
            warm_up = dataclasses.replace(work, output_tokens=min(work.output_tokens, 17))
            times = alternate({"engine": worker}, work, rounds, warm_up=warm_up)
            yield work, statistics.median(times["engine"])


def largest_engine(overrides: list[str], works: list[Work]) -> tuple[Worker, int]:
    """Returns an engine, and the streams that it has room for. They are halved until they fit."""
    streams = max(work.requests for work in works)
    positions = INPUT_TOKENS + max(work.output_tokens for work in works) + 32
    while True:
        sizes = [f"scheduler.max_batch={streams}", f"cache.num_blocks={streams * -(-positions // 16)}"]
        sizes += ["scheduler.max_step_tokens=1024", f"model.max_len={max(positions, 512)}"]
        try:
            return Worker(Side("ours", {"runner": "ar_mtp", "overrides": sizes + overrides})), streams
        except RefusedError as error:
            if streams == 1 or not re.search("memory|MiB", str(error)):
                raise
        print(f"{streams} streams do not fit in memory")
        streams //= 2


def main() -> int:
    parts = {"machine": report_machine, "parity": parity, "graphs": graphs, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--streams", nargs="+", type=int, required=True)
    parser.add_argument("--frames", type=int, required=True)
    args = parser.parse_intermixed_args()
    args.overrides = ["device=cuda", "model.weights=random", *args.overrides]
    device = machine.choose_device(compose(["+runner=ar_mtp", *args.overrides])["device"])
    replaced: list[logging.LogRecord] = []  # kernels that failed their check
    logging.getLogger("omnirun.kernels.gpu.choice").addFilter(lambda record: replaced.append(record) or True)
    return int(not parts[args.part](args, device) or bool(replaced))


if __name__ == "__main__":
    sys.exit(main())
