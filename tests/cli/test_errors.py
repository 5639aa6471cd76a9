"""Each mistake gets exit status 2 and one message, which names the cause and the way out."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from omnirun.cli.main import main
from omnirun.parts import GumbelSampler
from tests.helpers.support import TINY_TTS, copy_checkpoint, edit_json, overrides

SPEECH = ["+runner=ar_mtp", *overrides(TINY_TTS)]


class Greedy(GumbelSampler):
    """It asks for more memory than an address space holds."""

    def __init__(self, config, context):
        torch.empty(2**60, dtype=torch.uint8)


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def check(arguments, *phrases):
        capsys.readouterr()
        assert main(arguments) == 2
        [message] = capsys.readouterr().err.splitlines()
        assert [phrase for phrase in phrases if phrase not in message] == [], message
        assert not (tmp_path / "outputs").exists()

    return check


@pytest.mark.parametrize(
    ("arguments", "cause", "way_out"),
    [
        ([], "no runner", "+runner=ar, +runner=ar_mtp"),
        (["+runner=tts"], "unknown runner 'tts'", "ar_mtp"),
        (["runner=ar"], "plus sign", "+runner=ar"),
        (["+runner=ar", "model=Qwen/Qwen3-0.6B"], "unknown model", "model.path"),
        ([*SPEECH, "request.temprature=1"], "unknown key 'request.temprature'", "'request.temperature'"),
        ([*SPEECH, "+scheduler.batch=1"], "unknown key 'scheduler.batch'", "'scheduler.max_batch'"),
        ([*SPEECH, "voice=ryan"], "unknown key 'voice'", "'request.voice'"),
        ([*SPEECH, "text=Hello", "there"], "'there' is not key=value", "Quote"),
        ([*SPEECH, "scheduler.max_batch=1,2"], "several values", "-m"),
        ([*SPEECH, "scheduler.max_batch=many"], "scheduler.max_batch", "Expected `int`"),
        ([*SPEECH, "scheduler.max_batch=2000000000"], "a batch of 2,000,000,000 needs", "Lower scheduler.max_batch"),
        ([*SPEECH, "runner.audio_streamer.chunk_frames=[2000000000]"], "needs at least", "chunk_frames"),
        ([*SPEECH, "cache.block_size=2000000000"], "has memory for 0", "cache.block_size"),
        ([*SPEECH, f"runner.sampler._target_={__name__}.Greedy"], "ran out of memory", "lower scheduler.max_batch"),
        ([*SPEECH, "model.dtype=int8"], "'int8' is not one of", "bfloat16"),
        ([*SPEECH, "model.quantize=none"], "'none' is not one of", "int4, null"),
        ([*SPEECH, "request.export=hidden"], "request.export", "[hidden]"),
        ([*SPEECH, "request.token_ids=[5]", "request.split=sentence"], "split has no effect on token_ids", "Remove"),
        ([*SPEECH, "device=mps"], "'mps' is not supported", "cpu"),
        ([*SPEECH, "device=0"], "'0' is not supported", "cuda:<index>"),
        ([*SPEECH, "device=cuda:99"], "not available", "device=cpu"),
        ([*SPEECH, "request.voice=nobody"], "unknown voice 'nobody'", "ryan"),
        ([*SPEECH, "text="], "text is empty", "Give something to say"),
        ([*SPEECH, "model.max_len=32", "text=" + "word " * 40], "limit is 32 positions (model.max_len)", "Shorten"),
        ([*SPEECH, "input=absent.txt"], "'absent.txt' is not a file", "Give a .txt"),
        ([*SPEECH, "model.path=./absent"], "'./absent' is not a folder", "config.json"),
        (["+runner=ar", *overrides(TINY_TTS)], "is a speech model", "+runner=ar_mtp"),
    ],
)
def test_a_bad_command(refused, arguments, cause, way_out):
    refused(arguments, cause, way_out)


@pytest.mark.parametrize("encoding", ["utf-16-le", "cp1252"])
def test_input_that_is_not_utf8(refused, tmp_path, encoding):
    (tmp_path / "in.txt").write_text("Café.\n", encoding=encoding)
    refused([*SPEECH, "input=in.txt"], "not UTF-8", "Save it as UTF-8", "input_encoding=")
    refused([*SPEECH, "input=in.txt", "input_encoding=ansi"], "input_encoding=ansi", "windows-1252")
    refused([*SPEECH, "input=in.txt", "input_format=pdf"], "input_format must be one of", "csv")


def test_a_cache_folder_that_inductor_cannot_use(refused, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path / "file" / "cache"))
    refused([*SPEECH, "compile=inductor"], "cannot be written", "OMNIRUN_CACHE")


def test_an_unknown_architecture(refused, tmp_path, tiny_llama):
    folder = copy_checkpoint(tiny_llama, tmp_path / "model")
    edit_json(folder / "config.json", model_type="mamba", architectures=["MambaForCausalLM"])
    refused(["+runner=ar", *overrides(folder)], "unsupported architecture MambaForCausalLM", "model.loader._target_")


@pytest.mark.parametrize("damage", ["missing", "truncated"])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "model.safetensors",
        "vocab.json",
        "merges.txt",
        "tokenizer_config.json",
        "speech_tokenizer/config.json",
        "speech_tokenizer/model.safetensors",
    ],
)
def test_a_damaged_checkpoint(refused, tmp_path, name, damage):
    path = copy_checkpoint(TINY_TTS, tmp_path / "model") / name
    content = path.read_bytes()
    path.unlink()
    if damage == "truncated":
        path.write_bytes(content[: len(content) // 2])
    refused([*SPEECH, "model.path=model"], name, "checkpoint")


def test_a_missing_shard(refused, make_text_model):
    _, folder = make_text_model(shard_size="40KB")
    (shard := sorted(folder.glob("model-*.safetensors"))[1]).unlink()
    refused(["+runner=ar", *overrides(folder)], f"{shard.name} is missing", "Download or copy")


def test_weights_that_do_not_fit_their_config(refused, tmp_path, tiny_llama):
    folder = copy_checkpoint(tiny_llama, tmp_path / "model")
    tensors = load_file(tiny_llama / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if k != "model.norm.weight"}, folder / "model.safetensors")
    refused(["+runner=ar", *overrides(folder)], "lacks the tensor model.norm.weight")
    edit_json(folder / "config.json", intermediate_size=64)
    refused(["+runner=ar", *overrides(folder)], "has shape [80, 48]", "implies [64, 48]")


def test_an_unreachable_hub(tmp_path):
    with socket.socket() as closed:  # bound and never listening, so it refuses every connection
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        command = [sys.executable, "-m", "omnirun", "+runner=ar", "compile=eager"]
        environment = {**os.environ, **hub, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    [message] = run.stderr.splitlines()
    assert run.returncode == 2
    assert "could not be downloaded" in message
    assert "set model.path to a local copy" in message
