"""The config keys, groups, presets and flags in the manual of commit 91ee38a are still taken.

`--cfg` shows only that Hydra knows a key. `task=save_voice` also checks every value's type, and loads no model.
"""

import json
import re
import socket
from pathlib import Path

import pytest
import yaml
from pinned import DATA, EAGER, FIRST_RELEASE, TEXT_MODEL, command, flattened, read_json, working_copy

import omnirun

# That release saved these configs, and they have every key that its manual lists.
SAVED_CONFIGS = {
    "ar": DATA / "release_91ee38a/finished_shards/omnirun.yaml",
    "ar_mtp": DATA / "release_91ee38a/finished_book/omnirun.yaml",
}
STAGE_GROUPS = "model", "runner", "device", "compile", "scheduler", "cache"
PRESETS = {
    "smollm2_135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "demo_voice": "bundled:demo_voice",
    "qwen3_tts_0_6b": "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice",
    "qwen3_tts_1_7b": "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice",
    "qwen3_tts_0_6b_base": "Qwen/Qwen3-TTS-12Hz-0.6B-Base",
    "qwen3_tts_1_7b_base": "Qwen/Qwen3-TTS-12Hz-1.7B-Base",
    "qwen3_tts_1_7b_design": "Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign",
    "qwen3_omni_30b": "Qwen/Qwen3-Omni-30B-A3B-Instruct",
    "csm_1b": "sesame/csm-1b",
    "orpheus_3b": "canopylabs/orpheus-3b-0.1-ft",
}
SAVE_VOICE = "task=save_voice", "request.voice=new", "request.ref_audio=recording.wav", "overwrite=true"
SAMPLING = {"temperature": 0.5, "top_k": 5, "top_p": 0.9}
SHARED_WITH_TALKER = SAMPLING | {
    **{"max_tokens": 4, "min_tokens": 1, "ignore_eos": True, "min_p": 0.1, "seed": 1, "export": ["hidden"]},
    **{"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1, "voice": "new"},
    "steer": [{"layer": 0, "vector": [0.5]}],
}
COLUMNS = (
    *("id", "text", "text_file", "messages", "token_ids", "audio", "max_tokens", "seed"),
    *("voice", "language", "instructions", "ref_audio", "ref_text"),
)
# A value for each key that has a null default. A stage's keys take the same ones.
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
    **{"threads": 1, "shard_mb": 1, "input_quoted": True, "server.voice_aliases": {"alloy": "new"}},
    **{"model.codec_path": "codec", "model.loader._target_": "json.loads", "input_columns.metadata": "topic"},
    **{f"input_columns.{field}": "column" for field in COLUMNS},
    **{"request.chat_template_kwargs": {"a": 1}, "request.continue_final_message": True, "request.prompt_logprobs": 1},
    **{"request.tools": [{"type": "function"}], "request.tool_choice": "auto", "request.parallel_tool_calls": False},
    **{"request.markup": "plain", "request.lexicon": {"a": "b"}, "request.paragraph_pause_s": 0.5},
    **{"request.speed": 2.0, "request.sample_rate": 8000, "request.trim_silence": True, "request.subtitles": "srt"},
}
# These take no other value beside those above. The test sees only that they are there.
LEFT_EMPTY = "runner.mtp_head", "runner.logits_processors", "ray.address", "output_file", "model.adapter"
OTHER_CHOICES = [
    ("model.dtype=float32", "model.codec_dtype=float32", "model.quantize=int4", "model.weights=random", "device=cpu"),
    ("model.dtype=bfloat16", "model.codec_dtype=bfloat16", "runner.hidden_exporter.dtype=model", "device=cuda"),
    ("model.dtype=float16", "request.audio_format=mp3", "request.export_positions=prompt", "device=cuda:1"),
    ("connector.role=encode", "connector.path=transfers", "request.split=auto", "request.export_positions=all"),
    ("connector.role=prefill", "connector.path=transfers", "request.audio_format=wav", "cache.prefix=false"),
]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(working_copy(FIRST_RELEASE, tmp_path))


def saved_values(runner):
    """The release's keys, each with the value that it saved. A stage has the keys of the runner that it is like."""
    if runner != "omni":
        return flattened(yaml.safe_load(SAVED_CONFIGS[runner].read_text()))
    values = {key: value for key, value in saved_values("ar").items() if not key.startswith(("model.", "runner."))}
    for stage, like in ("thinker", "ar"), ("talker", "ar_mtp"):
        for key, value in saved_values(like).items():
            if key.partition(".")[0] in STAGE_GROUPS:
                values[f"stages.{stage}.{key}"] = value
    return values | {"stages.talker.max_lead": 512}


