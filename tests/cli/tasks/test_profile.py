"""task=profile."""

import itertools
import json
from collections import Counter
from pathlib import Path

import pytest

from omnirun import parts
from omnirun.cli.main import main
from tests.helpers.support import TINY_TTS, overrides

PROFILE = "+runner=ar_mtp", "task=profile", "bench.input_tokens=3", "bench.output_tokens=4", "bench.repeats=1"


class Clock:
    """It moves only when a part below says so."""

    now = 0.0


class SlowSampler(parts.GumbelSampler):
    def __call__(self, *inputs):
        Clock.now += 1
        return super().__call__(*inputs)


class SlowHead(parts.CodePredictorHead):
    def __call__(self, *inputs):
        Clock.now += 10
        return super().__call__(*inputs)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_part_gets_its_own_time(monkeypatch, capsys):
    monkeypatch.setattr("omnirun.cli.tasks.profile.time", type("Time", (), {"perf_counter": lambda: Clock.now}))
    slow = f"runner.sampler._target_={__name__}.SlowSampler", f"runner.mtp_head._target_={__name__}.SlowHead"
    assert main([*PROFILE, *overrides(TINY_TTS, "kernels"), *slow, "output=out"]) == 0
    idle = dict.fromkeys(["scheduler", "input_batch", "backbone", "lm_head", "hidden_exporter", "codec", "other"], 0)
    assert json.loads(Path("out/profile.json").read_text()) == idle | {"sampler": 4, "mtp_head": 40}
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["mtp_head", "eager", "40.000", "90.9%"] in [row[:4] for row in rows]


def test_the_trace_has_each_parts_span_inside_its_step():
    assert main([*PROFILE, *overrides(TINY_TTS), "output=out"]) == 0
    events = json.loads(Path("out/trace.json").read_text())["traceEvents"]
    counts = Counter(event["name"] for event in events)
    assert [counts[name] for name in ("backbone", "sampler", "mtp_head")] == [4, 4, 4]
    steps = [(x["ts"], x["ts"] + x["dur"]) for x in events if x["name"] == "step"]
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(steps))
    assert all(any(start <= x["ts"] <= x["ts"] + x["dur"] <= end for start, end in steps) for x in events)
    seconds = json.loads(Path("out/profile.json").read_text())
    assert sum(seconds.values()) == pytest.approx(sum(end - start for start, end in steps) / 1e6)


def test_it_replaces_its_own_files_and_no_others(capsys):
    Path("mine").mkdir()
    Path("mine/trace.json").write_text("mine")
    assert main([*PROFILE, *overrides(TINY_TTS), "output=mine"]) == 2
    assert ("trace.json" in capsys.readouterr().err, Path("mine/trace.json").read_text()) == (True, "mine")
    assert [main([*PROFILE, *overrides(TINY_TTS), "output=out"]) for _ in range(2)] == [0, 0]
