"""The sites of a listed layer: their exports and their edits, against hooks on transformers' modules."""

import contextlib
import functools
import random

import pytest
import torch
import transformers

from omnirun import Request
from omnirun.engine.inputs import exports
from tests.helpers.hybrids import make_hybrid
from tests.helpers.support import SMOLLM2, TINY_TTS, assert_idle, build, download, in_mode, joined, load

CRAMPED = "scheduler.max_step_tokens=13", "scheduler.max_batch=4", "cache.block_size=4", "cache.num_blocks=14"
LISTED = 0, 3, 4, 7
LAYERS = f"runner.steering.layers={list(LISTED)}"
TINY = {"gemma2": {"head_dim": 12, "attn_logit_softcapping": 0.5, "sliding_window": 6}, "qwen3": {"head_dim": 12}}
ADDENDS = {"gpt2": ("attn", "mlp"), "gemma2": ("post_attention_layernorm", "post_feedforward_layernorm")}
PROMPT = random.Random(0).choices(range(3, 300), k=17)
EVERYTHING = ["hidden.*", "attention_out.*", "mlp_out.*", "attention.*"]


@torch.no_grad()
def reference(model, token_ids, prompt_length, steer):
    """Every export of these positions under hooks that carry out `steer`, and the logits."""
    tensors = {}

    def edit(layer, site, x):
        x = x.clone()
        for entry in steer:
            if (entry["layer"], entry.get("site", "input")) == (layer, site):
                phases = {"all": slice(None), "prompt": slice(prompt_length), "output": slice(prompt_length, None)}
                where = entry.get("positions", "all")
                rows = phases[where] if isinstance(where, str) else [n + prompt_length * (n < 0) for n in where]
                vector = entry.get("scale", 1) * entry["vector"]
                along = (x[0, rows] * vector).sum(-1, keepdim=True) / vector.square().sum(-1, keepdim=True)
                results = {"add": x[0, rows] + vector, "set": vector, "project_out": x[0, rows] - along * vector}
                x[0, rows] = results[entry.get("op", "add")]
        tensors[f"{site.replace('input', 'hidden')}.{layer}"] = x[0]
        return x

    def before(layer, module, args):
        return edit(layer, "input", args[0]), *args[1:]

    def after(layer, site, module, args, output):
        return (edit(layer, site, output[0]), *output[1:]) if isinstance(output, tuple) else edit(layer, site, output)

    family = model.config.model_type
    layers = model.transformer.h if family == "gpt2" else model.model.layers
    with contextlib.ExitStack() as hooks:
        for number, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(before, number)))
            addends = ADDENDS.get(family, ("linear_attn" if hasattr(layer, "linear_attn") else "self_attn", "mlp"))
            for site, name in zip(("attention_out", "mlp_out"), addends, strict=True):
                hook = functools.partial(after, number, site)
                hooks.enter_context(layer.get_submodule(name).register_forward_hook(hook))
        output = model(torch.tensor([token_ids]), output_attentions=True, output_hidden_states=True)
    attending = [number for number, layer in enumerate(layers) if not hasattr(layer, "linear_attn")]
    tensors |= {f"attention.{number}": x[0] for number, x in zip(attending, output.attentions, strict=True)}
    return tensors | {f"hidden.{len(layers)}": output.hidden_states[-1][0]}, output.logits[0]


def assert_like_hooks(model, request, result):
    assert result.error is None
    length = len(request.token_ids)
    tensors, logits = reference(model, request.token_ids + result.token_ids[:-1], length, request.steer or [])
    assert result.token_ids == logits[length - 1 :].argmax(1).tolist()[: request.max_tokens]
    assert len(result.tensors) >= len(request.export)
    for name, actual in result.tensors.items():
        whole = tensors[name]
        expected = {
            "all": whole,
            "prompt": whole[:, :length, :length] if whole.dim() == 3 else whole[:length],
            "output": whole[..., length:, :],
            "last": whole[..., -1:, :],
            "mean": whole.mean(-2, keepdim=True),
        }[request.export_positions or "all"]
        errors = (actual - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1)
        assert actual.shape == expected.shape, name
        assert errors.max() < 1e-3, name


