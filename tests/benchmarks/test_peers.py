"""How the report on peers chooses whom to time and what to show, and the sizes behind its rooflines."""

import pytest
import torch
import transformers

from benchmarks.helpers import floors
from benchmarks.helpers.alternate import Work
from benchmarks.reports import peers
from benchmarks.reports.peers import Row


class Steady:
    """A worker that always takes the same time."""

    def __init__(self, seconds):
        self._seconds = seconds
        self.works = []

    def seconds(self, work):
        self.works.append(work)
        return self._seconds


def test_only_a_peer_that_is_far_behind_skips_rounds():
    workers = {"slow": Steady(2.0), "close": Steady(1.3), "fastest": Steady(1.0), "ours": Steady(1.9)}
    times = peers.race(workers, Work(1, 4096, 64), rounds=3)
    assert times == {"slow": [2.0], "close": [1.3] * 3, "fastest": [1.0] * 3, "ours": [1.9] * 3}
    assert [worker.works[0] for worker in workers.values()] == [Work(1, 4096, 2)] * 4


def test_a_peer_is_shown_with_its_faster_back_end():
    rows = [Row("a, paged", "1", "", 0.5), Row("a, SDPA", "2", "", 1.0), Row("ours", "3", "4", 1.5)]
    assert peers.best_back_ends(rows) == [Row("a", "2", "", 1.0), rows[2]]


def test_the_plot_compares_with_the_fastest_peer_of_any_precision():
    def speeds(*figures):
        return peers.relative_speeds([Row("", x, floor, 0) for x, floor in zip(figures, ["", "", "9"], strict=True)])

    assert speeds("500 tokens/s", "1,000 tokens/s", "3,000 tokens/s") == [0.5, 1, 3]
    assert speeds("RTF 2.000", "RTF 4.000", "RTF 0.500") == [1, 0.5, 4]


def test_separate_runs_make_one_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "LATEST", tmp_path / "outputs" / "peers.json")
    speech, text = peers.MODELS.values()
    old, new = ({"work": [Row("peer", "1", "", 1.0), Row("ours", "2", "3", speedup)]} for speedup in (2.0, 3.0))
    peers.with_earlier_runs({text: old})
    peers.with_earlier_runs({speech: old})
    tables = peers.with_earlier_runs({speech: new})
    assert list(tables.items()) == [(speech, new), (text, old)]
    peers.plot(tables, tmp_path / "peers.png")
    assert (tmp_path / "peers.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "own",
    [{"model_type": "llama"}, {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 16}],
    ids=["dense", "mixture"],
)
def test_a_roofline_counts_the_matrices_that_transformers_builds(own):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 300, "head_dim": 32}
    config = sizes | {"num_attention_heads": 4, "num_key_value_heads": 2} | own
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))

    def count(part):
        """A mixture's router, which is named `gate`, is too small to count."""
        named = [(name, x) for name, x in model.named_parameters() if x.ndim > 1 and ".gate." not in name]
        return sum(x.numel() for name, x in named if part in name)

    assert floors.Weights.of(config)[:3] == (count("self_attn"), count("mlp"), count("lm_head"))
