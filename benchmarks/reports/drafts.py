"""What speculation gains and costs: each drafter on sampled prose, and the MTP head's drafts."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.helpers.alternate import Side, Work, in_turns, ratio, started
from benchmarks.helpers.paths import SENTENCES_FILE
from benchmarks.helpers.tables import print_table
from omnirun import Request
from omnirun.api.assemble import Assembly, assemble
from omnirun.config.compose import compose
from omnirun.engine.startup.config import EngineConfig
from omnirun.parts import SelfDrafter, Span

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
TALKER = "model=qwen3_tts_0_6b", "model.weights=random"
OFF = "runner.drafter.max_tokens=0"
FIXED = "runner.speculation.adaptive=false"
TOPICS = "a lighthouse keeper", "why bread rises", "a city without cars", "how rivers shape valleys"
HEAD_ACCEPTANCE = 0.85
_GUESS_SETS = 64

Row = tuple[str, ...]


class WrongDrafter(SelfDrafter):
    """It does all the work of its class, and then guesses a token that prose never has."""

    def draft(self, spans: Sequence[Span]) -> list[Tensor]:
        return [torch.full_like(tokens, 3) for tokens in super().draft(spans)]


def start(runner: str, *overrides: str) -> Assembly:
    return assemble(
        EngineConfig.from_tree(compose([f"+runner={runner}", "device=cpu", "cache.prefix=false", *overrides]))
    )


def prose(count: int, max_tokens: int) -> list[Request]:
    texts = [f"Write a few paragraphs about {TOPICS[n % len(TOPICS)]}." for n in range(count)]
    fields = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0.8, "top_k": 50}
    return [Request(text=text, seed=seed, **fields) for seed, text in enumerate(texts)]


def acceptance(assembly: Assembly, requests: list[Request], counted: str) -> float:
    """With drafts of one token, it is the share of them that is accepted."""
    for request in requests:
        [result] = assembly.engine.generate([request])
        if result.error:
            raise SystemExit(result.error)
    counts = assembly.counts()
    return counts[f"accepted_{counted}"] / counts[counted]


def race(engines: dict[str, Assembly], batches: list[list[Request]], rounds: int) -> dict[str, list[float]]:
    """Each engine's seconds for each batch of each round. All engines must give the same tokens."""
    outputs = {}

    def run(assembly: Assembly, batch: list[Request]) -> float:
        began = time.perf_counter()
        results = assembly.engine.generate(batch)
        seconds = time.perf_counter() - began
        output = [(result.token_ids, result.audio is None or result.audio.tobytes()) for result in results]
        if outputs.setdefault(id(batch), output) != output:
            raise SystemExit("a drafter has changed the output")
        return seconds

    times: dict[str, list[float]] = {name: [] for name in engines}
    for batch in batches:
        runs: dict[str, Callable[[], float]] = {name: functools.partial(run, x, batch) for name, x in engines.items()}
        for name, seconds in in_turns(runs, rounds).items():
            times[name] += seconds
    return times


def text(rounds: int) -> Iterator[Row]:
    smaller = "runner/drafter=model", f"runner.drafter.path={SMALL}"
    for path in LARGE, SMALL:
        model = f"model.path={path}"
        choices = {"self": ("runner/drafter=self",), "ngram": ("runner/drafter=ngram",)}
        if path == LARGE:
            choices["model"] = smaller
        accepted = {
            name: acceptance(
                start("ar", model, *own, "runner.drafter.max_tokens=1", FIXED), prose(4, 96), "draft_tokens"
            )
            for name, own in choices.items()
        }
        if path == LARGE:
            choices["always wrong"] = "runner/drafter=self", f"runner.drafter._target_={__name__}.WrongDrafter"
        engines = {"none": start("ar", model, OFF)} | {name: start("ar", model, *own) for name, own in choices.items()}
        title = path.partition("/")[2].removesuffix("-Instruct")
        works = [("one stream", [[request] for request in prose(4, 96)], engines)]
        if path == LARGE:
            works.append(("32 streams", [prose(32, 24)], {name: engines[name] for name in ("none", "self", "model")}))
        for work_title, batches, own in works:
            times = race(own, batches, rounds if len(batches) > 1 else 2 * rounds + 1)
            work = Work(len(batches[0]), 0, batches[0][0].max_tokens or 0)
            for name, seconds in times.items():
                share = f"{accepted[name]:.2f}" if name in accepted and work.requests == 1 else ""
                speed = f"**{ratio(times['none'], seconds):.2f}x**" if name != "none" else ""
                yield f"{title}, {work_title}", name, share, work.as_text(statistics.median(seconds)), speed


def set_acceptance(plain: Assembly, drafting: Assembly, request: Request) -> None:
    """Replace the head's guesses for this request with the true codes or wrong ones. It still does all its work."""
    frames = {}  # by position: [1, codebooks]
    chooser = plain.loop.runner.choose_tokens
    complete = chooser.complete_frames
    vars(chooser)["complete_frames"] = lambda *inputs: frames.setdefault(int(inputs[-1]), complete(*inputs))
    plain.engine.generate([request])
    del chooser.complete_frames

    drafter = drafting.loop.runner.head_drafter
    assert drafter
    generator = torch.Generator().manual_seed(0)
    guesses = {}  # by position: many sets of guesses [codebooks, 1], so that no two runs have the same luck
    for position, codes in frames.items():
        is_wrong = torch.rand(_GUESS_SETS, codes.numel(), 1, generator=generator) > HEAD_ACCEPTANCE
        guesses[position] = itertools.cycle((codes.T ^ is_wrong).unbind())
    vars(drafter)["guesses"] = lambda positions: next(guesses[positions.tolist()[0]])


def head(rounds: int) -> Iterator[Row]:
    counted = "head_draft_tokens"
    one_draft = "runner.speculation.head_drafts=1", FIXED
    lines = SENTENCES_FILE.read_text(encoding="utf-8").splitlines()[:16]
    sentences = [Request(text=line, seed=seed) for seed, line in enumerate(lines)]
    yield "the demo voice", "head", f"{acceptance(start('ar_mtp', *one_draft), sentences, counted):.2f}", "", ""

    work = Work(1, 24, 50)
    request = Request(token_ids=list(range(24)), seed=0, max_tokens=50, ignore_eos=True)
    choices = {"none": "runner.speculation.head_drafts=0", "head": "runner.speculation.head_drafts=6"}
    engines = {name: start("ar_mtp", *TALKER, choice) for name, choice in choices.items()}
    set_acceptance(*engines.values(), request)
    times = race(engines, [[request]], 2 * rounds + 1)
    title = "Qwen3-TTS 0.6B, one stream"
    figures = {name: work.as_speech(statistics.median(seconds)) for name, seconds in times.items()}
    yield title, "none", "", figures["none"], ""
    yield title, "head", f"{HEAD_ACCEPTANCE}", figures["head"], f"**{ratio(*times.values()):.2f}x**"

    del engines
    for name, choice in choices.items():
        side = Side("ours", {"runner": "ar_mtp", "overrides": [*TALKER, "device=cpu", choice]})
        with started({name: side}) as workers:
            workers[name].seconds(Work(1, 24, 25))
            yield "Qwen3-TTS 0.6B, peak memory", name, "", f"{workers[name].peak_mb():,} MB", ""


MEASURES = {measure.__name__: measure for measure in (text, head)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    rows = (row for name in args.only for row in MEASURES[name](args.rounds))
    print_table(["work", "drafter", "acceptance", "measured", "speed"], rows)


if __name__ == "__main__":
    main()
