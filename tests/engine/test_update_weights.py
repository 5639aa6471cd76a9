"""After `update_weights`, an engine gives what a fresh one gives on the saved weights."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omnirun import Request
from tests.helpers.hybrids import HYBRIDS, make_hybrid
from tests.helpers.support import SMOLLM2, TINY_TTS, build, copy_checkpoint, download, in_mode, joined, load

TEXT = Request(
    token_ids=list(range(5, 40)),
    max_tokens=8,
    temperature=0,
    ignore_eos=True,
    export=["hidden"],
    export_positions="output",
    logprobs=2,
)
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 12}  # it can be quantized, and keys end within a panel
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 12}


def trained(tensors):
    generator = torch.Generator().manual_seed(0)
    return {name: x.float() + 0.01 * torch.randn(x.shape, generator=generator) for name, x in tensors.items()}


def assert_like_fresh(engine, fresh, request=TEXT):
    [actual], [expected] = engine.generate([request]), fresh.generate([request])
    assert expected.error is None
    assert (actual.token_ids, actual.logprobs) == (expected.token_ids, expected.logprobs)
    torch.testing.assert_close(actual.tensors, expected.tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes", "settings", "mode"),
    [
        ("qwen2", {"tie_word_embeddings": True}, [], "pytorch"),
        ("qwen2", {"tie_word_embeddings": True}, [], "kernels"),
        ("qwen3", WIDE, ["model.dtype=bfloat16"], "kernels"),
        ("qwen3", WIDE | {"tie_word_embeddings": True}, ["model.quantize=int4"], "kernels"),
        ("qwen3_moe", EXPERTS, [], "kernels"),
        ("gemma2", {"head_dim": 12}, [], "kernels"),
        ("gpt2", {}, [], "kernels"),
        in_mode("gemma2", {"head_dim": 12}, [], "compiled", slow=True),
    ],
)
def test_an_update_in_two_halves_equals_a_fresh_engine(make_text_model, tmp_path, family, changes, settings, mode):
    """The checkpoint has 16 bits and the update 32. The halves cut through the matrices that the engine has joined."""
    folder = copy_checkpoint(make_text_model(family, **changes)[1], tmp_path / "model")
    file = folder / "model.safetensors"
    stored = {name: x.bfloat16() for name, x in load_file(file).items()}
    save_file(stored, file)
    engine = load("ar", folder, *settings, mode=mode)
    engine.generate([TEXT])  # fills the prefix cache
    tensors = trained(stored)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNIRUN_CACHE", str(tmp_path / "cache"))
        for half in 0, 1:
            engine.update_weights({name: tensors[name] for name in sorted(tensors, key=lambda x: x[::-1])[half::2]})
    assert not (tmp_path / "cache").exists()
    saved = copy_checkpoint(folder, tmp_path / "saved")
    save_file(tensors, saved / file.name)
    assert_like_fresh(engine, load("ar", saved, *settings, mode="kernels" if mode == "compiled" else mode))


@pytest.mark.parametrize(
    ("family", "mode"), [*((family, "kernels") for family in HYBRIDS), in_mode("qwen3_5_text", "compiled", slow=True)]
)
def test_a_hybrid_takes_new_mixers_and_forgets_its_saved_states(make_text_model, tmp_path, family, mode):
    model, folder = make_hybrid(make_text_model, family)
    assembly = build("ar", folder, mode=mode)
    assembly.engine.generate([TEXT])
    assembly.engine.generate([TEXT])
    hits = assembly.counts()["prefix_hit_tokens"]
    assert hits
    model.load_state_dict(trained(model.state_dict()))
    assembly.engine.update_weights(model.state_dict())
    model.save_pretrained(tmp_path)
    assert_like_fresh(assembly.engine, load("ar", tmp_path, mode=mode))
    assert assembly.counts()["prefix_hit_tokens"] == hits


@pytest.mark.parametrize("head_drafts", [0, 3])
def test_a_talker_is_updated(tmp_path, head_drafts):
    engine = load("ar_mtp", TINY_TTS, f"runner.speculation.head_drafts={head_drafts}", mode="kernels")
    tensors = trained(load_file(TINY_TTS / "model.safetensors"))
    engine.update_weights(tensors)
    saved = copy_checkpoint(TINY_TTS, tmp_path / "saved")
    save_file(tensors, saved / "model.safetensors")
    request = Request(text="Hello.", max_tokens=4, min_tokens=4, seed=1, export=["codes", "hidden"])
    assert_like_fresh(engine, load("ar_mtp", saved, mode="kernels"), request)


def test_a_bad_tensor_changes_nothing(make_text_model):
    model, folder = make_text_model(tie_word_embeddings=True)
    engine = load("ar", folder, mode="kernels")
    table = model.lm_head.weight
    for message, bad in {
        "Did you mean 'model.norm.weight'": {"norm.weight": torch.ones(48)},
        "has shape": {"model.norm.weight": torch.ones(47)},
        "finite": {"model.norm.weight": torch.tensor([torch.nan] + [1.0] * 47)},
        "dense tensor": {"model.norm.weight": [1.0] * 48},
        "different values": {"lm_head.weight": table, "model.embed_tokens.weight": table + 1},
    }.items():
        with pytest.raises(ValueError, match=message):
            engine.update_weights({"model.layers.0.input_layernorm.weight": torch.zeros(48)} | bad)
    assert_like_fresh(engine, load("ar", folder, mode="kernels"))


def test_no_request_sees_two_sets_of_weights(tiny_llama):
    engine = load("ar", tiny_llama, mode="kernels")
    request = Request(token_ids=[5, 6], max_tokens=200, temperature=0, ignore_eos=True)
    [before] = engine.generate([request])
    tensors = {name: -x for name, x in load_file(tiny_llama / "model.safetensors").items() if "mlp" in name}
    with engine.open(Request(token_ids=[5], max_tokens=1)) as live:
        next(iter(live))
        with pytest.raises(RuntimeError, match="open request"):
            engine.update_weights(tensors)
    stream = engine.stream(request)
    first = next(stream)
    engine.update_weights(tensors)
    assert joined([first, *stream]).token_ids == before.token_ids != engine.generate([request])[0].token_ids


@pytest.mark.extended
@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2"])
def test_a_published_model_takes_a_trainers_state_dict(tmp_path, name):
    """SmolLM2 drafts with a copy that the update leaves as it was."""
    folder = download(name)
    drafts = ["runner/drafter=self", "runner.speculation.adaptive=false"] if name == SMOLLM2 else []
    assembly = build("ar", folder, *drafts, mode="kernels")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data *= 1.01
    assembly.engine.update_weights(model.state_dict())
    model.save_pretrained(tmp_path)
    assert_like_fresh(assembly.engine, load("ar", tmp_path, "runner.drafter.max_tokens=0", mode="kernels"))
    assert bool(assembly.counts()["draft_tokens"]) == bool(drafts)
