"""A small speech job, its input file, ways to act while it runs, and a comparison of result folders."""

import json
import os
import time
from pathlib import Path

import torch

import omnirun
from omnirun.cli.main import main
from omnirun.jobs import engines
from tests.helpers.support import TINY_BASE, copy_checkpoint, overrides

SPEECH = ["+runner=ar_mtp", *overrides(TINY_BASE), "request.max_tokens=3", "request.seed=1", "scheduler.max_batch=2"]
SPEECH.append("request.split=auto")  # This talker invents its voice, so it cuts a text only if it is asked to.


def write_rows(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def after_chunks(monkeypatch, count, action):
    """Calls `action` once, when a job has handled this many results and segments."""
    generate, pending = engines.generate_stored, [count]

    def watched(*arguments):
        for chunk in generate(*arguments):
            yield chunk
            pending[0] -= 1
            if pending[0] == 0:
                action()

    monkeypatch.setattr(engines, "generate_stored", watched)


def wait_for_records(folder, count):
    """Returns once the job's own thread has written this many records."""
    deadline = time.monotonic() + 60
    while Path(folder, "results.jsonl").read_bytes().count(b"\n") < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def interrupt():
    raise KeyboardInterrupt


def stop_after(monkeypatch, command, chunks):
    """Runs a job until Ctrl-C, which comes after this many results and segments."""
    with monkeypatch.context() as patch:
        after_chunks(patch, chunks, interrupt)
        assert main(command) == 130


def with_large_file(folder):
    """Copies the speech model to `folder`. Returns a file there of 65 MB, which identifies it and is never loaded."""
    copy_checkpoint(TINY_BASE, folder)
    large = folder / "unused_config.json"
    large.touch()
    os.truncate(large, 65 << 20)
    return large


def assert_same_folder(folder, expected, but=()):
    """The folders may differ in files whose names end in one of `but`."""
    assert all(name.endswith(but) for name in set(os.listdir(folder)) ^ set(os.listdir(expected)))
    for ours, right in zip(omnirun.read_results(folder), omnirun.read_results(expected), strict=True):
        names = "id", "index", "seed", "token_ids", "finish_reason", "capped_segments"
        assert [getattr(ours, name) for name in names] == [getattr(right, name) for name in names]
        assert abs(ours.audio - right.audio).max() <= 2**-15
        torch.testing.assert_close(ours.tensors, right.tensors)
