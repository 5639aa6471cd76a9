"""model.quantize and model.codec_dtype, from the config to the output."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omnirun import Request
from omnirun.errors import ConfigError
from omnirun.kernels import quantized
from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.packing import Format, format_of
from tests.helpers.support import TINY_TTS, build, copy_checkpoint, load

READ = Request(token_ids=list(range(3, 43)), max_tokens=0, export=["hidden"])


@pytest.fixture(scope="module")
def wide(make_text_model):
    """Its matrices have whole groups of inputs, except the MLP's second one at 8 bits."""
    return make_text_model("qwen2", hidden_size=64, intermediate_size=96)[1]


def hidden(folder, *overrides, mode="kernels"):
    return load("ar", folder, *overrides, mode=mode).generate([READ])[0].tensors["hidden"]


@pytest.mark.parametrize("mode", ["pytorch", "kernels", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("recipe", "least", "most"), [("int8", 0.002, 0.04), ("int4", 0.04, 0.25)])
def test_a_quantized_model_stays_near_transformers(wide, mode, recipe, least, most):
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(wide)(torch.tensor([READ.token_ids])).last_hidden_state[0]
    assert least < (hidden(wide, f"model.quantize={recipe}", mode=mode) - expected).norm() / expected.norm() < most


def test_the_cache_is_used_survives_damage_and_follows_the_checkpoint(wide, tmp_path, monkeypatch):
    calls, quantize, cache = [], quantized.quantize, tmp_path / "weights"
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path))
    monkeypatch.setattr(quantized, "quantize", lambda *inputs: calls.append(1) or quantize(*inputs))
    folder = copy_checkpoint(wide, tmp_path / "model")

    def run():
        calls.clear()
        return hidden(folder, "model.quantize=int4", mode="pytorch"), len(calls)

    cold, count = run()
    assert (count, len(list(cache.glob("*/*")))) == (8, 9)  # the last layer has 8 bits, so one matrix is unquantized
    torch.testing.assert_close(run(), (cold, 0), atol=0, rtol=0)
    damaged = next(path for path in cache.glob("*/*") if b"uint8" in path.read_bytes())
    damaged.chmod(0o644)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    torch.testing.assert_close(run(), (cold, 1), atol=0, rtol=0)
    damaged.chmod(0o644)
    damaged.write_bytes(damaged.read_bytes()[:-99] + bytes(99))
    torch.testing.assert_close(run(), (cold, 1), atol=0, rtol=0)

    tensors = load_file(wide / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] *= 2
    save_file(tensors, folder / "model.safetensors")
    changed, count = run()
    assert count == 8
    assert not torch.equal(changed, cold)

    monkeypatch.setenv("OMNIRUN_CACHE", str(folder / "config.json"))  # nothing can be written under a file
    torch.testing.assert_close(run(), (changed, 8), atol=0, rtol=0)


def test_quantizing_without_the_kernels_warns(wide, caplog):
    load("ar", wide, "model.quantize=int8")
    assert "saves memory and is slow" in caplog.text
    assert caplog.text.count("96 inputs stay unquantized") == 1


def test_without_a_compiler_no_weights_are_copied_and_quantizing_warns(wide, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path))
    assert build("ar", wide, mode="kernels").loop.runner.context.backend.weight_cache is None
    load("ar", wide, "model.quantize=int8", mode="kernels")
    assert "saves memory and is slow" in caplog.text


@pytest.mark.parametrize("bits", [8, 4])
def test_quantizing_ignores_the_default_dtype_and_keeps_a_bad_weight_visible(bits):
    weight = torch.randn(40, 128, generator=torch.Generator().manual_seed(0))
    weight[1, 5], weight[2, 70] = torch.nan, torch.inf
    expected = quantized.quantize(weight, bits)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(quantized.quantize(weight, bits), expected)
    finally:
        torch.set_default_dtype(torch.float32)
    output = linear(torch.ones(2, 3, 128), Linear(expected, None, 40))
    assert (~output.isfinite()).all(0).all(0).nonzero().flatten().tolist() == [1, 2]


@pytest.mark.parametrize("mode", ["pytorch", "kernels"])
def test_a_bfloat16_codec_changes_only_the_low_bits_of_the_audio(speech_engine, mode):
    request = Request(text="Hello there.", seed=0, max_tokens=20, ignore_eos=True)
    [exact], [narrow] = (
        x.generate([request])
        for x in (speech_engine, load("ar_mtp", TINY_TTS, "model.codec_dtype=bfloat16", mode=mode))
    )
    assert narrow.token_ids == exact.token_ids
    assert 25 < 20 * np.log10(np.linalg.norm(exact.audio) / np.linalg.norm(narrow.audio - exact.audio)) < 80


@pytest.mark.parametrize(("recipe", "narrowest"), [("int8", Format.INT8), ("int4", Format.INT4)])
def test_each_matrix_gets_the_bits_that_the_manual_gives(recipe, narrowest):
    model = build("ar_mtp", "bundled:demo_voice", f"model.quantize={recipe}", mode="kernels").loop.input_processor.model
    first, *_, last = model.backbone.modules
    mtp = model.speech.mtp

    def formats(*matrices):
        return {format_of(matrix.weight) for matrix in matrices}

    assert formats(first.qkv, first.out, *last.mlp, model.head, *mtp.heads) == {Format.INT8}
    assert formats(*first.mlp, mtp.decoder.modules[0].qkv, *mtp.decoder.modules[-1].mlp) == {narrowest}


def test_an_int16_codec_needs_the_cpu_kernels():
    with pytest.raises(ConfigError, match="int16 needs the CPU kernels"):
        load("ar_mtp", TINY_TTS, "model.codec_dtype=int16", mode="pytorch")


@pytest.mark.parametrize(("dtype", "decibels"), [("auto", 35), ("bfloat16", 35), ("int16", 60)])
def test_a_quantized_models_codec_stays_close_to_float32(dtype, decibels):
    request = Request(text="Hello there.", seed=0)
    [exact], [narrow] = (
        load("ar_mtp", "bundled:demo_voice", "model.quantize=int8", codec, mode="kernels").generate([request])
        for codec in ("model.codec_dtype=float32", f"model.codec_dtype={dtype}")
    )
    assert narrow.token_ids == exact.token_ids
    assert decibels < 20 * np.log10(np.linalg.norm(exact.audio) / np.linalg.norm(narrow.audio - exact.audio)) < 80
