"""Jobs and sweeps with scorers."""

import csv
import json
import math
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
import yaml

import omnirun
from omnirun import Request, quality
from omnirun.cli.main import main
from omnirun.jobs import engines, metrics
from omnirun.jobs.store import saved_config
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.sweeps import report as sweep_report
from tests.helpers import scorers
from tests.helpers.job_folders import SPEECH, write_rows
from tests.helpers.support import download, overrides
from tests.helpers.sweep_points import replace_processes

JOB = [*SPEECH, "input=in.jsonl", "output=out"]
PERPLEXITY = "+quality.ppl._target_=omnirun.quality.perplexity"
WER = "+quality.wer._target_=omnirun.quality.word_error_rate"


def scorer(name):
    return f"+quality.q._target_=tests.helpers.scorers.{name}"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    scorers.CALLS.clear()
    scorers.BUILT.clear()
    write_rows(tmp_path / "in.jsonl", {"text": "Hi."}, {"text": "Hello."})


@pytest.fixture
def points_here(monkeypatch):
    """Runs a sweep's points in this process, which is quicker."""
    replace_processes(monkeypatch)


def forbid_engines(monkeypatch):
    monkeypatch.setattr(engines, "assemble", lambda *_, **__: pytest.fail("an engine was started"))


def read_metrics(folder="out"):
    return json.loads(Path(folder, "metrics.json").read_text())


def scores(folder="out"):
    return [result.quality for result in omnirun.read_results(folder)]


