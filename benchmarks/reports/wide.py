"""Times every feature, on small and large inputs, against its roofline or against the same work without it.

Each case prints tables. A table's first row is the baseline, and the others give their time over the baseline's.
"""

import argparse
import contextlib
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import omnirun
from benchmarks.helpers import ceilings, floors
from benchmarks.helpers.alternate import Work, in_turns, ratio
from benchmarks.helpers.paths import SENTENCES_FILE
from benchmarks.helpers.server import running_server
from benchmarks.helpers.tables import print_table
from benchmarks.helpers.ways import TINY_MODEL, Fields, as_job, as_streams, in_python, over_http, random_model
from omnirun.config.compose import compose

Runs = Mapping[str, Callable[[], float]]  # Each returns its seconds. The first is the baseline.

SENTENCES = SENTENCES_FILE.read_text().splitlines()
INT8 = "model.quantize=int8"
STREAMS = {"1 stream": Work(1, 16, 48), "32 streams": Work(32, 16, 24)}
PREFILLS = {"32 x 32 tokens": Work(32, 32, 0), "1 x 1,024 tokens": Work(1, 1024, 0)}
SHAPES = {"1 stream": Work(1, 8, 24), "16 streams": Work(16, 8, 12), "prefill 1 x 512": Work(1, 512, 1)}
SAMPLING = {
    "greedy": {},
    "`top_k`": {"temperature": 0.9, "top_k": 50},
    "`top_p`": {"temperature": 0.9, "top_p": 0.9},
    "penalties": {"repetition_penalty": 1.2, "frequency_penalty": 0.5},
    "`logit_bias` of 1,000": {"logit_bias": dict.fromkeys(range(1000), 0.5)},
    "`logprobs=5`": {"logprobs": 5},
}
_RECORD = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer"}}}
# No grammar here can end within the tokens of a stream.
CONSTRAINTS = {
    "no constraint": {},
    "`stop` strings": {"stop": [f"<end {number}>" for number in range(16)]},
    "`bad_words`": {"bad_words": ["lighthouse", "sky blue", "therefore"]},
    "`regex`": {"regex": r"([a-z]+[ ,.]){200}"},
    "`json_schema`": {"json_schema": {"type": "array", "items": _RECORD, "minItems": 50}},
}
EXPORTS = {
    "no export": {},
    "`hidden`": {"export": ["hidden"]},
    "`hidden.*`": {"export": ["hidden.*"]},
    "`logits` of the output": {"export": ["logits"], "export_positions": "output"},
}
LAST_STATE = {"max_tokens": 0, "export": ["hidden"], "export_positions": "last"}
SCORING = {
    "the last hidden state": LAST_STATE,
    "layer 6 of 30": LAST_STATE | {"export": ["hidden.6"]},
    "the mean hidden state": LAST_STATE | {"export_positions": "mean"},
    "`prompt_logprobs=0`": {"prompt_logprobs": 0},
    "`prompt_logprobs=5`": {"prompt_logprobs": 5},
}
SPEECH = {
    "plain": {},
    "`speed=1.5`": {"speed": 1.5},
    "`sample_rate=44100`": {"sample_rate": 44100},
    "`trim_silence`": {"trim_silence": True},
    "`lexicon` of 1,000": {"lexicon": {f"word{number}": "word" for number in range(1000)}},
    "exporting `codes` and `hidden`": {"export": ["codes", "hidden"]},
}


def prompts(work: Work, **fields: object) -> list[Fields]:
    rng = random.Random(0)
    usual = {"max_tokens": work.output_tokens, "ignore_eos": True, "seed": 0}
    ids = [rng.choices(range(32, 256), k=work.input_tokens) for _ in range(work.requests)]
    return [{"token_ids": own, **usual, **fields} for own in ids]


def sentences(count: int, **fields: object) -> list[Fields]:
    return [{"text": text, "seed": 0, **fields} for text in SENTENCES[:count]]


