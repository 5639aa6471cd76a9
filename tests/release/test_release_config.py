"""A release's config keys, groups, presets and flags are still taken.

`--cfg` shows only that Hydra knows a key. `task=save_voice` also checks every value's type, and loads no model.
"""

import json
import re
import socket
from pathlib import Path

import pytest
import yaml
from pinned import EAGER, TEXT_MODEL, command, each_release, flattened, read_json, working_copy

import omnirun

pytestmark = each_release

SAVE_VOICE = "task=save_voice", "request.voice=new", "request.ref_audio=recording.wav", "overwrite=true"
SAMPLING = {"temperature": 0.5, "top_k": 5, "top_p": 0.9}
SHARED_WITH_TALKER = SAMPLING | {
    **{"max_tokens": 4, "min_tokens": 1, "ignore_eos": True, "min_p": 0.1, "seed": 1, "export": ["hidden"]},
    **{"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1, "voice": "new"},
}
# A value for each key that has none by default. A stage's keys take the same ones.
VALUES = {
    **{"text": "Hello.", "input": "text.jsonl", "output": "out", "voices_dir": "voices"},
    **{"model.revision": "main", "model.quantize": "int8", "model.max_len": 64, "model.path": "text_model"},
    **{"scheduler.overlap": True, "cache.num_blocks": 64, "cache.prefix_mb": 1, "bench.requests": 2},
    **{"connector.role": "decode", "connector.path": "transfers", "ray.cpus": 1, "ray.gpus": 0},
    **{"runner.input_batch.context_buckets": [32, 64], "runner.input_batch.short_span": 16},
    **{"runner.capture.buckets": [1, 2], "runner.audio_streamer.max_batch": 2},
    **{f"request.{field}": value for field, value in SHARED_WITH_TALKER.items()},
    **{f"request.talker.{field}": value for field, value in SHARED_WITH_TALKER.items()},
    **{f"request.mtp.{field}": value for field, value in SAMPLING.items()},
    **{"request.id": "a", "request.priority": 1, "request.text": "Hello.", "request.text_file": "question.txt"},
    **{"request.messages": [{"role": "user", "content": "Hello."}], "request.token_ids": [5], "request.raw": True},
    **{"request.prompt_embeds": [[0.5]], "request.audio": "recording.wav", "request.additional_information": {"a": 1}},
    **{"request.stop": ["a"], "request.stop_token_ids": [5], "request.allowed_token_ids": [5, 6]},
    **{"request.logit_bias": {5: 1.0}, "request.bad_words": ["a", [5, 6]], "request.logprobs": 2},
    **{"request.json_schema": '{"type": "null"}', "request.regex": "a|b", "request.export_positions": "mean"},
    **{"request.language": "English", "request.instructions": "Calm.", "request.text_layout": "whole"},
    **{"request.split": "none", "request.audio_format": "opus", "request.clone": "in_context"},
    **{"request.ref_audio": "recording.wav", "request.ref_text": "Hello.", "request.speaker_embedding": [0.5]},
}
# The first two have no other value in a text model, and `ray.address` has a test of its own.
LEFT_EMPTY = "runner.mtp_head", "runner.logits_processors", "ray.address"
OTHER_CHOICES = [
    ("model.dtype=float32", "model.codec_dtype=float32", "model.quantize=int4", "model.weights=random", "device=cpu"),
    ("model.dtype=bfloat16", "model.codec_dtype=bfloat16", "runner.hidden_exporter.dtype=model", "device=cuda"),
    ("model.dtype=float16", "request.audio_format=mp3", "request.export_positions=prompt", "device=cuda:1"),
    ("connector.role=encode", "connector.path=transfers", "request.split=auto", "request.export_positions=all"),
    ("connector.role=prefill", "connector.path=transfers", "request.audio_format=wav", "cache.prefix=false"),
]


@pytest.fixture
def public(release, tmp_path, monkeypatch):
    """What was public in the release. The test runs in a copy of its files."""
    monkeypatch.chdir(working_copy(release, tmp_path))
    return read_json(release / "public.json")


def override(key, value):
    """Hydra's grammar is JSON without the quotes around a mapping's keys. Plain text needs no quotes either."""
    text = value if isinstance(value, str) else re.sub(r'"(\w+)":', r"\1:", json.dumps(value))
    return f"{key}={text}"


def printed_config(capsys, *arguments):
    assert command(*arguments) == 0
    return flattened(yaml.safe_load(capsys.readouterr().out))


@pytest.mark.parametrize("runner", ["ar", "ar_mtp", "omni"])
def test_every_key_takes_a_value(public, runner, capsys):
    values = {}
    for key, default in public["keys"][runner].items():
        in_stage = re.sub(r"^stages\.\w+\.", "", key)
        if in_stage not in LEFT_EMPTY and ".dims." not in key:  # the test of presets has those
            values[key] = VALUES[in_stage] if default is None else default
    values["task.name"] = "save_voice"
    overrides = [override(key, value) for key, value in values.items()]

    assert flattened(values).items() <= printed_config(capsys, "--cfg", f"+runner={runner}", *overrides).items()
    assert command(f"+runner={runner}", *overrides) == 0
    assert Path("voices/new.safetensors").exists()


@pytest.mark.parametrize(
    "key",
    [
        *("compile.cuda_graphs", "stages.thinker.scheduler.overlap", "stages.talker.runner.audio_streamer.max_batch"),
        *("stages.talker.model.max_len", "server.port", "bench.repeats", "ray.cpus", "ranks.count", "request.top_k"),
    ],
)
def test_saving_a_voice_checks_the_whole_config(public, key, capsys):
    """The other tests here rely on it."""
    assert command("+runner=omni", *SAVE_VOICE, "voices_dir=voices", f"{key}=wrong") == 2
    assert key.rpartition(".")[2] in capsys.readouterr().err


def test_every_choice_of_a_key_or_a_group_is_taken(public):
    groups = [(f"compile={name}",) for name in public["groups"]["compile"]]
    stages = "stages.thinker.model=qwen3_omni_30b", "stages.talker.model=qwen3_tts_0_6b"
    for overrides in *OTHER_CHOICES, *groups:
        assert command("+runner=ar_mtp", *SAVE_VOICE, "voices_dir=voices", *overrides) == 0, overrides
    assert command("+runner=omni", *SAVE_VOICE, "voices_dir=voices", *stages) == 0


def test_every_preset_names_its_model_and_takes_its_keys(public, capsys):
    for name, pinned in public["presets"].items():
        config = printed_config(capsys, "--cfg", "+runner=ar", f"model={name}")
        assert config["model.path"] == pinned["model.path"]
        assert pinned.keys() <= config.keys()
        assert command("+runner=ar", f"model={name}", *SAVE_VOICE, "voices_dir=voices") == 0


def test_a_finished_folder_is_finished_for_ray_too(public):
    """So no cluster is joined. The address is that of a socket which this test holds."""
    arguments = read_json(Path("jobs.json"))["finished_omni"]["arguments"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert command(*arguments, "ray.workers=2", f"ray.address=127.0.0.1:{unused.getsockname()[1]}") == 0


def test_every_flag_and_task_is_taken(public, capsys):
    assert public["flags"] == ["-h", "--help", "-m", "--multirun", "-c", "--cfg", "--version"]
    for flag in "-h", "--help":
        assert command(flag) == 0
        assert "+runner=" in capsys.readouterr().out
    assert command("--version") == 0
    assert capsys.readouterr().out.strip() == omnirun.__version__
    for task in public["groups"]["task"]:
        assert printed_config(capsys, "-c", "+runner=ar", f"task={task}")["task.name"] == task
    assert printed_config(capsys, "+runner=ar", "--multirun", "--cfg", "job")["task.name"] == "generate"


def test_a_sweep_of_benchmarks_writes_the_metrics_that_a_job_wrote(public, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(omnirun.__file__).parents[1]))
    bench = "bench.input_tokens=3", "bench.output_tokens=2", "bench.requests=2", "bench.warmup=0", "bench.repeats=1"
    assert command("-m", "+runner=ar_mtp", "task=bench", *bench, *EAGER, "output=sweep") == 0
    [point] = read_json(Path("sweep/sweep.json"))
    assert point["metrics"] == read_json(Path("sweep/0/metrics.json"))
    assert point["metrics"]["output_tokens"] == 4
    assert flattened(read_json(Path("finished_speech/metrics.json"))).keys() <= flattened(point["metrics"]).keys()


@pytest.mark.parametrize("source", ["text=Why?", "input=in.txt", "input=in.lst", "input=-"])
def test_every_kind_of_input_is_taken(public, source, monkeypatch):
    Path("in.txt").write_text("Why?\n")
    Path("in.lst").write_text("0|Why?\n")
    fields = "request.seed=1", "request.max_tokens=12", "request.temperature=1"
    with Path("in.txt").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert command("+runner=ar", *TEXT_MODEL, *EAGER, *fields, source, "output=out") == 0
    [result] = omnirun.read_results("out")
    assert result.text == omnirun.read_results("finished_text")[0].text