def check_every_site(model, folder, mode):
    """The requests share a prompt, so one that took another's blocks from the prefix cache would go wrong."""
    assembly = build("ar", folder, *CRAMPED, LAYERS, mode=mode)
    vectors = torch.randn(3, model.config.hidden_size, generator=torch.Generator().manual_seed(1))
    a, b, _ = vectors
    steers = [
        [],
        [{"layer": 3, "op": "set", "positions": [9], "vector": a}],
        [{"layer": 3, "op": "set", "positions": [13], "vector": a}],
        [{"layer": 4, "site": "attention_out", "positions": [5, -1, 18], "vector": vectors, "scale": 2}],
        [{"layer": 7, "site": "mlp_out", "op": "set", "positions": "output", "vector": b}],
        [
            {"layer": 0, "vector": b},
            {"layer": 0, "op": "project_out", "vector": a},
            {"layer": 0, "vector": a, "positions": [2, 3]},
            {"layer": 3, "site": "attention_out", "op": "set", "vector": a, "positions": "prompt"},
            {"layer": 3, "site": "attention_out", "op": "project_out", "vector": b},
            {"layer": 4, "site": "mlp_out", "op": "project_out", "vector": vectors[:2], "positions": [1, 12]},
            {"layer": 4, "op": "project_out", "vector": b},
        ],
    ]
    fields = {"token_ids": PROMPT, "temperature": 0, "ignore_eos": True}
    batches = [
        [Request(**fields, max_tokens=8, steer=x, export=EVERYTHING, export_positions=rows) for x in steers]
        for rows in ("all", "output")
    ]
    for name in "attention.3", "mlp_out.3", "hidden.4":  # these stop early
        rows = "prompt", "last", "mean"
        batches.append(
            [Request(**fields, max_tokens=0, steer=steers[5], export=[name], export_positions=x) for x in rows]
        )
    rows = "prompt", "last", "mean"
    batches.append([Request(**fields, max_tokens=3, export=EVERYTHING, export_positions=x) for x in rows])
    results = [assembly.engine.generate(requests) for requests in batches]
    for request, result in zip(sum(batches, []), sum(results, []), strict=True):  # noqa: RUF017
        assert_like_hooks(model, request, result)
    counts = assembly.counts()
    assert counts["preemptions"]
    assert counts["prefix_hit_tokens"]
    assert not counts["recompiles"]
    assert bool(counts["graph_replays"]) == (mode == "graphs")
    if mode == "kernels" and model.config.model_type == "llama":  # the fused decoder's rows are exact
        [alone] = load("ar", folder, mode=mode).generate([Request(**fields, max_tokens=8, export=["hidden.*"])])
        assert all(torch.equal(results[0][0].tensors[name], x) for name, x in alone.tensors.items())
    assert_idle(assembly.loop)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("llama", "kernels"),
        ("qwen3", "pytorch"),
        ("gemma2", "kernels"),
        in_mode("qwen3", "graphs"),
        in_mode("gemma2", "graphs"),
        in_mode("qwen3", "compiled_pytorch", slow=True),
        in_mode("gemma2", "compiled", slow=True),
    ],
)
def test_sites_equal_hooks(make_text_model, family, mode):
    model, folder = make_text_model(family, num_hidden_layers=8, **TINY.get(family, {}))
    model.set_attn_implementation("eager")
    check_every_site(model, folder, mode)


@pytest.mark.parametrize("mode", ["kernels", in_mode("graphs"), in_mode("compiled", slow=True)])
def test_sites_equal_hooks_in_a_hybrid(make_text_model, mode):
    """Of the listed layers, 0 and 4 are recurrent, and 3 and 7 have the first and the second KV cache."""
    layer_types = (["linear_attention"] * 3 + ["full_attention"]) * 2
    model, folder = make_hybrid(make_text_model, "qwen3_5_text", num_hidden_layers=8, layer_types=layer_types)
    model.set_attn_implementation("eager")
    check_every_site(model, folder, mode)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "changes", "has_outputs"),
    [
        *((family, {}, True) for family in ("lfm2_moe", "olmo_hybrid", "bamba")),
        ("granitemoehybrid", {"num_local_experts": 0, "residual_multiplier": 0.25}, True),
        *((family, {}, False) for family in ("mamba2", "nemotron_h", "zamba2", "falcon_h1", "granitemoehybrid")),
    ],
)
def test_a_recurrent_layer_has_its_sites_or_says_why_not(make_text_model, family, changes, has_outputs, dtype):
    folder = make_hybrid(make_text_model, family, **changes)[1]
    engine = load("ar", folder, "runner.steering.layers=[0]", f"model.dtype={dtype}", mode="kernels")
    steer = [{"layer": 0, "op": "set", "vector": torch.ones(48), "positions": [3]}]
    inputs, outputs, pattern = engine.generate(
        Request(token_ids=PROMPT, max_tokens=0, steer=steer, export=names)
        for names in (["hidden.0"], ["hidden.0", "attention_out.0", "mlp_out.0", "hidden.1"], ["attention.*"])
    )
    assert (inputs.tensors["hidden.0"][3] == 1).all()
    if has_outputs:
        addends = (outputs.tensors[f"{site}.0"] for site in ("hidden", "attention_out", "mlp_out"))
        assert torch.equal(sum(x.to(getattr(torch, dtype)) for x in addends).float(), outputs.tensors["hidden.1"])
    else:
        assert "no such pair in layer 0" in outputs.error
    if family == "falcon_h1":  # it has attention beside each mixer
        assert pattern.tensors["attention.0"].shape == (4, len(PROMPT), len(PROMPT))
    else:
        assert "no attention pattern" in pattern.error


