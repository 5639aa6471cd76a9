"""What exports, drafts, streaming, long queues and Python cost or save. Ratios are medians of interleaved pairs."""

import argparse
import functools
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

import omnirun
from benchmarks.helpers.alternate import ratio
from benchmarks.helpers.tables import print_table
from omnirun import Request
from omnirun.api import routing
from omnirun.api.assemble import assemble
from omnirun.config.compose import compose
from omnirun.engine.startup.config import EngineConfig
from omnirun.engine.step.protocols import Submission

# So small that the engine's own work is most of the time.
TINY = [
    "model.weights=random",
    *(f"model.dims.config.{key}" for key in ("num_hidden_layers=1", "vocab_size=512", "intermediate_size=64")),
]
PASSAGE = (
    "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years. He cleaned the lens, trimmed "
    "the wick and wound the clockwork that turned the lamp. Then he wrote the weather in his book and sat by the "
    "window, where he could see the fishing boats come home one by one. On stormy nights he did not sleep at all, and "
    "in the morning his daughter brought him bread and coffee from the village."
)


def paired(first: Callable[[], object], second: Callable[[], object], rounds: int) -> float:
    """The first's time over the second's. One pair is not counted, and every other pair runs in reverse."""
    times: dict[Callable[[], object], list[float]] = {first: [], second: []}
    for number in range(rounds + 1):
        for run in reversed(times) if number % 2 else times:
            started = time.perf_counter()
            run()
            times[run].append(time.perf_counter() - started)
    return ratio(times[first][1:], times[second][1:])


def timed(function: Callable[..., object], spent: list[float]) -> Callable[..., object]:
    def run(*arguments: object) -> object:
        started = time.perf_counter()
        result = function(*arguments)
        spent.append(time.perf_counter() - started)
        return result

    return run


def prompts(count: int, length: int, **fields: object) -> Iterator[Request]:
    rng = random.Random(count)
    return (Request(token_ids=rng.choices(range(256), k=length), ignore_eos=True, **fields) for _ in range(count))


def export(rounds: int) -> Iterator[tuple[str, str]]:
    with omnirun.load("ar", "cache.prefix=false") as engine:
        for count, names in ((1, ["hidden"]), (8, ["hidden"]), (8, ["hidden", "hidden.0", "hidden.15"])):
            cost = paired(
                lambda count=count, names=names: engine.generate(prompts(count, 64, max_tokens=32, export=names)),
                lambda count=count: engine.generate(prompts(count, 64, max_tokens=32)),
                rounds,
            )
            yield f"exporting {', '.join(names)}, {count} at once", f"{cost:.2f}x the time"


def drafts(rounds: int) -> Iterator[tuple[str, str]]:
    plain, drafting = (omnirun.load("ar", "cache.prefix=false", f"runner.drafter.max_tokens={n}") for n in (0, 5))
    copy = Request(text=f"Repeat this text exactly, word for word:\n\n{PASSAGE}", max_tokens=80)
    for name, request in {
        "copying a passage": copy,
        "answering a question": attrs.evolve(copy, text="Why is the sky blue?"),
    }.items():
        [before], [after] = plain.generate([request]), drafting.generate([request])
        gain = paired(lambda r=request: plain.generate([r]), lambda r=request: drafting.generate([r]), rounds)
        gain *= len(after.token_ids) / len(before.token_ids)
        same = "the same" if before.token_ids == after.token_ids else "other"
        yield f"drafts of 5 tokens, {name}", f"{gain:.2f}x the speed, with {same} {len(after.token_ids)} tokens"


def streaming(rounds: int) -> Iterator[tuple[str, str]]:
    with omnirun.load("ar", "cache.prefix=false") as engine:
        [request] = prompts(1, 16, max_tokens=64)
        cost = paired(lambda: list(engine.stream(request)), lambda: engine.generate([request]), rounds)
        yield "`stream` against `generate`", f"{cost:.2f}x the time"