def override(key, value):
    """Hydra's grammar is JSON without the quotes around a mapping's keys. Plain text needs no quotes either."""
    text = value if isinstance(value, str) else re.sub(r'"(\w+)":', r"\1:", json.dumps(value))
    return f"{key}={text}"


def printed_config(capsys, *arguments):
    assert command(*arguments) == 0
    return flattened(yaml.safe_load(capsys.readouterr().out))


@pytest.mark.parametrize("runner", ["ar", "ar_mtp", "omni"])
def test_every_key_takes_a_value(runner, capsys):
    saved = {key: value for key, value in saved_values(runner).items() if ".dims." not in key}  # these vary by preset
    values = {}
    for key, value in saved.items():
        in_stage = re.sub(r"^stages\.\w+\.", "", key)
        if in_stage not in LEFT_EMPTY:
            values[key] = VALUES.get(in_stage, value)
    assert None not in values.values()
    values["task.name"] = "save_voice"
    overrides = [override(key, value) for key, value in values.items()]

    assert saved.keys() <= printed_config(capsys, "--cfg", f"+runner={runner}").keys()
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
def test_saving_a_voice_checks_the_whole_config(key, capsys):
    """The other tests here rely on it."""
    assert command("+runner=omni", *SAVE_VOICE, "voices_dir=voices", f"{key}=wrong") == 2
    assert key.rpartition(".")[2] in capsys.readouterr().err


def test_every_choice_of_a_key_or_a_group_is_taken():
    groups = [(f"compile={name}",) for name in ("auto", "inductor", "eager")]
    stages = "stages.thinker.model=qwen3_omni_30b", "stages.talker.model=qwen3_tts_0_6b"
    for overrides in *OTHER_CHOICES, *groups:
        assert command("+runner=ar_mtp", *SAVE_VOICE, "voices_dir=voices", *overrides) == 0, overrides
    assert command("+runner=omni", *SAVE_VOICE, "voices_dir=voices", *stages) == 0


def test_every_preset_names_its_model(capsys):
    for name, path in PRESETS.items():
        assert printed_config(capsys, "--cfg", "+runner=ar", f"model={name}")["model.path"] == path
        assert command("+runner=ar", f"model={name}", *SAVE_VOICE, "voices_dir=voices") == 0


def test_a_finished_folder_is_finished_for_ray_too():
    """So no cluster is joined. The address is that of a socket which this test holds."""
    arguments = read_json(Path("jobs.json"))["finished_omni"]["arguments"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert command(*arguments, "ray.workers=2", f"ray.address=127.0.0.1:{unused.getsockname()[1]}") == 0


def test_every_flag_and_task_is_taken(capsys):
    for flag in "-h", "--help":
        assert command(flag) == 0
        assert "+runner=" in capsys.readouterr().out
    assert command("--version") == 0
    assert capsys.readouterr().out.strip() == omnirun.__version__
    for task in "generate", "bench", "serve", "save_voice", "warm_up":
        assert printed_config(capsys, "-c", "+runner=ar", f"task={task}")["task.name"] == task
    assert printed_config(capsys, "+runner=ar", "--multirun", "--cfg", "job")["task.name"] == "generate"


def test_a_sweep_of_benchmarks_writes_the_metrics_that_a_job_wrote(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(omnirun.__file__).parents[1]))
    bench = "bench.input_tokens=3", "bench.output_tokens=2", "bench.requests=2", "bench.warmup=0", "bench.repeats=1"
    assert command("-m", "+runner=ar_mtp", "task=bench", *bench, *EAGER, "output=sweep") == 0
    [point] = read_json(Path("sweep/sweep.json"))
    assert point["metrics"] == read_json(Path("sweep/0/metrics.json"))
    assert point["metrics"]["output_tokens"] == 4
    assert flattened(read_json(Path("finished_speech/metrics.json"))).keys() <= flattened(point["metrics"]).keys()


@pytest.mark.parametrize("source", ["text=Why?", "input=in.txt", "input=in.lst", "input=-"])
def test_every_kind_of_input_is_taken(source, monkeypatch):
    Path("in.txt").write_text("Why?\n")
    Path("in.lst").write_text("0|Why?\n")
    fields = "request.seed=1", "request.max_tokens=12", "request.temperature=1"
    with Path("in.txt").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert command("+runner=ar", *TEXT_MODEL, *EAGER, *fields, source, "output=out") == 0
    [result] = omnirun.read_results("out")
    assert result.text == omnirun.read_results("finished_text")[0].text