def table(folder):
    with Path(folder, "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_scorer_gets_the_request_as_it_ran_and_the_whole_result():
    Path("book.txt").write_text("One. Two. Three.")
    rows = {"text_file": "book.txt", "split": "sentence", "topic": "a"}, {"text": "Hi.", "max_tokens": 2}, {"text": ""}
    write_rows(Path("in.jsonl"), *rows)
    job = [x for x in JOB if x != "request.seed=1"]
    assert main([*job, scorer("characters"), "+quality.q.scale=2", "request.export=[codes]", "shard_mb=1"]) == 1

    stored = omnirun.read_results("out")
    assert [result.quality for result in stored] == [{"q": 32}, {"q": 6}, {}]
    assert (read_metrics()["quality"], read_metrics()["quality_errors"]) == ({"q": 19}, 0)
    assert [(r.id, r.text, r.max_tokens) for r, _ in scorers.CALLS] == [("0", "One. Two. Three.", 3), ("1", "Hi.", 2)]
    assert len(stored[0].segments) == 3
    for (request, result), right in zip(scorers.CALLS, stored, strict=False):
        assert (request.seed, result.metadata) == (right.seed, right.metadata)
        np.testing.assert_array_equal(result.audio, right.audio)
        assert torch.equal(result.tensors["codes"], right.tensors["codes"])


def test_a_class_is_built_once_and_after_the_engines_figures_are_taken(monkeypatch):
    monkeypatch.setattr(metrics.resources, "peak_bytes", lambda: len(scorers.BUILT))
    monkeypatch.setattr(scorers.Heavy, "__call__", lambda *_: read_metrics()["wall_s"])
    assert main([*JOB, scorer("Heavy"), "+quality.q.mb=1"]) == 0
    assert scorers.BUILT == [1]
    assert read_metrics()["peak_memory_bytes"]["host"] == 0
    assert scores() == [{"q": read_metrics()["wall_s"]}] * 2


def test_a_resumed_job_scores_what_is_new_and_averages_all():
    assert main([*JOB, scorer("characters")]) == 0
    write_rows(Path("in.jsonl"), {"text": "Hi."}, {"text": "Hello."}, {"text": "Good morning"})
    assert main([*JOB, scorer("characters")]) == 0
    assert [request.id for request, _ in scorers.CALLS] == ["0", "1", "2"]
    assert (read_metrics()["requests"], read_metrics()["quality"]) == (1, {"q": 7})


def test_a_finished_folder_follows_its_scorers_without_generating(monkeypatch):
    assert main(JOB) == 0
    plain = {name: Path("out", name).read_bytes() for name in ("metrics.json", "results.jsonl", "omnirun.yaml")}
    assert b'"quality' not in b"".join(plain.values())
    forbid_engines(monkeypatch)

    def mean(*arguments):
        sys.modules.pop("mine", None)
        assert main(["--rerun", "out", "output=out", *arguments]) == 0
        assert read_metrics()["wall_s"] == json.loads(plain["metrics.json"])["wall_s"]
        assert scores() == [read_metrics()["quality"]] * 2
        return read_metrics()["quality"]["q"]

    Path("mine.py").write_text("def score(request, result, file, add=0): return int(open(file).read()) + add")
    Path("number").write_text("1")
    assert mean("+quality.q._target_=mine.score", "+quality.q.file=number") == 1
    assert mean("+quality.q.add=10") == 11
    Path("number").write_text("20")
    assert mean() == 30
    Path("mine.py").write_text(Path("mine.py").read_text() + " + 100")
    assert mean() == 130

    assert main([*JOB, "+quality.q=null"]) == 0
    del plain["omnirun.yaml"]
    assert saved_config.read(Path("out")).quality == {"q": None}
    assert {name: Path("out", name).read_bytes() for name in plain} == plain


def test_the_scores_of_a_scorer_that_is_not_named_are_kept(monkeypatch):
    def summary():
        return [read_metrics()[key] for key in ("quality", "quality_items", "quality_errors")]

    other = "+quality.r._target_=tests.helpers.scorers.characters", "+quality.r.scale=2"
    assert main([*JOB, scorer("characters")]) == 0
    assert main(JOB) == 0
    assert (scores(), summary()) == ([{"q": 3}, {"q": 6}], [{"q": 4.5}, {"q": 2}, 0])
    assert main([*JOB, *other]) == 0
    assert summary() == [{"q": 4.5, "r": 9}, {"q": 2, "r": 2}, 0]

    # A result loses its scores when it is made again, and when its metadata changes.
    next(path for path in sorted(Path("out").rglob("*.wav")) if path.stem == "1").unlink()
    assert main([*JOB, *other]) == 0
    assert scores() == [{"q": 3, "r": 6}, {"r": 12}]
    assert summary() == [{"q": None, "r": 9}, {"q": 1, "r": 2}, 0]
    forbid_engines(monkeypatch)
    write_rows(Path("in.jsonl"), {"text": "Hi."}, {"text": "Hello.", "topic": "a"})
    scorers.CALLS.clear()
    assert main([*JOB, scorer("characters")]) == 0
    assert [request.id for request, _ in scorers.CALLS] == ["1"]
    assert summary() == [{"q": 4.5, "r": None}, {"q": 2, "r": 1}, 0]

    assert main(["--rerun", "out", "output=out", "quality.q=null"]) == 0
    assert (scores(), summary()) == ([{"r": 6}, {}], [{"r": None}, {"r": 1}, 0])
    assert main(["--rerun", "out", "output=out", scorer("characters")]) == 0
    assert scores() == [{"q": 3, "r": 6}, {"q": 6}]


def test_a_scorer_that_fails_loses_nothing_and_runs_again(capsys, monkeypatch):
    good = {"np.float32(1)": 1, "torch.tensor([2])": 2, "np.True_": 1, "None": None}
    bad = ["1 / 0", "np.nan", "np.inf", "'0.5'", "np.ones(2)", "sys.exit(0)"]
    write_rows(Path("in.jsonl"), *({"text": "Hi.", "score": code} for code in [*bad, *good]))
    assert main([*JOB, scorer("from_metadata")]) == 1
    assert scores() == [{}] * 6 + [{"q": score} for score in good.values()]
    assert (read_metrics()["quality"], read_metrics()["quality_errors"]) == ({"q": None}, 6)
    errors = capsys.readouterr().err
    assert "quality.q failed on item '0': ZeroDivisionError" in errors
    assert "quality.q failed on item '3': it returned '0.5'" in errors

    forbid_engines(monkeypatch)
    assert main([*JOB, scorer("from_metadata")]) == 1
    assert len(scorers.CALLS) == 10 + 6
    write_rows(Path("in.jsonl"), *({"text": "Hi.", "score": code} for code in ["0"] * 6 + ["15", *list(good)[1:]]))
    assert main([*JOB, scorer("from_metadata")]) == 0
    assert (read_metrics()["quality"], read_metrics()["quality_items"]) == ({"q": 2}, {"q": 9})

    assert main([*JOB, scorer("Heavy"), "+quality.q.mb=-1"]) == 1
    assert "quality.q could not be constructed" in capsys.readouterr().err
    assert scores() == [{}] * 10
    assert main(JOB) == 0
    assert "quality_errors" not in read_metrics()
    assert "quality" not in saved_config.read(Path("out"))


def test_ctrl_c_keeps_the_scores_so_far():
    write_rows(Path("in.jsonl"), {"text": "A.", "score": "1"}, {"text": "B.", "score": "signal.raise_signal(2)"})
    assert main([*JOB, scorer("from_metadata")]) == 130
    assert scores() == [{"q": 1}, {}]
    assert "quality" not in read_metrics()


def test_an_item_that_changes_before_it_is_scored_gets_no_score(capsys):
    Path("book.txt").write_text("One.")
    write_rows(Path("in.jsonl"), {"text": "A.", "score": "open('book.txt', 'w').close()"}, {"text_file": "book.txt"})
    assert main([*JOB, scorer("from_metadata")]) == 1
    assert "has changed since it ran" in capsys.readouterr().err


def test_a_pipe_is_scored(monkeypatch):
    with Path("in.jsonl").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert main([*SPEECH, "input=-", "output=out", scorer("characters")]) == 0
    assert scores() == [{"q": 3}, {"q": 6}]


@pytest.mark.distributed
def test_the_results_of_rays_workers_are_scored(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    assert (
        subprocess.run([sys.executable, "-m", "omnirun", *JOB, scorer("characters"), "ray.workers=1"]).returncode == 0
    )
    assert scores() == [{"q": 3}, {"q": 6}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([PERPLEXITY], "Add request.logprobs=0."),
        ([PERPLEXITY, "request.logprobs=0", "request.max_tokens=0"], "Add request.prompt_logprobs=0."),
        ([PERPLEXITY, "request.logprobs=0", "+quality.ppl.of=input"], "'input' is not one of output, prompt"),
        ([WER], "this job makes none"),
        ([scorer("nothing")], "cannot import"),
        ([scorer("CALLS")], "not a function or a class"),
        ([scorer("characters"), "+quality.q.scael=2"], "It takes request, result, scale."),
        (["+quality.q._target_=fractions.Fraction"], "needs a method __call__"),
        ([scorer("characters"), "+quality.other.scale=2"], "quality.other needs a _target_"),
        ([scorer("characters"), "task=bench"], "task=bench stores none"),
        ([scorer("characters"), "task=serve"], "task=serve stores none"),
        ([scorer("characters"), "output_file=a.wav"], "Use output=FOLDER."),
        ([scorer("characters"), "bench.objective=[rtf,quality.r]"], "Add +quality.r._target_"),
        (["+quality._target_=a.b"], "a scorer needs a name"),
        (["+quality.q=a.b"], "quality names no scorer"),
        (["+quality=a.b"], "quality names no scorer"),
        (["+qualty.q._target_=a.b"], "Did you mean 'quality'"),
    ],
)
def test_what_cannot_be_scored_is_refused_at_once(arguments, message, capsys, monkeypatch):
    forbid_engines(monkeypatch)
    assert main(["+runner=ar", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("outputs").exists()


def test_a_missing_extra_is_refused_at_once(capsys, monkeypatch):
    forbid_engines(monkeypatch)
    monkeypatch.setitem(sys.modules, "jiwer", None)
    assert main([*JOB, WER]) == 2
    assert "pip install 'omnirun[whisper]'" in capsys.readouterr().err


@pytest.mark.parametrize("variable", [["+quality=high"], ["+quality.k=2", "request.top_k=${quality.k}"]])
def test_a_variable_may_be_named_quality(variable):
    assert main([*JOB, *variable]) == 0
    assert main(["--rerun", "out", "output=out"]) == 0
    assert "quality" not in read_metrics()


def test_perplexity_is_that_of_transformers(make_text_model):
    reference, folder = make_text_model()
    prompts = [[5, 9, 200, 31, 7], [17, 3, 88]]
    write_rows(Path("in.jsonl"), *({"token_ids": prompt} for prompt in prompts))
    job = "+runner=ar", *overrides(folder), "input=in.jsonl", "output=out", "request.max_tokens=6"
    sampling = "request.temperature=2", "request.top_k=20", "request.logprobs=2", "request.prompt_logprobs=0"
    of_prompt = PERPLEXITY.replace("ppl", "prompt"), "+quality.prompt.of=prompt"
    assert main([*job, *sampling, PERPLEXITY, *of_prompt]) == 0

    def expected(context, scored):
        labels = torch.tensor([[-100] * len(context) + scored])
        return math.exp(reference(torch.tensor([context + scored]), labels=labels).loss.item())

    for prompt, result in zip(prompts, omnirun.read_results("out"), strict=True):
        right = {"ppl": expected(prompt, result.token_ids), "prompt": expected([], prompt)}
        assert result.quality == pytest.approx(right, rel=1e-4)
        assert quality.perplexity(Request(), attrs.evolve(result, logprobs=None)) == result.quality["prompt"]


@pytest.mark.extended
def test_whisper_tells_the_right_words_from_the_wrong_ones(capsys):
    model = str(download("openai/whisper-tiny"))
    Path("text.md").write_text("# Good morning\n\nPlease [close](https://example.com/a/long/path) the door.")
    job = "+runner=ar_mtp", "compile=eager", "compile.cpu_kernels=true", "request.text_file=text.md", "request.seed=1"
    assert main([*job, "output=out", WER, f"+quality.wer.model={model}"]) == 0
    assert "Loading weights" not in capsys.readouterr().err
    [result] = omnirun.read_results("out")
    assert result.quality["wer"] < 0.2

    def rate(text, audio):
        spoken = omnirun.Result(id="", audio=audio, sample_rate=result.sample_rate)
        return quality.word_error_rate(Request(text=text), spoken, model=model)

    text = "Good morning. Please close the door."
    assert rate("Bananas.", result.audio) == 1
    assert rate(text, None) == 1
    assert rate("...", result.audio) is None
    beyond_whispers_window = np.pad(result.audio, (0, 28 * result.sample_rate))
    assert rate(f"{text} {text}", np.concatenate([beyond_whispers_window, result.audio])) < 0.4


@pytest.mark.extended
def test_a_text_in_ascii_letters_need_not_be_english(monkeypatch):
    """No voice here speaks German, so Whisper is made to hear it. Told that the speech is English, it translates."""
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperTokenizer

    model = str(download("openai/whisper-tiny"))
    tokenizer = WhisperTokenizer.from_pretrained(model)
    german = torch.tensor([tokenizer.convert_tokens_to_ids("<|de|>")])
    heard = {"english": "The train is late.", "de": "Der Zug kommt bald."}
    monkeypatch.setattr(WhisperForConditionalGeneration, "detect_language", lambda self, features: german)
    monkeypatch.setattr(
        WhisperForConditionalGeneration, "generate", lambda self, language, **_: [tokenizer.encode(heard[language])]
    )

    def rate(text, **fields):
        spoken = omnirun.Result(id="", audio=np.zeros(16_000, np.float32), sample_rate=16_000)
        return quality.word_error_rate(Request(text=text, **fields), spoken, model=model)

    assert rate("Der Zug kommt bald.") == 0
    assert rate("Der Zug kommt bald.", language="english") == 1
    assert rate("The train is early.") == 0.25


@pytest.mark.extended
def test_a_sweep_tabulates_and_plots_scores_of_the_results_that_it_has(points_here, monkeypatch, capsys):
    from matplotlib.figure import Figure

    sheets, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda sheet, *x, **y: sheets.append(sheet) or save(sheet, *x, **y))
    command = ["-m", *SPEECH, "input=in.jsonl", "request.top_k=1,50"]
    assert main(command) == 0
    forbid_engines(monkeypatch)
    assert main([*command, scorer("first_token")]) == 0

    [folder] = Path("multirun").iterdir()
    means = [np.mean([result.token_ids[0] for result in omnirun.read_results(folder / name)]) for name in "01"]
    assert [float(row["quality.q"]) for row in table(folder)] == means
    assert [row["parts.mtp_head"] for row in table(folder)] == ["eager"] * 2
    assert "quality.q" in capsys.readouterr().out
    [axes] = sheets[-1].axes
    assert {label.get_text(): label.xy for label in axes.texts} == {
        f"request.top_k={row['request.top_k']}": (float(row["rtf"]), mean)
        for row, mean in zip(table(folder), means, strict=True)
    }
    assert (folder / "quality.png").exists()

    assert main([*command, scorer("from_metadata")]) == 1
    assert [(row["quality.q"], row["quality_errors"]) for row in table(folder)] == [("", "2")] * 2
    assert not (folder / "quality.png").exists()


@pytest.mark.extended
def test_scorers_are_swept_like_any_setting(points_here):
    targets = scorer("characters") + ",tests.helpers.scorers.characters_per_word"
    assert main(["-m", *SPEECH, "text=Hi there", targets, "+quality.q.scale=2"]) == 0
    [folder] = Path("multirun").iterdir()
    assert [float(row["quality.q"]) for row in table(folder)] == [16, 8]


@pytest.mark.extended
def test_optuna_trades_quality_against_speed(points_here):
    optuna = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.direction=[minimize,minimize]"
    objective = scorer("characters"), "+quality.q.scale=interval(1,2)", "bench.objective=[quality.q,rtf]"
    assert main(["-m", *JOB, *optuna, *objective]) == 0
    solutions = yaml.safe_load(Path("out/optimization_results.yaml").read_text())["solutions"]
    measured = [[float(row["quality.q"]), float(row["rtf"])] for row in table("out")]
    assert min(measured) in [solution["values"] for solution in solutions]
    assert [q for q, _ in measured] == pytest.approx([4.5 * float(row["quality.q.scale"]) for row in table("out")])


def test_a_report_has_a_column_for_each_part_and_replaces_an_older_one(capsys, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    old = metrics.Meter().report({"counts": {}}, 0)
    new = old | {"parts": {"backbone": "kernel", "sampler": "eager"}}
    Path("out").mkdir()
    Path("out/sweep.csv").write_text("folder,ran_as,tokens_per_s,tokens_per_s_min\n")
    with LockedFolder(Path("out")) as root:
        for outcomes in [new], [old, new, "failed"]:
            sweep_report.write_report(root, [sweep_report.Point({"folder": "0"}, x) for x in outcomes])
    assert [(row["parts.backbone"], row["parts.sampler"]) for row in table("out")] == [
        ("", ""),
        ("kernel", "eager"),
        ("", ""),
    ]
    assert "parts.sampler" in capsys.readouterr().out
