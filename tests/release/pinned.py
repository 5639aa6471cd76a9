"""What `pin.py` and the tests of pinned releases share. It reaches omnirun only as a user does."""

import contextlib
import hashlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import omnirun

DATA = Path(__file__).parents[1] / "data"
RELEASES = sorted(file.parent for file in DATA.glob("release_*/answers.json"))  # those that `pin.py` wrote
FIRST_RELEASE = DATA / "release_0_1"
EAGER = "compile=eager", "device=cpu"
# Paths are relative to a release's folder, since a result folder records them.
SPEECH_MODEL = "model.path=../qwen3_tts/base/checkpoint", "model.dtype=float32", "voices_dir=voices"
TEXT_MODEL = "model.path=text_model", "model.dtype=float32"
TWO_MODELS = (
    "stages.thinker.model.path=text_model",
    "stages.thinker.model.dtype=float32",
    "stages.talker.model.path=../qwen3_tts/voice_design/checkpoint",
    "stages.talker.model.dtype=float32",
)

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def working_copy(release, parent):
    """A copy that a test may change, beside the checkpoints that its paths lead to."""
    (parent / "qwen3_tts").symlink_to(DATA / "qwen3_tts")
    if release != FIRST_RELEASE:
        (parent / FIRST_RELEASE.name).symlink_to(FIRST_RELEASE)
    return Path(shutil.copytree(release, parent / release.name))


def snapshot(paths):
    """It also tells a file from one that was written again with the same bytes."""
    return {path: (path.read_bytes(), path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def command(*arguments):
    """The exit status of `python -m omnirun`, run in this process to save importing torch again."""
    with mock.patch.object(sys, "argv", ["omnirun", *arguments]), pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(Path(omnirun.__file__).with_name("__main__.py")), run_name="__main__")
    return stopped.value.code


def start(*arguments, folder, **options):
    """`python -m omnirun` in a process of its own, from the same source as this process."""
    environment = os.environ | {"PYTHONPATH": str(Path(omnirun.__file__).parents[1])}
    environment.pop("OMNIRUN_API_KEY", None)
    return subprocess.Popen([sys.executable, "-m", "omnirun", *arguments], cwd=folder, env=environment, **options)


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not condition() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.002)


@contextlib.contextmanager
def server(*arguments, folder):
    """Starts a server on loopback. Gives a function that waits for its address, so that two can start at once."""
    with tempfile.NamedTemporaryFile() as log:
        address = "server.host=127.0.0.1", "server.port=0"
        process = start(*arguments, *EAGER, "task=serve", *address, folder=folder, stderr=log)

        def announcement():
            return re.search(r"http://(127\.0\.0\.1:\d+)\s", Path(log.name).read_text())

        def wait_for_address():
            wait_for(announcement, process)
            assert announcement(), Path(log.name).read_text()
            return announcement()[1]

        try:
            yield wait_for_address
        finally:
            process.kill()
            process.wait()


def flattened(tree, prefix=""):
    """A config's values by their dotted keys."""
    values = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            values |= flattened(value, f"{prefix}{key}.")
        else:
            values[f"{prefix}{key}"] = value
    return values


def described(value):
    """A result's field as JSON can hold it. An array is known by its type, its shape and its bytes' digest."""
    if isinstance(value, dict):
        return {name: described(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | torch.Tensor):
        array = value if isinstance(value, np.ndarray) else value.numpy()
        digest = hashlib.sha256(array.tobytes()).hexdigest()
        return {"type": type(value).__name__, "dtype": str(array.dtype), "shape": list(array.shape), "sha256": digest}
    return value


def assert_same_output(result, stored):
    """`stored` is from a result folder, so its audio was rounded to 16 bits. The tolerances are docs/text.md's."""
    for field in "id", "index", "seed", "finish_reason", "text", "token_ids", "capped_segments":
        assert getattr(result, field) == getattr(stored, field), (stored.id, field)
    assert bool(result.error) == bool(stored.error)
    torch.testing.assert_close(result.logprobs, stored.logprobs, rtol=0, atol=1e-4)
    assert result.tensors.keys() == stored.tensors.keys()
    for name, tensor in stored.tensors.items():
        torch.testing.assert_close(result.tensors[name], tensor, rtol=0, atol=1e-5 if name == "waveform" else 1e-4)
    if stored.audio is not None:
        assert result.sample_rate == stored.sample_rate
        np.testing.assert_allclose(result.audio, stored.audio, rtol=0, atol=1e-5 + 2 / 2**15)
