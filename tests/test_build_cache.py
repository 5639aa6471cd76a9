"""The cache of builds outlives crowds and kills."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from support import overrides

from omnirun.runner.compile.build_guard import guarded_build


def test_what_a_broken_build_wrote_is_discarded_and_nothing_else(tmp_path):
    with guarded_build(tmp_path):
        (tmp_path / "sound.so").touch()
        os.utime(tmp_path / "sound.so", (1, 1))
    with contextlib.suppress(KeyboardInterrupt), guarded_build(tmp_path):
        (tmp_path / "half.so").touch()
        with guarded_build(tmp_path):  # a second start leaves a live build alone
            assert (tmp_path / "half.so").exists()
        raise KeyboardInterrupt
    with guarded_build(tmp_path):
        (tmp_path / "new.so").touch()
    with guarded_build(tmp_path):
        assert sorted(file.name for file in tmp_path.glob("*.so")) == ["new.so", "sound.so"]


@pytest.mark.slow
def test_kills_while_compiling_and_two_starts_at_once_leave_a_working_cache(tmp_path, tiny_llama):
    cache = tmp_path / "cache"

    def start(name, mode="compiled"):
        job = (
            *overrides(tiny_llama, mode),
            "request.token_ids=[5,6]",
            "request.max_tokens=8",
            f"output={tmp_path / name}",
        )
        command, environment = [sys.executable, "-m", "omnirun", "+runner=ar", *job], {"OMNIRUN_CACHE": str(cache)}
        return subprocess.Popen(command, env=os.environ | environment, start_new_session=True)

    def finish(name, process):
        assert process.wait() == 0
        return json.loads((tmp_path / name / "results.jsonl").read_text())["token_ids"]

    expected = finish("eager", start("eager", "pytorch"))
    for written in "*/*.partial", "*/inductor/*/*.so":  # our kernels, then Inductor's first library
        process = start("killed")
        while not (files := list(cache.glob(written))):
            assert process.poll() is None
            time.sleep(0.001)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for file in filter(os.path.exists, files):
            os.truncate(file, min(file.stat().st_size, 100))  # in case the linker was quicker than the kill
    assert [finish(*pair) for pair in [(name, start(name)) for name in "ab"]] == [expected] * 2
    assert finish("warm", start("warm")) == expected

    cache = tmp_path / "cold"
    assert [finish(*pair) for pair in [(name, start(name)) for name in "cd"]] == [expected] * 2
    assert finish("after", start("after")) == expected
