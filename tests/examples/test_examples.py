"""The scripts in examples/, which may use only what is public."""

import json
from pathlib import Path

import latency_sweep
import linear_probe
import one_pass_head
import patching_heat_map
import pytest
import torch
from safetensors.torch import load_file

import omnirun
from tests.helpers.support import MODES, SMOLLM2, download

QUICK = "device=cpu", "model.dtype=float32", *MODES["kernels"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.extended
def test_a_head_of_ones_own_is_fitted_and_speaks():
    assert one_pass_head.main("head.safetensors", *QUICK) > 0.3
    own = "runner.mtp_head._target_=one_pass_head.OnePassHead", "+runner.mtp_head.weights=head.safetensors"
    hidden, codes = one_pass_head.frames(omnirun.load("ar_mtp", *QUICK, *own), 1, seed=2)
    scores = hidden @ load_file("head.safetensors")["weights"].flatten(1)
    assert torch.equal(codes, scores.view(*codes.shape, -1).argmax(2))


def test_a_probe_finds_the_mood_and_no_meaning_in_shuffled_labels():
    assert linear_probe.main(*QUICK, f"model.path={download(SMOLLM2)}")["hidden.20"] > 0.8
    states = torch.cat([result.tensors["hidden.20"] for result in omnirun.read_results("outputs/moods")])
    assert linear_probe.held_out_accuracy(states, torch.tensor([1.0, -1.0] * 20)) < 0.7


@pytest.mark.extended
def test_patching_finds_where_the_name_is_carried():
    leads = patching_heat_map.main(*QUICK, f"model.path={download('openai-community/gpt2')}")
    unpatched = leads[0, 0]  # the prompts agree up to the second name, at position 10
    torch.testing.assert_close(leads[:, :10], unpatched.expand(12, 10), atol=1e-3, rtol=0)
    assert leads[0, 10] > 0 > unpatched
    assert leads[11].argmax() == leads.shape[1] - 1
    assert Path("patching.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.extended
def test_a_sweep_is_plotted():
    small = "bench.input_tokens=4", "bench.output_tokens=4", "bench.repeats=1"
    [line] = latency_sweep.main(*QUICK, *small, concurrency="1,2").axes[0].lines
    runs = [json.loads(Path(f"outputs/latency/{n}/metrics.json").read_text()) for n in range(2)]
    assert list(line.get_xdata()) == pytest.approx([1 / run["rtf"] for run in runs])
    assert Path("outputs/latency/latency.png").read_bytes().startswith(b"\x89PNG")
