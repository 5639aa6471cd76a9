"""Paths, checkpoints and engines that several test files use."""

import gc
import json
import os
import shutil
import threading
from collections import deque
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import omnirun
from omnirun.api import routing
from omnirun.api.assemble import assemble
from omnirun.api.engine import Engine, generate_stored
from omnirun.config.compose import compose
from omnirun.engine.driver import Driver
from omnirun.engine.startup.config import EngineConfig
from omnirun.engine.step.protocols import Submission
from omnirun.request.prepared import PreparedRequest

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
REFERENCE = Path(os.environ.get("OMNIRUN_REFERENCE") or ROOT.parent / "shared" / "qwen3_tts")
TINY_TTS = DATA / "qwen3_tts" / "custom_voice" / "checkpoint"
TINY_BASE = DATA / "qwen3_tts" / "base" / "checkpoint"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HAS_GPU = torch.cuda.is_available()

_GRAPHS = "device=cuda", "model.max_len=256", "compile=eager", "compile.cuda_graphs=true"
MODES = {
    "pytorch": ("compile=eager",),
    "kernels": ("compile=eager", "compile.cpu_kernels=true"),
    "compiled": ("compile=inductor",),
    "compiled_pytorch": ("compile=inductor", "compile.cpu_kernels=false"),
    "graphs": (*_GRAPHS, "compile.gpu_kernels=false"),
    # The interpreter takes too long over fused products, which have tests of their own.
    "triton": (*_GRAPHS, "compile.gpu_kernels=true", *([] if HAS_GPU else ["compile.fused_products=false"])),
    "compiled_cuda": ("device=cuda", "model.max_len=256", "compile=inductor"),
}
_MARKS = {
    "graphs": [pytest.mark.replay],
    "triton": [pytest.mark.replay, pytest.mark.triton],
    "compiled_cuda": [pytest.mark.replay, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")],
}

needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="needs the folder OMNIRUN_REFERENCE")


def in_mode(*values, slow=False, marks=()):
    """A test's parameters, of which the last is a mode."""
    return pytest.param(*values, marks=[*marks, *_MARKS.get(values[-1], ()), *[pytest.mark.slow] * slow])


def overrides(path, mode="pytorch"):
    return f"model.path={path}", "model.dtype=float32", "device=cpu", *MODES[mode]


def staged(settings):
    """Under +runner=omni, the path is the thinker's, and a model's other keys are for both stages."""
    for setting in settings:
        stages = ("thinker",) if setting.startswith("model.path") else ("thinker", "talker")
        yield from (
            (f"stages.{stage}.{setting}" for stage in stages)
            if setting.startswith(("model.", "runner."))
            else [setting]
        )


def arguments(runner, path, *extra, mode):
    settings = *overrides(path, mode), *extra
    return list(staged(settings) if runner == "omni" else settings)


def load(runner, path, *extra, mode="pytorch"):
    return omnirun.load(runner, *arguments(runner, path, *extra, mode=mode))


def build(runner, path, *extra, mode="pytorch"):
    """Like `load`, but with the engine's insides."""
    return assemble(EngineConfig.from_tree(compose([f"+runner={runner}", *arguments(runner, path, *extra, mode=mode)])))


def prepared(processor, request):
    """What the engine makes of a user's request: a PreparedRequest, or a LongText."""
    return routing.prepare(processor, request, request.id or "")


def submit(loop, request):
    """Adds a request to a step loop that the test drives. Returns its state, and the list that its chunks join."""
    chunks = []
    submission = Submission(request=prepared(loop.input_processor, request), deliver=chunks.append, streams=True)
    loop.add(submission)
    return loop.requests[submission.key], chunks


class ManualDriver(Driver):
    """It never starts a thread, so the test runs each step."""

    def wake(self):
        pass


def stepped(loop):
    """An engine with no thread of its own, and a function that runs a step and says whether there was one to run."""
    driver = ManualDriver(loop)
    return Engine(driver, loop), driver.step


def wait_for_steps():
    """Returns when no engine's background thread is running."""
    while threads := [thread for thread in threading.enumerate() if thread.name == "omnirun"]:
        threads[0].join()