@pytest.mark.extended
@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2"])
def test_sites_equal_hooks_in_published_models(name):
    folder = download(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    check_every_site(model, folder, "kernels")


@pytest.fixture(scope="module")
def listed(tiny_llama):
    settings = "runner.steering.layers=[1]", "runner.steering.max_vectors=3", "cache.block_size=4"
    return build("ar", tiny_llama, *settings, mode="kernels")


def test_the_blocks_before_a_patch_are_shared(listed):
    listed.engine.generate([Request(token_ids=PROMPT, max_tokens=1)])
    before = listed.counts()["prefix_hit_tokens"]
    steer = [{"layer": 1, "positions": [11], "vector": torch.ones(48)}]
    listed.engine.generate([Request(token_ids=PROMPT, max_tokens=1, steer=steer)])
    assert listed.counts()["prefix_hit_tokens"] - before == 8


def test_a_stream_gets_its_patterns_whole(listed):
    request = Request(token_ids=PROMPT, max_tokens=4, ignore_eos=True, export=["attention.1", "mlp_out.1"])
    [whole] = listed.engine.generate([request])
    torch.testing.assert_close(joined(list(listed.engine.stream(request))).tensors, whole.tensors)
    [refusal] = listed.engine.open(request)
    assert "open request" in refusal.error


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"export": ["mlp_out.0"]}, "runner.steering.layers is [1]"),
        ({"export": ["attention.99"]}, "has no attention.99"),
        ({"export": ["attention.1"], "max_tokens": 200}, "the limit is 0 MB"),
        ({"steer": [{"site": "mlp"}]}, "site"),
        ({"steer": [{"positions": [3]}]}, "from -2 to 2"),
        ({"steer": [{"positions": [1, -1]}]}, "twice"),
        ({"steer": [{"positions": [0, 1, 2], "vector": torch.ones(2, 48)}]}, "shape [2, 48]"),
        ({"steer": [{"op": "project_out", "vector": torch.zeros(48)}]}, "zeros"),
        ({"steer": [{"op": "project_out"}] * 2}, "second project_out"),
        ({"steer": [{"positions": [0, 1, 2], "vector": torch.eye(3, 48)}, {"site": "mlp_out"}]}, "max_vectors"),
    ],
)
def test_a_bad_site_fails_alone(listed, monkeypatch, fields, message):
    monkeypatch.setattr(exports, "MAX_PATTERN_MB", 0)
    steer = [{"layer": 1, "vector": torch.ones(48)} | entry for entry in fields.get("steer", ())]
    plain = {"token_ids": [5, 6], "max_tokens": 2, "ignore_eos": True}
    bad, good = listed.engine.generate([Request(**plain | fields | {"steer": steer}), Request(**plain)])
    assert message in bad.error
    assert len(good.token_ids) == 2


def test_a_talker_has_the_same_sites():
    """The fused decoder and the plain layers are separate code, and the outputs must add up to the next input."""
    results = []
    for mode in "kernels", "pytorch":
        engine = load("ar_mtp", TINY_TTS, "runner.steering.layers=[0]", mode=mode)
        steer = [
            {
                "layer": 0,
                "site": "mlp_out",
                "op": "set",
                "vector": torch.ones(engine.info()["hidden_size"]),
                "positions": [-1],
            }
        ]
        results += engine.generate(
            [Request(text="Hi.", max_tokens=3, min_tokens=3, temperature=0, steer=steer, export=EVERYTHING)]
        )
    fused, plain = (result.tensors for result in results)
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(fused["hidden.0"] + fused["attention_out.0"] + fused["mlp_out.0"], fused["hidden.1"])
    assert (fused["mlp_out.0"][-3] == 1).all()
