"""Decoder layers from outside omnirun, against transformers' own layers with the same change."""

import copy
import weakref
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import nn

from omnirun import ConfigError, Request, models
from omnirun.runner import sections
from omnirun.runner.compile import aot
from tests.helpers.manual import import_example
from tests.helpers.support import TINY_TTS, build, in_mode, load

PROMPTS = [[5, 6, 7, 8, 9], [10, 11]]
COMPILED = pytest.param("compiled", marks=pytest.mark.extended)


@pytest.fixture(scope="module")
def llama(make_text_model):
    return make_text_model(num_hidden_layers=8)


@pytest.fixture
def builds(monkeypatch):
    """For each build that an engine looks up, the part that it is for."""
    parts, library_path = [], aot.library_path
    monkeypatch.setattr(aot, "library_path", lambda *x: parts.append(sections.current.name) or library_path(*x))
    return parts


def assert_like(engine, reference):
    requests = [Request(token_ids=x, max_tokens=6, ignore_eos=True, temperature=0, export=["hidden"]) for x in PROMPTS]
    for prompt, result in zip(PROMPTS, engine.generate(requests), strict=True):
        with torch.no_grad():
            output = reference(torch.tensor([prompt + result.token_ids[:-1]]), output_hidden_states=True)
        assert output.logits[0, len(prompt) - 1 :].argmax(1).tolist() == result.token_ids
        torch.testing.assert_close(result.tensors["hidden"], output.hidden_states[-1][0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["pytorch", "kernels", COMPILED, in_mode("graphs")])
def test_a_gate_on_each_mlp(llama, mode, tmp_path, builds):
    reference = copy.deepcopy(llama[0])
    gates = nn.ModuleList(nn.Linear(48, 1) for _ in reference.model.layers)
    save_file(gates.state_dict(), tmp_path / "gates")
    for layer, gate in zip(reference.model.layers, gates, strict=True):
        layer.mlp.register_forward_hook(lambda mlp, args, output, gate=gate: output * gate(args[0]).sigmoid())
    keys = "model.layer._target_=gated_layer.GatedLayer", f"+model.layer.gates={tmp_path / 'gates'}"
    assembly = build("ar", llama[1], *keys, "scheduler.max_batch=2", mode=mode)
    assert_like(assembly.engine, reference)
    assert assembly.parts["backbone"] == ("compiled" if mode == "compiled" else "eager")
    if mode == "compiled":  # two groups of four layers
        assert builds.count("backbone") == 1


class FromScratch(nn.Module):
    """Llama's layer in plain PyTorch, with nothing of omnirun's but the attention."""

    def __init__(self, context):
        super().__init__()
        spec = context.spec
        self.eps = spec.rms_norm_eps
        config = transformers.LlamaConfig(**{name: getattr(spec, name) for name in SIZES})
        self.inner = transformers.models.llama.modeling_llama.LlamaDecoderLayer(config, 0)
        shapes = {name: x.shape for name, x in self.inner.state_dict().items()}
        self.inner.load_state_dict({name: context.reader.tensor(name, *shape) for name, shape in shapes.items()})

    def forward(self, x, attention):
        inner = self.inner
        projections = inner.self_attn.q_proj, inner.self_attn.k_proj, inner.self_attn.v_proj
        normed = F.rms_norm(x, x.shape[1:], inner.input_layernorm.weight, self.eps)
        queries, keys, values = (project(normed).unflatten(1, (-1, attention.shape.dim)) for project in projections)
        cos, sin = attention.rope[attention.positions, :, None].unbind(1)

        def rotated(heads):
            first, second = heads.chunk(2, 2)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], 2)

        x = x + inner.self_attn.o_proj(attention(rotated(queries), rotated(keys), values).flatten(1))
        return x + inner.mlp(models.rms_norm(x, inner.post_attention_layernorm.weight, self.eps))


SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"


@pytest.mark.parametrize("mode", ["kernels", in_mode("compiled", slow=True)])
def test_a_layer_written_from_scratch(llama, mode):
    engine = load("ar", llama[1], f"model.layer._target_={__name__}.FromScratch", mode=mode)
    assert_like(engine, llama[0])
    assert engine.info()["parts"]["backbone"] == ("compiled" if mode == "compiled" else "eager")


def test_the_manuals_layer_speaks(tmp_path, monkeypatch, speech_engine):
    import_example("parts.md", "class SkippingLayer", tmp_path / "skipping.py", monkeypatch)
    request = Request(text="Hello.", seed=0, max_tokens=2, ignore_eos=True, export=["hidden.1", "hidden.2"])
    [stock] = speech_engine.generate([request])
    keys = "model.layer._target_=skipping.SkippingLayer", "+model.layer.without_mlp=[1]"
    [own] = load("ar_mtp", TINY_TTS, *keys, mode="kernels").generate([request])
    torch.testing.assert_close(own.tensors["hidden.1"][0], stock.tensors["hidden.1"][0], atol=1e-5, rtol=0)
    assert (own.tensors["hidden.2"][0] - stock.tensors["hidden.2"][0]).abs().max() > 0.01


def test_a_key_runs_the_python_decoder_on_the_cpp_products(llama, monkeypatch):
    reference = copy.deepcopy(llama[0])
    for layer in reference.model.layers:
        layer.mlp.register_forward_hook(lambda mlp, args, output: output / 2)
    whole = models.DecoderLayer.feed_forward
    monkeypatch.setattr(models.DecoderLayer, "feed_forward", lambda self, x: whole(self, x) / 2)
    fused = load("ar", llama[1], mode="kernels")
    assert_like(fused, llama[0])
    assert fused.info()["parts"]["backbone"] == "kernel"

    engine = load("ar", llama[1], "compile.fused_decoder=false", mode="kernels")
    with torch.profiler.profile() as profile:
        assert_like(engine, reference)
    assert engine.info()["parts"]["backbone"] == "eager"
    assert {"omnirun::linear_cpu", "omnirun::attend_cpu"} <= {event.name for event in profile.events()}


def test_a_model_that_has_no_native_decoder_refuses_a_layer(make_text_model):
    with pytest.raises(ConfigError, match=r"model\.layer is for the native decoder"):
        load("ar", make_text_model("olmo")[1], "model.layer._target_=gated_layer.GatedLayer")


class HalvedConfig(transformers.LlamaConfig):
    model_type = "halved"


class HalvedMLP(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) / 2


class HalvedForCausalLM(transformers.LlamaForCausalLM):
    config_class = HalvedConfig
    second_mlps: ClassVar = weakref.WeakSet()  # of the reference, and of the engine's own copy

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = HalvedMLP(config)
        self.second_mlps.add(self.model.layers[1].mlp)


@pytest.mark.parametrize("mode", ["kernels", COMPILED])
def test_a_class_that_is_registered_with_transformers(make_text_model, mode, builds):
    transformers.AutoConfig.register("halved", HalvedConfig, exist_ok=True)
    transformers.AutoModelForCausalLM.register(HalvedConfig, HalvedForCausalLM, exist_ok=True)
    reference, folder = make_text_model("halved", num_hidden_layers=3)
    assembly = build("ar", folder, mode=mode)
    assert_like(assembly.engine, reference)
    assert assembly.parts["backbone"] == ("compiled" if mode == "compiled" else "eager")
    if mode == "compiled":
        assert builds.count("backbone") == 1
        for mlp in HalvedForCausalLM.second_mlps:
            mlp.register_forward_hook(lambda mlp, args, output: -output)
        assert_like(assembly.engine, reference)
