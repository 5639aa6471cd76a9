"""A small speech job, its input file, and a comparison of result folders."""

import json
import os

import torch

import omnirun
from tests.helpers.support import TINY_BASE, overrides

SPEECH = ["+runner=ar_mtp", *overrides(TINY_BASE), "request.max_tokens=3", "request.seed=1", "scheduler.max_batch=2"]


def write_rows(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def assert_same_folder(folder, expected, but=()):
    """The folders may differ in files whose names end in one of `but`."""
    assert all(name.endswith(but) for name in set(os.listdir(folder)) ^ set(os.listdir(expected)))
    for ours, right in zip(omnirun.read_results(folder), omnirun.read_results(expected), strict=True):
        names = "id", "index", "seed", "token_ids", "finish_reason", "capped_segments"
        assert [getattr(ours, name) for name in names] == [getattr(right, name) for name in names]
        assert abs(ours.audio - right.audio).max() <= 2**-15
        torch.testing.assert_close(ours.tensors, right.tensors)