class TakesInMemory:
    """A TakeStore that offers the takes of an earlier one, and keeps the segments that it is given."""

    def __init__(self, earlier=None, lines=None):
        self.lines = lines
        self.takes = {segment.take.key: segment.take for segment in earlier.segments} if earlier else {}
        self.has_takes = bool(self.takes)
        self.segments = []

    def get(self, key, number):
        return self.takes.get(key)

    def put(self, segment):
        self.segments.append(segment)


def by_segment(engine, request, earlier=None, lines=None):
    """A long text's chunks, one for each segment, and the store that its takes went to."""
    store = TakesInMemory(earlier, lines)
    return list(generate_stored(engine, [(request, store)])), store


def joined(chunks):
    """A stream's chunks as one result."""
    *earlier, last = chunks
    assert last.finish_reason
    assert not any(chunk.finish_reason for chunk in earlier)
    names = {name for chunk in chunks for name in chunk.tensors}
    return attrs.evolve(
        last,
        text=None if last.text is None else "".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=[best for chunk in chunks for best in chunk.logprobs or ()] or None,
        prompt_logprobs=chunks[0].prompt_logprobs,
        audio=None if last.audio is None else np.concatenate([chunk.audio for chunk in chunks]),
        tensors={name: torch.cat([c.tensors[name] for c in chunks if name in c.tensors]) for name in names},
    )


def remembered_requests(root):
    """The requests that can be reached from an object through omnirun's own objects and plain containers."""
    packages = "omnirun.engine", "omnirun.scheduler", "omnirun.runner", "omnirun.omni", "omnirun.narrator"
    found, seen, pending = [], {id(root)}, [root]
    while pending:
        for held in gc.get_referents(pending.pop()):
            if isinstance(held, PreparedRequest):
                found.append(held)
            is_own = type(held).__module__.startswith(packages) and ".compile." not in type(held).__module__
            if id(held) not in seen and (is_own or isinstance(held, dict | list | tuple | set | deque)):
                seen.add(id(held))
                pending.append(held)
    return found


def assert_idle(loop):
    """Every block and slot has come back, and nothing remembers a request."""
    wait_for_steps()
    loop.step()
    assert not loop.has_work
    assert loop.scheduler.pool.num_free == loop.scheduler.pool.size
    assert remembered_requests(loop) == []
    store, processor = loop.runner.parts.request_store, loop.input_processor
    slots = list(range(loop.runner.context.max_batch))
    requests = [processor.prepare(processor.probe, "", quiet=True) for _ in slots]
    with torch.no_grad():
        assert sorted(map(store.admit, requests)) == slots
    for request in reversed(requests):
        store.release(request.key)


def tts_folder(name):
    own = DATA / "qwen3_tts" / name
    return own if own.is_dir() else REFERENCE / "public" / name


def golden_cases(name):
    """Each case's name, its request in omnirun's terms, the makers' tensors and the expected finish reason."""
    folder = tts_folder(name) / "goldens"
    eos = json.loads((tts_folder(name) / "checkpoint/config.json").read_text())["talker_config"]["codec_eos_token_id"]
    for case_name, case in json.loads((folder / "index.json").read_text())["cases"].items():
        asked = case["request"]
        golden = load_file(folder / case["file"])
        request = omnirun.Request(
            text=asked["text"],
            voice=asked.get("speaker"),
            language=asked["language"],
            instructions=None if case_name == "instruct_ignored" else asked.get("instruct"),  # omnirun refuses them
            ref_audio=(golden["ref_audio"], 24_000) if "ref_audio" in golden else None,
            ref_text=asked.get("ref_text"),
            text_layout="whole" if asked["non_streaming_mode"] else "incremental",
            max_tokens=asked["max_new_tokens"] - 1,
            # The makers return what there is at EOS, even with text unread. omnirun does so only if it is asked to.
            stop_token_ids=[eos] if case["ended_by"] == "eos" else None,
            temperature=0,
            repetition_penalty=1.05,
            export=["codes", "hidden", "hidden.0"],
        )
        yield case_name, request, golden, "stop" if case["ended_by"] == "eos" else "length"


def copy_checkpoint(source, destination):
    return Path(shutil.copytree(source, destination, copy_function=shutil.copyfile))


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def download(name, **options):
    """A hub model's folder. Skips the test where the hub cannot be reached, unless CI is set."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], **options))
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} could not be downloaded: {str(error).splitlines()[0]}")