class Sweep:
    """Holds what the cases share: the user's overrides, and the number of rounds."""

    def __init__(self, overrides: list[str], rounds: int) -> None:
        self._overrides = ["device=cpu", "compile=inductor", "cache.prefix=false", *overrides]
        self._rounds = rounds

    def _settings(self, runner: str, overrides: tuple[str, ...]) -> list[str]:
        """Drafts are off, since only some features get them, and their acceptance would blur what a feature costs."""
        return [*self._overrides, *(["runner.drafter.max_tokens=0"] if runner == "ar" else []), *overrides]

    def load(self, runner: str, *overrides: str) -> omnirun.Engine:
        return omnirun.load(runner, *self._settings(runner, overrides))

    def job(self, runner: str, requests: list[Fields], *overrides: str) -> Callable[[], float]:
        return partial(as_job, [f"+runner={runner}", *self._settings(runner, overrides)], requests)

    @contextlib.contextmanager
    def server(self, runner: str, *overrides: str) -> Iterator[Callable[..., float]]:
        """Gives `over_http` for a new server."""
        with running_server(runner, self._settings(runner, overrides)) as (port, _):
            yield partial(over_http, port)

    def table(self, title: str, columns: Mapping[str, Runs], rounds: int | None = None) -> None:
        """There is no warm-up beyond the engine's own, and the median leaves out what only a first call costs."""
        cells: dict[str, list[str]] = {}
        for runs in columns.values():
            times = in_turns(runs, rounds or self._rounds)
            baseline = next(iter(times.values()))
            for name, seconds in times.items():
                gap = "" if seconds is baseline else f", **{ratio(seconds, baseline):.2f}x**"
                cells.setdefault(name, []).append(f"{1e3 * statistics.median(seconds):,.0f} ms{gap}")
        print_table([title, *columns], ([name, *own] for name, own in cells.items()))

    def features(self, title: str, engine: omnirun.Engine, sizes: dict[str, Work], features: dict[str, Fields]) -> None:
        def runs(work: Work) -> Runs:
            return {name: partial(in_python, engine, prompts(work, **own)) for name, own in features.items()}

        self.table(title, {size: runs(work) for size, work in sizes.items()})

    def roofline(self, title: str, engine: omnirun.Engine, config: Mapping[str, Any], shapes: dict[str, Work]) -> None:
        """For a decoder in int8."""
        probes = ceilings.Probes()

        def floor_s(work: Work) -> float:
            return floors.text(work, "int8", probes.measure(), floors.Weights.of(config))

        def runs(work: Work) -> Runs:
            return {"roofline": partial(floor_s, work), "omnirun int8": partial(in_python, engine, prompts(work))}

        self.table(title, {size: runs(work) for size, work in shapes.items()})


def sampling(sweep: Sweep) -> None:
    with sweep.load("ar") as engine:
        sweep.features("SmolLM2, sampling", engine, STREAMS, SAMPLING)


def grammars(sweep: Sweep) -> None:
    with sweep.load("ar") as engine:
        sweep.features("SmolLM2, constraints", engine, STREAMS, CONSTRAINTS)


def exports(sweep: Sweep) -> None:
    with sweep.load("ar") as engine:
        sweep.features("SmolLM2, exports", engine, STREAMS, EXPORTS)


def scoring(sweep: Sweep) -> None:
    with sweep.load("ar") as engine:
        sweep.features("SmolLM2, prefill only", engine, PREFILLS, SCORING)


def drafts(sweep: Sweep) -> None:
    texts = {"copying a passage": f"Repeat this text exactly, word for word:\n\n{' '.join(SENTENCES[:8])}"}
    texts["answering a question"] = "Why is the sky blue?"
    with sweep.load("ar") as plain, sweep.load("ar", "runner.drafter.max_tokens=5") as drafting:

        def runs(text: str) -> Runs:
            request = [{"text": text, "max_tokens": 80, "ignore_eos": True}]
            return {"no drafts": partial(in_python, plain, request), "5 drafts": partial(in_python, drafting, request)}

        sweep.table("SmolLM2, 80 tokens", {name: runs(text) for name, text in texts.items()})