def planning(rounds: int) -> Iterator[tuple[str, str]]:
    loop = assemble(EngineConfig.from_tree(compose(["+runner=ar", *TINY, "scheduler.max_batch=256"]))).loop
    spent: list[float] = []
    loop.scheduler.schedule = timed(loop.scheduler.schedule, spent)
    loop.runner.prepare = timed(loop.runner.prepare, spent)
    for length in range(16, 32):  # some request crosses a block's border in every step
        for request in prompts(16, length, max_tokens=64 * rounds):
            loop.add(Submission(request=routing.prepare(loop.input_processor, request, ""), deliver=bool))
    for _ in range(32 + 16 * rounds):
        loop.step()
    assert loop.scheduler.num_running == 256
    steps = [1e3 * (a + b) for a, b in zip(spent[64::2], spent[65::2], strict=True)]
    yield "scheduling and input preparation, 256 requests", f"{statistics.median(steps):.2f} ms a step"


def queue(rounds: int) -> Iterator[tuple[str, str]]:
    with omnirun.load("ar", *TINY, "cache.prefix=false") as engine:
        long, short = (lambda n=n: engine.generate(prompts(n, 20, max_tokens=2)) for n in (10_000, 1_000))
        yield "10,000 requests queued at once, against 1,000", f"{paired(long, short, rounds):.1f}x the time"


def memory(rounds: int) -> Iterator[tuple[str, str]]:
    with omnirun.load("ar", *TINY, "cache.prefix_mb=1") as engine:
        sizes = []
        for number, _ in enumerate(engine.generate_iter(prompts(12_000, 20, max_tokens=2, export=["hidden"])), 1):
            if number % 2_000 == 0:
                gc.collect()
                sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) / 256)
        yield "resident memory, from request 2,000 to 12,000", f"{min(sizes):.1f} to {max(sizes):.1f} MB"


def frames(rounds: int) -> Iterator[tuple[str, str]]:
    talker = "model=qwen3_tts_0_6b", "model.weights=random", "model.quantize=int8", "cache.prefix=false"
    with omnirun.load("ar_mtp", *talker, "device=cpu", "compile=inductor") as engine:
        [request], firsts, laters = prompts(1, 24, max_tokens=26), [], []
        for _ in range(rounds):
            started = time.perf_counter()
            arrivals = [time.perf_counter() for _ in engine.stream(request)]
            firsts.append(arrivals[0] - started)
            laters.append((arrivals[-1] - arrivals[0]) / 25)
        first_ms = 1e3 * statistics.median(firsts)
        yield "0.6B talker: first audio", f"{first_ms:.0f} ms, the time of {ratio(firsts, laters):.1f} later frames"


def handoff(rounds: int) -> Iterator[tuple[str, str]]:
    """The pipeline against its two models by themselves, one after the other."""
    omni, thinker, talker = (omnirun.load(runner, "cache.prefix=false") for runner in ("omni", "ar", "ar_mtp"))
    for count in 1, 4:
        asked = [Request(text="Why is the sky blue?", min_tokens=100, max_tokens=100, temperature=0, seed=0)] * count

        def apart(asked: list[Request] = asked) -> list[omnirun.Result]:
            return talker.generate(Request(text=answer.text, seed=0) for answer in thinker.generate(asked))

        assert len(apart()[0].audio) == len(omni.generate(asked)[0].audio), "the two must do the same work"
        cost = paired(functools.partial(omni.generate, asked), apart, rounds)
        yield f"`omni` against its two models in turn, {count} at once", f"{cost:.2f}x the time"
    tokens, firsts, started = 0, {}, time.perf_counter()
    for chunk in omni.stream(asked[0]):
        tokens += len(chunk.token_ids)
        for name, heard in ("first audio", len(chunk.audio)), ("first audible audio", (abs(chunk.audio) > 0.01).any()):
            if heard:
                elapsed_ms = 1e3 * (time.perf_counter() - started)
                firsts.setdefault(f"`omni`: {name}", f"at token {tokens}, {elapsed_ms:.0f} ms")
    yield from firsts.items()


MEASURES = {x.__name__: x for x in (export, drafts, streaming, planning, queue, memory, frames, handoff)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MEASURES)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    measures = [MEASURES[args.only]] if args.only else MEASURES.values()
    print_table(["measure", "result"], (row for measure in measures for row in measure(args.rounds)))


if __name__ == "__main__":
    main()
