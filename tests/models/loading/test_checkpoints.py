"""Checkpoints as people really have them: each loads as it was meant to, or is refused for its real fault."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

from omnirun import ConfigError, Request
from omnirun.config.compose import compose
from omnirun.config.schema import ModelConfig
from omnirun.engine.startup.config import EngineConfig
from omnirun.models.loading import hub
from omnirun.models.loading.checkpoint import find_checkpoint, find_codec
from omnirun.models.text import tokenizer_files
from tests.helpers.adapters import save_adapter
from tests.helpers.support import SMOLLM2, TINY_TTS, build, copy_checkpoint, download, edit_json, load

COMMIT = "1" * 40
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return copy_checkpoint(tiny_llama, tmp_path / "model")


def test_yarn_lengthens_a_model_whose_config_keeps_its_old_length(make_text_model):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    model, folder = make_text_model("qwen2", max_position_embeddings=128, rope_scaling=yarn)
    edit_json(folder / "config.json", max_position_embeddings=32)
    token_ids = list(range(3, 123))
    with torch.no_grad():
        expected = model.model(torch.tensor([token_ids])).last_hidden_state[0]
    for overrides in [], ["model.max_len=128"]:
        [result] = load("ar", folder, *overrides).generate(
            [Request(token_ids=token_ids, max_tokens=0, export=["hidden"])]
        )
        torch.testing.assert_close(result.tensors["hidden"], expected, atol=1e-4, rtol=0)
    with pytest.raises(ConfigError, match="checkpoint's 128 positions"):
        load("ar", folder, "model.max_len=129")


def test_linear_scaling_allows_the_stretched_length(make_text_model):
    _, folder = make_text_model(rope_scaling={"rope_type": "linear", "factor": 2.0})
    lengths = [
        build("ar", folder, *overrides).loop.input_processor.max_len for overrides in ([], ["model.max_len=512"])
    ]
    assert lengths == [256, 512]


@pytest.mark.parametrize("keeps_old_files", [True, False])
def test_a_talkers_tokenizer_saved_again_by_transformers(tmp_path, speech_engine, keeps_old_files):
    folder = copy_checkpoint(TINY_TTS, tmp_path / "model")
    transformers.Qwen2TokenizerFast.from_pretrained(folder).save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config.pop("added_tokens_decoder", None)  # which only transformers 4 writes
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if not keeps_old_files:
        (folder / "vocab.json").unlink()
        (folder / "merges.txt").unlink()
    request = Request(text="Hello, 世界.", max_tokens=0, export=["hidden.0"])
    [ours], [expected] = load("ar_mtp", folder).generate([request]), speech_engine.generate([request])
    torch.testing.assert_close(ours.tensors, expected.tensors)


def test_pickled_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"weights in pytorch_model\.bin.*save_pretrained"):
        load("ar", folder)


def test_only_a_sentencepiece_tokenizer(folder, monkeypatch):
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    importlib = mock.Mock()  # for this module alone, since transformers remembers what is installed
    monkeypatch.setattr(tokenizer_files, "importlib", importlib)
    for spec, message in (None, "pip install sentencepiece protobuf"), (mock.Mock(), "transformers cannot make one"):
        importlib.util.find_spec.return_value = spec
        with pytest.raises(ConfigError, match=rf"has no tokenizer\.json.*{message}") as caught:
            load("ar", folder)
        assert "tiktoken" not in str(caught.value)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_clone_without_git_lfs(folder, name):
    (folder / name).write_text(LFS_POINTER)
    with pytest.raises(ConfigError, match=rf"{name} is only a Git LFS pointer"):
        load("ar", folder)


def test_mlx_quantized_weights(folder):
    edit_json(folder / "config.json", quantization={"group_size": 64, "bits": 4})
    with pytest.raises(ConfigError, match="stored quantized"):
        load("ar", folder)


def test_a_preset_pins_its_own_model_and_no_other(monkeypatch, tmp_path):
    def revision(*overrides):
        asked = []
        monkeypatch.setattr(hub, "download", lambda name, revision, **_: asked.append(revision) or tmp_path)
        find_checkpoint(EngineConfig.from_tree(compose(["+runner=ar_mtp", *overrides])).model, with_weights=False)
        return asked[0] and asked[0][:8]

    presets = [f"model=qwen3_tts_{name}" for name in ("0_6b", "0_6b_base", "1_7b", "1_7b_base", "1_7b_design")]
    assert list(map(revision, presets)) == ["85e237c1", "5d839924", "0c0e3051", "fd4b2543", "5ecdb673"]
    assert revision(presets[0], "model.revision=main") == "main"
    assert revision(presets[0], "model.path=me/my-voice") is None
    others = "model=csm_1b", "model=orpheus_3b", "model=qwen3_omni_30b"
    assert list(map(revision, others)) == ["c92a71e1", "4206a56e", "26291f79"]


def test_snac_is_pinned_for_any_talker_and_asked_only_for_files_that_it_has(monkeypatch, tmp_path):
    files = ["README.md", "config.json", "pytorch_model.bin"]
    asked = []

    def snapshot_download(repository, *, allow_patterns, revision, **_):
        matches = list(huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns))
        asked.append((revision[:8], matches))
        (tmp_path / revision).mkdir(exist_ok=True)
        for name in matches:
            (tmp_path / revision / name).touch()
        return tmp_path / revision

    info = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in files])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with mock.patch("time.monotonic", return_value=-3600):  # so that no other test shares the remembered answers
        find_codec(ModelConfig(path="my_fine_tune"), "hubertsiuzdak/snac_24khz", with_weights=True)
    assert asked == [("d73ad176", ["config.json"]), ("d73ad176", ["pytorch_model.bin"])]


def run_from_hub(tmp_path, **environment):
    """In a process of its own, because the hub's client reads its settings as it is imported."""
    command = [sys.executable, "-m", "omnirun", "+runner=ar", "model.path=makers/tiny", "compile=eager"]
    environment |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    job = "request.token_ids=[5]", "request.max_tokens=2"
    return subprocess.run([*command, *job], env=os.environ | environment, cwd=tmp_path, capture_output=True, text=True)


