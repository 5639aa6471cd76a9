"""A loaded engine does not depend on the files that it was loaded from."""

import gc
from pathlib import Path

import attrs
import pytest
import torch

from omnirun import ConfigError, Request, models
from omnirun.models.families.llama import model as llama
from omnirun.models.loading import weights
from omnirun.models.loading.weights import FileWeights
from tests.helpers.adapters import save_adapter
from tests.helpers.support import TINY_BASE, TINY_TTS, copy_checkpoint, load
from tests.helpers.tiny_talkers import TinyCsm, TinyOrpheus

READ = Request(token_ids=[5, 6, 7], max_tokens=2, temperature=0, export=["logits"])
SPEAK = Request(text="Hello.", max_tokens=7, temperature=0, export=["hidden"])
SMALL = "scheduler.max_batch=1"


def assert_unmapped(folder):
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()


def assert_unaffected(engine, request, folder):
    [before] = engine.generate([request])
    assert before.error is None
    assert_unmapped(folder)  # if it were mapped, what follows would kill the process
    for path in folder.rglob("*.safetensors"):
        path.write_bytes(b"")
    [after] = engine.generate([request])
    torch.testing.assert_close(after.tensors, before.tensors, atol=1e-5, rtol=0)


@pytest.mark.parametrize("mode", ["pytorch", "kernels"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_text_model(make_text_model, family, mode):
    _, folder = make_text_model(family, tie_word_embeddings=family == "gpt2")
    assert_unaffected(load("ar", folder, SMALL, mode=mode), READ, folder)


@pytest.mark.parametrize("room_gb", ["1", "0"])
def test_a_large_table_with_and_without_room_in_the_cache(tiny_llama, tmp_path, monkeypatch, room_gb):
    monkeypatch.setattr(weights, "_MAX_COPIED_BYTES", 0)
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMNIRUN_CACHE_GB", room_gb)
    folder = copy_checkpoint(tiny_llama, tmp_path / "model")
    assert_unaffected(load("ar", folder, SMALL, "model.quantize=int8"), READ, folder)


def test_an_adapter_that_replaces_tensors(make_text_model, tmp_path):
    model, folder = make_text_model()
    save_adapter(model, tmp_path, modules_to_save=["embed_tokens", "lm_head"])
    assert_unaffected(load("ar", folder, SMALL, f"model.adapter={tmp_path}"), READ, tmp_path)


def load_and_keep(context):
    reader = models.Reader(context.checkpoint.weights(), context.backend)
    table = reader.weights.take("model.embed_tokens.weight", (300, 48))
    norm = reader.stored("model.norm.weight", 48)
    return attrs.evolve(llama.load(context), embed=lambda rows, positions: table[rows[:, 0]] * norm)


class KeepingLayer(models.DecoderLayer):
    def __init__(self, context):
        torch.nn.Module.__init__(self)
        self.scale = context.reader.stored("input_layernorm.weight", 48)
        context.reader.weights.skip(context.reader.prefix)

    def forward(self, x, attention):
        return x * self.scale


@pytest.mark.parametrize(("key", "name"), [("loader", "load_and_keep"), ("layer", "KeepingLayer")])
def test_a_users_code_that_keeps_what_it_takes(tiny_llama, tmp_path, key, name):
    folder = copy_checkpoint(tiny_llama, tmp_path / "model")
    assert_unaffected(load("ar", folder, SMALL, f"model.{key}._target_={__name__}.{name}"), READ, folder)


def test_qwens_talkers(tmp_path, tiny_omni):
    custom = copy_checkpoint(TINY_TTS, tmp_path / "custom")
    assert_unaffected(load("ar_mtp", custom, SMALL), SPEAK, custom)
    for runner, source in ("ar_mtp", TINY_BASE), ("omni", tiny_omni.folder):
        folder = copy_checkpoint(source, tmp_path / runner)
        with load(runner, folder, SMALL):
            assert_unmapped(folder)


def test_csm(tmp_path):
    TinyCsm(tmp_path / "saved", codebooks=4, codebook_size=64)
    folder = copy_checkpoint(tmp_path / "saved", tmp_path / "model")
    assert_unaffected(load("ar_mtp", folder, SMALL), SPEAK, folder)


def test_orpheus(tmp_path):
    orpheus = TinyOrpheus(tmp_path)
    assert_unaffected(load("ar_mtp", orpheus.folder, orpheus.codec_key, SMALL), SPEAK, tmp_path)


def test_a_file_that_changes_during_the_load_is_refused(tiny_llama, tmp_path):
    folder = copy_checkpoint(tiny_llama, tmp_path / "model")
    files = FileWeights(folder)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(ConfigError, match="changed while the model was loading"):
        files.take("model.norm.weight", (48,))
    with pytest.raises(ConfigError, match="changed while the model was loading"):
        files.finish(unused=["*"])