def _text_model(sweep: Sweep, title: str, features: dict[str, Fields] | None = None, **config: object) -> None:
    overrides = random_model(**config)
    whole = compose(["+runner=ar", *overrides])["model"]["dims"]["config"]
    with sweep.load("ar", *overrides, INT8) as engine:
        sweep.roofline(title, engine, whole, SHAPES)
        if features:
            sweep.features(f"{title}, sampling", engine, STREAMS, features)


def billion(sweep: Sweep) -> None:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    _text_model(sweep, "Llama 3.2 1B", num_attention_heads=32, num_key_value_heads=8, **sizes)


def vocabulary(sweep: Sweep) -> None:
    _text_model(sweep, "SmolLM2 with 151,936 tokens", SAMPLING, vocab_size=151_936)


def experts(sweep: Sweep) -> None:
    sizes = {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 16, "num_key_value_heads": 4}
    mixture = {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    _text_model(sweep, "Qwen3-MoE of 0.7B, 4 of 32 experts", head_dim=64, **sizes, **mixture)


def orpheus(sweep: Sweep) -> None:
    """The roofline leaves out the codec, and has the fifth of the output head that speech needs."""
    overrides = "model=orpheus_3b", "model.weights=random", "model.dims.config.num_hidden_layers=7", INT8
    config = compose(["+runner=ar_mtp", *overrides])["model"]["dims"]["config"] | {"vocab_size": 7 * 4096}
    shapes = {"1 stream": Work(1, 8, 42), "8 streams": Work(8, 8, 42)}
    with sweep.load("ar_mtp", *overrides, "scheduler.max_batch=8") as engine:
        sweep.roofline("Orpheus with 7 of its 28 layers", engine, config, shapes)


def cloning(sweep: Sweep) -> None:
    rng = np.random.default_rng(0)
    work = Work(1, 24, 8)
    with sweep.load("ar_mtp", "model=qwen3_tts_0_6b_base", "model.weights=random", INT8, "cache.prefix=true") as engine:

        def speak(**fields: object) -> float:
            """Each text is new, so that the prefix cache can hold only the recording."""
            text = rng.integers(32, 256, work.input_tokens).tolist()
            return in_python(engine, prompts(work, token_ids=text, **fields))

        def clone(seconds: int, samples: np.ndarray | None = None, **fields: object) -> float:
            """Without `samples`, the recording is one that the engine has not seen."""
            samples = rng.uniform(-0.3, 0.3, 24_000 * seconds) if samples is None else samples
            return speak(ref_audio=(samples, 24_000), **fields)

        def runs(seconds: int) -> Runs:
            known = rng.uniform(-0.3, 0.3, 24_000 * seconds)
            clone(seconds, known, ref_text=SENTENCES[0])
            return {
                "no recording": speak,
                "a new one, as an embedding": partial(clone, seconds),
                "a new one, in context": partial(clone, seconds, ref_text=SENTENCES[0]),
                "a known one, in context": partial(clone, seconds, known, ref_text=SENTENCES[0]),
            }

        sweep.table("Qwen3-TTS 0.6B in int8, 8 frames", {f"a recording of {x} s": runs(x) for x in (3, 15)})


def speech(sweep: Sweep) -> None:
    with sweep.load("ar_mtp") as engine:

        def runs(count: int) -> Runs:
            return {name: partial(in_python, engine, sentences(count, **own)) for name, own in SPEECH.items()}

        sweep.table("the demo voice", {"1 sentence": runs(1), "16 sentences": runs(16)})


def omni(sweep: Sweep) -> None:
    with sweep.load("omni") as both, sweep.load("ar") as thinker, sweep.load("ar_mtp") as talker:

        def runs(count: int) -> Runs:
            asked = [{"text": "Why is the sky blue?", "min_tokens": 48, "max_tokens": 48, "seed": 0}] * count
            [answer] = thinker.generate([omnirun.Request(**asked[0])])
            said = [{"text": answer.text, "seed": 0}] * count
            return {
                "its two models in turn": lambda: in_python(thinker, asked) + in_python(talker, said),
                "`omni`": partial(in_python, both, asked),
            }

        sweep.table("a spoken answer of 48 tokens", {"1 at once": runs(1), "4 at once": runs(4)})


def text_ways(sweep: Sweep) -> None:
    with sweep.load("ar") as engine, sweep.server("ar") as post:

        def chats(count: int) -> Runs:
            usual = {"max_tokens": 32, "ignore_eos": True}
            bodies = [{"messages": [{"role": "user", "content": text}], **usual} for text in SENTENCES[:count]]
            streamed = [body | {"stream": True} for body in bodies]
            return {
                "Python": partial(in_python, engine, bodies),
                "Python, streamed": partial(as_streams, engine, bodies),
                "command line": sweep.job("ar", bodies),
                "server": partial(post, "/v1/chat/completions", bodies),
                "server, streamed": partial(post, "/v1/chat/completions", streamed),
            }

        def scores(work: Work) -> Runs:
            requests = prompts(work, prompt_logprobs=5)
            body = {"prompt": [x["token_ids"] for x in requests], "max_tokens": 0, "echo": True, "logprobs": 5}
            return {
                "Python": partial(in_python, engine, requests),
                "command line": sweep.job("ar", requests),
                "server": partial(post, "/v1/completions", [body]),
            }

        sweep.table("SmolLM2, 32 tokens of chat", {"1 chat": chats(1), "32 chats": chats(32)}, rounds=1)
        sweep.table("SmolLM2, scoring", {size: scores(work) for size, work in PREFILLS.items()}, rounds=1)


def speech_ways(sweep: Sweep) -> None:
    with sweep.load("ar_mtp") as engine, sweep.server("ar_mtp") as post:

        def runs(texts: list[str]) -> Runs:
            requests = [{"text": text, "seed": 0} for text in texts]
            found = {"Python": partial(in_python, engine, requests)}
            found["Python, streamed"] = partial(as_streams, engine, requests)
            for kind in "wav", "mp3":
                bodies = [{"input": text, "seed": 0, "response_format": kind} for text in texts]
                found[f"command line, {kind}"] = sweep.job("ar_mtp", requests, f"request.audio_format={kind}")
                found[f"server, {kind}"] = partial(post, "/v1/audio/speech", bodies)
            return found

        columns = {"16 sentences": runs(SENTENCES[:16]), "one text of them": runs([" ".join(SENTENCES[:16])])}
        sweep.table("the demo voice", columns, rounds=1)


def _tiny_prompts(sweep: Sweep, count: int) -> None:
    requests = prompts(Work(count, 8, 0), **LAST_STATE)
    ids = [request["token_ids"] for request in requests]
    lists = [{"input": ids[first : first + 100]} for first in range(0, count, 100)]
    with sweep.load("ar", *TINY_MODEL) as engine, sweep.server("ar", *TINY_MODEL) as post:
        runs = {
            "Python": partial(in_python, engine, requests),
            "command line, in shards": sweep.job("ar", requests, *TINY_MODEL, "shard_mb=16"),
            "command line, a file for each": sweep.job("ar", requests, *TINY_MODEL),
            "server, in lists of 100": partial(post, "/v1/embeddings", lists, clients=2),
            "server, one by one": partial(post, "/v1/embeddings", [{"input": own} for own in ids]),
        }
        sweep.table("embeddings from a tiny model", {f"{count:,} prompts of 8 tokens": runs}, rounds=1)


CASES: dict[str, Callable[[Sweep], None]] = {
    case.__name__.replace("_", "-"): case
    for group in (
        (sampling, grammars, exports, scoring, drafts, speech, cloning, omni),
        (billion, vocabulary, experts, orpheus),
        (text_ways, speech_ways),
    )
    for case in group
} | {"prompts-5k": partial(_tiny_prompts, count=5_000), "prompts-100k": partial(_tiny_prompts, count=100_000)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every engine, such as compile=eager compile.cpu_kernels=true")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sweep = Sweep(args.overrides, args.rounds)
    for name in args.only:
        started = time.monotonic()
        CASES[name](sweep)
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