def test_a_gated_repository(tmp_path):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run = run_from_hub(tmp_path, HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert run.returncode == 2
    assert "is gated. Accept its licence at https://huggingface.co/makers/tiny" in run.stderr


def put_in_hub_cache(folder, repository, tmp_path):
    """The repository lists more files than the cache has."""
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    cache = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
    shutil.copytree(folder, cache / "snapshots" / COMMIT)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(COMMIT)
    listed = [*os.listdir(folder), "original/params.json", "original/tokenizer.model", "trainer_state.json"]
    write_tree_cache(str(cache), COMMIT, {name: TreeCacheEntry(size=1, blob_id=COMMIT) for name in listed})


def test_offline_with_a_cache_that_holds_only_what_is_read(tiny_llama, tmp_path):
    put_in_hub_cache(tiny_llama, "makers/tiny", tmp_path)
    run = run_from_hub(tmp_path, HF_HUB_OFFLINE="1")
    assert run.returncode == 0, run.stderr


def test_offline_with_an_adapter_and_its_base(make_text_model, tmp_path):
    model, folder = make_text_model()
    save_adapter(model, tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="makers/base")
    put_in_hub_cache(tmp_path / "adapter", "makers/tiny", tmp_path)
    put_in_hub_cache(folder, "makers/base", tmp_path)
    run = run_from_hub(tmp_path, HF_HUB_OFFLINE="1")
    assert run.returncode == 0, run.stderr


def test_a_model_that_was_fetched_by_its_branch_loads_offline(tmp_path):
    download(SMOLLM2)
    program = f"from omnirun.models.loading import hub; print(hub.download({SMOLLM2!r}, None, with_weights=False).name)"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    online, offline = (
        subprocess.check_output([sys.executable, "-c", program], env=environment | {"HF_HUB_OFFLINE": setting})
        for setting in "01"
    )
    assert online == offline
