"""Whole commands, from an empty cache to a warm one."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import soundfile

from omnirun.jobs import background
from tests.helpers.support import TINY_TTS

SPEECH = "+runner=ar_mtp", f"model.path={TINY_TTS}", "model.dtype=float32", "device=cpu"
REQUEST = "text=Hello.", "request.max_tokens=4", "request.ignore_eos=true", "request.temperature=0"
UNCOMPILED = "Running uncompiled, while a background process compiles"


class Command:
    def __init__(self, folder, name, *arguments, **environment):
        self.output = folder / name
        command = [sys.executable, "-X", "importtime", "-m", "omnirun", *arguments, f"output={self.output}"]
        environment = {**os.environ, "OMNIRUN_CACHE": str(folder / "cache"), **environment}
        self._log = folder / f"{name}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)

    def finish(self, status=0):
        returned = self.process.wait()
        lines = self._log.read_text().splitlines()
        self.said = "\n".join(line for line in lines if not line.startswith("import time:"))
        self.imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
        assert returned == status, self.said
        return self

    def speech(self):
        """How it ran, and the tokens that it made."""
        assert len(soundfile.read(self.finish().output / "0.wav")[0]) == 4 * 1920
        mode = json.loads((self.output / "metrics.json").read_text())["compile"]
        return mode, json.loads((self.output / "results.jsonl").read_text())["token_ids"]


def processes(cache, module):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if module in process.cmdline() and process.environ().get("OMNIRUN_CACHE") == str(cache):
                found.append(process)
    return found


def kill(process):
    with contextlib.suppress(psutil.Error, ProcessLookupError):
        os.killpg(os.getpgid(process.pid), 9)


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@pytest.fixture(autouse=True)
def no_builder_is_left(tmp_path):
    yield
    for process in processes(tmp_path / "cache", background.__name__):
        kill(process)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["--version"], 0), (["--cfg", "+runner=ar"], 0), (["+runner=ar", "model.pth=x"], 2)],
    ids=["help", "version", "cfg", "mistyped"],
)
def test_what_runs_no_model_imports_no_torch(tmp_path, arguments, status):
    imported = Command(tmp_path, "out", *arguments).finish(status).imported
    assert "omnirun.cli.main" in imported
    assert not {"torch", "numpy"} & imported


def test_first_starts_speak_at_once_and_share_one_background_build(tmp_path):
    first, second = (Command(tmp_path, name, *SPEECH, *REQUEST) for name in "ab")
    mode, tokens = first.speech()
    assert (mode, second.speech()) == ("eager", ("eager", tokens))
    assert first.said.count(UNCOMPILED) == second.said.count(UNCOMPILED) == 1
    assert not {"torch._dynamo", "transformers"} & first.imported
    [builder] = processes(tmp_path / "cache", background.__name__)
    assert (builder.nice(), os.getsid(builder.pid)) == (19, builder.pid)


def test_a_warm_start_needs_no_compiler_and_few_imports(tmp_path):
    shared = {"OMNIRUN_CACHE": os.environ.get("OMNIRUN_CACHE", "")}  # other tests need these builds too
    Command(tmp_path, "warm_up", *SPEECH, "task=warm_up", **shared).finish()
    assert not (tmp_path / "warm_up").exists()
    warm = Command(tmp_path, "warm", *SPEECH, *REQUEST, PATH="", **shared)
    assert warm.speech() == ("inductor", Command(tmp_path, "eager", *SPEECH, *REQUEST, "compile=eager").speech()[1])
    assert "ompiling" not in warm.said
    assert "torch" in warm.imported
    assert not {"torch._dynamo", "torch._inductor", "transformers", "huggingface_hub", "fastapi"} & warm.imported


def test_a_cache_that_cannot_be_written_ends_in_speech(tmp_path):
    (tmp_path / "cache").write_text("Nothing can be written under a file, even by root.")
    command = Command(tmp_path, "out", *SPEECH, *REQUEST)
    assert command.speech()[0] == "eager"
    assert "the cache folder cannot be written" in command.said
    assert UNCOMPILED not in command.said
    assert "not everything could be built" in Command(tmp_path, "image", *SPEECH, "task=warm_up").finish(1).said


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["text=Hi.", "compile.background=false"], id="turned off"),
        pytest.param(["text=Hi.", "request.seed=0"], id="seeded"),
        pytest.param(["text=" + "A long text. " * 50], id="long"),
        pytest.param(["input={}"], id="file"),
        pytest.param(["task=warm_up"], id="warm_up"),
    ],
)
def test_other_jobs_build_first(tmp_path, arguments):
    (tmp_path / "in.txt").write_text("Hi.")
    (cxx := tmp_path / "cxx").write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\nsleep 600\n")
    cxx.chmod(0o755)
    command = Command(tmp_path, "out", *SPEECH, *(x.format(tmp_path / "in.txt") for x in arguments), CXX=str(cxx))
    try:
        wait_for(lambda: (tmp_path / "asked").exists() or command.process.poll() is not None)
        assert command.process.poll() is None
        assert not processes(tmp_path / "cache", background.__name__)
    finally:
        kill(command.process)
        command.process.wait()


@pytest.mark.slow
def test_a_background_build_serves_the_next_start(tmp_path):
    folder = tmp_path / "a path with spaces"
    folder.mkdir()
    _, tokens = Command(folder, "first", *SPEECH, *REQUEST).speech()
    wait_for(lambda: not processes(folder / "cache", background.__name__))
    later = Command(folder, "later", *SPEECH, *REQUEST)
    assert later.speech() == ("inductor", tokens)
    assert "ompiling" not in later.said


@pytest.mark.slow
def test_killed_builds_and_a_crowd_of_builders_end_in_speech(tmp_path):
    cache = tmp_path / "cache"
    _, tokens = Command(tmp_path, "first", *SPEECH, *REQUEST).speech()
    wait_for(lambda: list(cache.glob("builds/*.partial")))  # the kernels are being linked
    kill(*processes(cache, background.__name__))
    wait_for(lambda: not processes(cache, background.__name__))

    killed = Command(tmp_path, "killed", *SPEECH, *REQUEST)  # it builds in the foreground, since that one failed
    wait_for(lambda: len(list(cache.glob("builds/*.so"))) >= 2)
    assert killed.process.poll() is None
    kill(killed.process)
    killed.process.wait()
    wait_for(lambda: not processes(cache, "omnirun.runner.compile.builder"))

    crowd = [Command(tmp_path, name, *SPEECH, *REQUEST) for name in "ab"]
    assert [command.speech() for command in crowd] == [("inductor", tokens)] * 2
    assert not (cache / "background.log").exists()
