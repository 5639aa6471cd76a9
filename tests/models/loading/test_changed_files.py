"""A loaded engine does not depend on the files that it was loaded from."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import torch
from safetensors.torch import save_file

from omnirun import ConfigError, Request, models
from omnirun.models.families.llama import model as llama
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
def test_a_large_table_with_and_without_room_in_the_cache(large_table_llama, tmp_path, monkeypatch, room_gb):
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMNIRUN_CACHE_GB", room_gb)
    folder = copy_checkpoint(large_table_llama, tmp_path / "model")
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


def empty(path):
    path.write_bytes(b"")


def overwrite_keeping_size_and_time(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [empty, overwrite_keeping_size_and_time, Path.unlink])
def test_a_file_that_changes_between_taking_a_tensor_and_reading_it_is_refused(tiny_llama, change, tmp_path):
    folder = copy_checkpoint(tiny_llama, tmp_path / "model")
    load("ar", folder, SMALL).close()  # so that the file's time is in the past
    table = FileWeights(folder, lazy=True).take("model.embed_tokens.weight", (300, 48))
    assert_unmapped(folder)
    change(folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"model\.safetensors changed while the model was loading"):
        table.sum()


def load_while_saving(context, name):
    model = llama.load(context)
    with (context.checkpoint.folder / name).open("a") as file:
        file.write(" ")
    return model


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_changes_after_it_was_read_is_refused_until_the_load_ends(tiny_llama, tmp_path, name):
    folder = copy_checkpoint(tiny_llama, tmp_path / "model")
    with pytest.raises(ConfigError, match=f"{name} changed while the model was loading"):
        load("ar", folder, SMALL, f"model.loader._target_={__name__}.load_while_saving", f"+model.loader.name={name}")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_of_an_unread_tensor_have_the_stored_values_and_read_nothing_until_used(tmp_path, mode):
    stored = {"a": torch.randn(6, 10).bfloat16(), "b": torch.tensor(3), "c": torch.empty(0, 2)}
    save_file(stored, tmp_path / "model.safetensors")
    views = [lambda x: x[2:5], lambda x: x.T, lambda x: x.reshape(3, 20)[1, ::3], lambda x: x.chunk(2, 1)[1]]
    with mode():
        files = FileWeights(tmp_path, lazy=True)
        lazy = {name: files.take(name, tensor.shape) for name, tensor in stored.items()}
        torch.testing.assert_close({name: tensor.clone() for name, tensor in lazy.items()}, stored, atol=0, rtol=0)
        for view in [*views, lambda x: x.T.reshape(-1), lambda x: x.float()]:
            assert torch.equal(view(lazy["a"]).clone(), view(stored["a"]))
        empty(tmp_path / "model.safetensors")
        assert [view(lazy["a"]).shape for view in views] == [view(stored["a"]).shape for view in views]


def test_a_load_runs_no_op_on_an_unread_tensor():
    """The first such op makes torch import DTensor and sympy, which would slow every start."""
    code = "import sys, omnirun; omnirun.load('ar_mtp', *sys.argv[1:]); assert 'sympy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, f"model.path={TINY_BASE}", "compile=eager", SMALL], check=True)
