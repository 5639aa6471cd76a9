"""The families that run on transformers' layers, and those beside them, against transformers."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omnirun import ConfigError, Request, kernels
from omnirun.config.schema import ModelConfig
from omnirun.jobs.metrics import engine_facts
from omnirun.models.families.generic.architecture import find_architecture
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.models.registry import default_dtype
from omnirun.system import machine
from tests.helpers.support import assert_idle, build, download, edit_json, in_mode, load
from tests.helpers.text_reference import greedy_reference

WINDOW = {"sliding_window": 9}
PHI3 = {"pad_token_id": 0, **WINDOW}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [2.0] * 6}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 20, **WINDOW}
GEMMA4 = {
    **WINDOW,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 300,
}
VARIANTS = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "pythia": ("gpt_neox", {}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}),
    "gemma2_small_heads": ("gemma2", {**GEMMA, "head_dim": 12, "attn_logit_softcapping": 0.5}),
    "gemma3": ("gemma3_text", {**GEMMA, "layer_types": ["sliding_attention", "full_attention"]}),
    "gemma4": ("gemma4_text", GEMMA4),
    "mistral": ("mistral", WINDOW),
    "phi3": ("phi3", PHI3),
    "phi3_longrope": ("phi3", {**PHI3, "rope_scaling": LONGROPE, "original_max_position_embeddings": 128}),
    "smollm3": ("smollm3", {"pad_token_id": 0, "no_rope_layer_interval": 2, "use_sliding_window": True, **WINDOW}),
    "olmo2": ("olmo2", {}),
    "qwen2_windows": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}),
    "ministral": ("ministral", {"head_dim": 12, "layer_types": ["full_attention", "sliding_attention"], **WINDOW}),
    "llama_gelu": ("llama", {"hidden_act": "gelu"}),
    "qwen3_dense_and_experts": ("qwen3_moe", {"num_experts": 4, "mlp_only_layers": [0], **EXPERTS}),
    "opt": ("opt", {"ffn_dim": 80, "word_embed_proj_dim": 48}),
    "phi_with_a_biased_head": ("phi", {}),
    "granite_multipliers": ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True, **WINDOW}),
    "shared_experts": (
        "glm4_moe",
        {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "head_dim": 12, **EXPERTS},
    ),
    "granite_experts": ("granitemoe", {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "gemma4_experts": (
        "gemma4_text",
        {**GEMMA4, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    ),
    "latent_attention": (
        "minicpm3",
        {"num_key_value_heads": 4, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 12}
        | {"kv_lora_rank": 16, "q_lora_rank": 16, "dim_model_base": 48},
    ),
}
MATRIX = [
    *((name, "kernels") for name in VARIANTS),
    *((name, "pytorch") for name in ("gpt2", "gemma2", "gemma3", "mistral", "mixtral")),
    ("gpt2", "compiled"),
    ("mixtral", "compiled"),
    in_mode("shared_experts", "compiled", slow=True),
    *(in_mode(name, "graphs") for name in ("gpt2", "gemma3", "gemma4", "phi3_longrope")),
    in_mode("gemma2_small_heads", "triton"),
    in_mode("gemma2", "compiled_cuda"),
]
CRAMPED = "scheduler.max_step_tokens=13", "scheduler.max_batch=4", "cache.block_size=4"


def check_in_traffic(assembly, model, prompts, count, **tolerance):
    """One prompt alone, then all together. Only a request that exports just its output can have prefix hits."""
    references = [greedy_reference(model, prompt, count) for prompt in prompts]

    def check(chosen, positions):
        fields = {"max_tokens": count, "temperature": 0, "export": ["hidden.*", "logits"]}
        requests = [Request(token_ids=prompts[n], export_positions=positions, **fields) for n in chosen]
        for n, result in zip(chosen, assembly.engine.generate(requests), strict=True):
            tokens, states, logits = references[n]
            assert result.token_ids == tokens
            first = len(prompts[n]) if positions == "output" else 0
            expected = {f"hidden.{layer}": x[first:] for layer, x in enumerate(states)} | {"logits": logits[first:]}
            torch.testing.assert_close(result.tensors, expected, **tolerance)

    check([0], "all")
    check(range(len(prompts)), "all")
    check([0, *range(len(prompts))], "output")
    counts = assembly.counts()
    assert counts["preemptions"]
    assert counts["prefix_hit_tokens"]
    assert not counts["recompiles"]
    assert_idle(assembly.loop)


@pytest.mark.parametrize(("variant", "mode"), MATRIX)
def test_tiny_checkpoints(make_text_model, variant, mode):
    family, changes = VARIANTS[variant]
    model, folder = make_text_model(family, **changes, eos_token_id=None)
    model.set_attn_implementation("eager")  # SDPA leaves the soft cap out
    if variant == "ministral":  # as it is published
        edit_json(folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    assembly = build("ar", folder, *CRAMPED, "cache.num_blocks=18", "model.max_len=128", mode=mode)
    assert engine_facts(assembly)["implementation"] == ("native" if variant == "mistral" else "transformers")
    assert assembly.loop.runner.forward.capturable == ((variant, mode) != ("mixtral", "pytorch"))
    if mode == "compiled":
        assert assembly.engine.info()["parts"]["backbone"] == "compiled"
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 300), k=length) for length in (40, 1, 17, 23)]
    check_in_traffic(assembly, model, prompts, 4 if mode == "triton" else 12, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("openai-community/gpt2", "transformers"),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", "native", marks=pytest.mark.slow),
    ],
)
def test_published_checkpoints(name, implementation):
    folder = download(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = [
        "Name the colour: " + "red, green, " * 9,
        "The",
        "天空为什么是蓝色的？",
        "Once upon a time, in a cold land,",
    ]
    prompts = [tokenizer.encode(text) for text in texts]
    assembly = build("ar", folder, *CRAMPED, f"cache.num_blocks={len(prompts[0]) // 4 + 5}", mode="kernels")
    engine = assembly.engine
    assert engine.info()["implementation"] == implementation
    assert [engine.tokenize(text) for text in texts] == prompts
    check_in_traffic(assembly, model, prompts, 12, atol=1e-3, rtol=1e-4)

    for prompt, result in zip(
        prompts, engine.generate(Request(text=x, raw=True, max_tokens=0, prompt_logprobs=0) for x in texts), strict=True
    ):
        with torch.no_grad():
            logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(1)
        expected = logprobs[range(len(prompt) - 1), prompt[1:]].tolist()
        assert [own["logprob"] for (own,) in result.prompt_logprobs[1:]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@torch.no_grad()
def test_pythia_is_no_further_from_float64_than_transformers_is():
    """Its attention scores are so large that float32 itself is off by thousandths."""
    folder = download("EleutherAI/pythia-70m")
    engine = load("ar", folder, *CRAMPED, mode="kernels")
    prompt = engine.tokenize("Name the colour: " + "red, green, " * 9)
    models = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=x) for x in (torch.float64, torch.float32)
    )
    (tokens, exact, _), (_, theirs, _) = (greedy_reference(model, prompt, 12) for model in models)
    [result] = engine.generate([Request(token_ids=prompt, max_tokens=12, export=["hidden"])])
    assert result.token_ids == tokens
    assert (result.tensors["hidden"] - exact[-1]).norm() < 2 * (theirs[-1] - exact[-1]).norm()


def test_longrope_takes_the_long_frequencies_only_when_asked_for_a_long_context(make_text_model):
    model, folder = make_text_model("phi3", pad_token_id=0, rope_scaling=LONGROPE, original_max_position_embeddings=32)
    assert load("ar", folder).info()["max_len"] == 32
    prompt = list(range(3, 60))
    engine = load("ar", folder, "model.max_len=256", "scheduler.max_step_tokens=8")
    [result] = engine.generate([Request(token_ids=prompt, max_tokens=0, export=["logits"])])
    torch.testing.assert_close(result.tensors["logits"], model(torch.tensor([prompt])).logits[0], atol=1e-4, rtol=0)


def test_the_language_model_of_a_multimodal_gemma(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {**sizes, "vocab_size": 300, "num_key_value_heads": 1, "max_position_embeddings": 64, **GEMMA}
    vision = {**sizes, "image_size": 8, "patch_size": 4}
    torch.manual_seed(0)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    prompt = list(range(3, 30))
    [result] = load("ar", tmp_path).generate([Request(token_ids=prompt, max_tokens=0, export=["logits"])])
    torch.testing.assert_close(result.tensors["logits"], model(torch.tensor([prompt])).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gemma_4_runs_on_its_ids(make_text_model, tmp_path, dtype):
    """It is multimodal, as published. Two tokens share an embedding, which so cannot tell their ids."""
    text, _ = make_text_model("gemma4_text", **GEMMA4)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 8}
    config = transformers.Gemma4Config(text_config=text.config, vision_config=vision)
    model = transformers.Gemma4ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    table = model.get_input_embeddings().weight.data
    table[5] = table[6]
    model.save_pretrained(tmp_path)
    asked = {"token_ids": [4, 5, 6]}, {"prompt_embeds": table[4:7]}
    engine = load("ar", tmp_path, f"model.dtype={dtype}")
    result, refused = engine.generate(Request(max_tokens=0, export=["logits"], **fields) for fields in asked)
    expected = model(torch.tensor([[4, 5, 6]])).logits[0]
    assert (result.tensors["logits"] - expected).norm() / expected.norm() < (1e-4 if dtype == "float32" else 0.05)
    assert "layers read token ids" in refused.error


def test_a_bfloat16_checkpoint_runs_in_full_float32(make_text_model, tmp_path):
    """Gemma scales its embeddings by a square root, which must not be rounded to the stored dtype."""
    make_text_model("gemma2", **GEMMA)[0].bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation="eager"
    )
    prompt = list(range(3, 30))
    [result] = load("ar", tmp_path).generate([Request(token_ids=prompt, max_tokens=0, export=["logits"])])
    torch.testing.assert_close(result.tensors["logits"], model(torch.tensor([prompt])).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("setting", ["model.dtype=bfloat16", "model.quantize=int8"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_narrow_weights_stay_close(make_text_model, family, setting):
    model, folder = make_text_model(family, hidden_size=64, intermediate_size=128, head_dim=16)
    prompt = list(range(3, 30))
    expected = model(torch.tensor([prompt])).logits[0]
    for _ in "packed", "read from the cache":
        engine = load("ar", folder, setting, mode="kernels")
        [result] = engine.generate([Request(token_ids=prompt, max_tokens=0, export=["logits"])])
        assert 1e-4 < (result.tensors["logits"] - expected).norm() / expected.norm() < 0.05


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_experts_are_quantized_and_stay_close(make_text_model, dtype, monkeypatch):
    """Every row uses every expert, so that rounding cannot change the choice."""
    experts = {"num_local_experts": 3, "num_experts_per_tok": 3}
    model, folder = make_text_model("mixtral", hidden_size=64, intermediate_size=128, head_dim=16, **experts)
    prompt = list(range(3, 30))
    expected = model(torch.tensor([prompt])).logits[0]
    quantized, quantize = [], kernels.quantized.quantize
    monkeypatch.setattr(kernels.quantized, "quantize", lambda x, bits: quantized.append(x.shape) or quantize(x, bits))
    for _ in "packed", "read from the cache":
        assembly = build("ar", folder, "model.quantize=int8", f"model.dtype={dtype}", mode="kernels")
        [result] = assembly.engine.generate([Request(token_ids=prompt, max_tokens=0, export=["logits"])])
        assert (result.tensors["logits"] - expected).norm() / expected.norm() < 0.05
    assert quantized.count((3 * 64, 128)) == model.config.num_hidden_layers  # every expert's last matrix, and only once


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_base_model_exports_and_does_not_generate(make_text_model, tmp_path, family):
    model = make_text_model(family)[0].base_model
    model.save_pretrained(tmp_path)
    engine = load("ar", tmp_path)
    prompt = [5, 6, 7]
    asked = [{"export": ["hidden"]}, {"max_tokens": 1}, {"prompt_logprobs": 0}, {"export": ["logits"]}]
    read, *refused = engine.generate(Request(token_ids=prompt, **fields) for fields in asked)
    torch.testing.assert_close(read.tensors["hidden"], model(torch.tensor([prompt]))[0][0], atol=1e-4, rtol=0)
    assert all("no language-model head" in result.error for result in refused)
    assert engine.info()["vocab_size"] is None


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_base_model_with_tied_embeddings_has_a_head(make_text_model, tmp_path, family):
    model, _ = make_text_model(family, tie_word_embeddings=True)
    model.base_model.save_pretrained(tmp_path)
    [result] = load("ar", tmp_path).generate([Request(token_ids=[5, 6, 7], max_tokens=5)])
    assert result.token_ids == greedy_reference(model, [5, 6, 7], 5)[0]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mamba", {}, r"MambaForCausalLM: .* a kind of state that omnirun lacks \(MambaMixer\)"),
        ("minimax", {"num_local_experts": 2}, "MiniMaxForCausalLM: its layers of the type linear_attention keep"),
        ("rwkv", {}, "RwkvForCausalLM"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "GptOssForCausalLM: .* sinks"),
        ("llama", {"is_causal": False}, "LlamaForCausalLM: its attention is neither causal"),
        ("bloom", {}, "BloomForCausalLM"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "Gemma3ForCausalLM"),
    ],
)
def test_what_cannot_be_run_exactly_is_refused_by_name(make_text_model, family, changes, message):
    with pytest.raises(ConfigError, match=f"unsupported architecture {message}"):
        load("ar", make_text_model(family, **changes)[1])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "llama", "is_causal": False}, "neither causal"),
        ({"model_type": "olmo2", "is_causal": False}, "neither causal"),
        ({"model_type": "gemma3", "text_config": {"is_causal": False}}, "neither causal"),
        ({"model_type": "gemma3n_text"}, "several hidden states"),
    ],
)
def test_the_config_alone_refuses_what_a_trial_run_could_miss(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=reason):
        find_architecture(find_checkpoint(ModelConfig(path=str(tmp_path)), with_weights=False))


def test_a_config_may_hold_an_infinity(tmp_path):
    config = {"model_type": "bamba", "architectures": ["BambaForCausalLM"]}
    for infinity in float("inf"), {"__float__": "Infinity"}:
        (tmp_path / "config.json").write_text(json.dumps(config | {"time_step_limit": [0.0, infinity]}))
        found = find_architecture(find_checkpoint(ModelConfig(path=str(tmp_path)), with_weights=False))
        assert found.config.time_step_limit[1] == float("inf")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["shifts_tokens", "counts_positions", "scales_logits"])
def test_a_model_that_no_config_gives_away_is_refused_too(make_text_model, monkeypatch, fault, dtype):
    _, folder = make_text_model("olmo2")
    olmo2 = transformers.models.olmo2.modeling_olmo2
    mlp, rope, whole = olmo2.Olmo2MLP.forward, olmo2.Olmo2RotaryEmbedding.forward, olmo2.Olmo2ForCausalLM.forward
    if fault == "shifts_tokens":
        monkeypatch.setattr(olmo2.Olmo2MLP, "forward", lambda self, x: mlp(self, x + 0.1 * x.roll(1, 1)))
    elif fault == "counts_positions":
        monkeypatch.setattr(
            olmo2.Olmo2RotaryEmbedding,
            "forward",
            lambda self, x, position_ids: rope(self, x, position_ids - position_ids[:, :1]),
        )
    else:
        monkeypatch.setattr(
            olmo2.Olmo2ForCausalLM,
            "forward",
            lambda self, **given: SimpleNamespace(logits=whole(self, **given).logits * 1.04),
        )
    with pytest.raises(ConfigError, match=r"Olmo2ForCausalLM: (its output changes|it changes its logits)"):
        load("ar", folder, f"model.dtype={dtype}")


def test_no_code_of_a_checkpoint_is_run(make_text_model, tmp_path):
    folder = shutil.copytree(make_text_model("gpt2")[1], tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", auto_map=auto_map, attn_implementation="own/kernel")
    assert load("ar", folder).generate([Request(token_ids=[5], max_tokens=1)])[0].token_ids
    edit_json(folder / "config.json", model_type="own", architectures=["Model"])
    with pytest.raises(ConfigError, match="no checkpoint's code is run"):
        load("ar", folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda tensors: tensors.update(stray=torch.ones(1)), "such as stray"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), "such as model.norm.weight"),
    ],
)
def test_every_tensor_is_accounted_for(make_text_model, change, message):
    _, folder = make_text_model("olmo2")
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=message):
        load("ar", folder)


@pytest.mark.parametrize(
    ("family", "published", "chosen"),
    [
        ("gpt_neox", "float16", "float32"),
        ("gpt2", None, "float32"),
        ("olmo2", "bfloat16", "bfloat16"),
        ("llama", "float16", "bfloat16"),
    ],
)
def test_auto_gives_bfloat16_only_to_models_that_stand_it(make_text_model, monkeypatch, family, published, chosen):
    monkeypatch.setattr("omnirun.system.machine.has_bfloat16", lambda device: True)
    _, folder = make_text_model(family)
    edit_json(folder / "config.json", dtype=published, torch_dtype=None)
    assert load("ar", folder, "model.dtype=auto").info()["dtype"] == chosen


@pytest.mark.parametrize(
    ("family", "published", "chosen"),
    [
        ("gemma2", "bfloat16", torch.float32),
        ("gemma3_text", "bfloat16", torch.float32),
        ("glm4", "bfloat16", torch.float32),
        ("gpt_neox", "float16", torch.float16),
        ("llama", "bfloat16", torch.float16),
    ],
)
def test_auto_on_a_card_without_bfloat16(tmp_path, monkeypatch, family, published, chosen):
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "dtype": published}))
    card = torch.device("cuda")
    assert machine.choose_dtype(default_dtype(ModelConfig(path=str(tmp_path)), card), card) == chosen


def test_a_base_model_may_have_kept_its_head(make_text_model):
    _, folder = make_text_model("olmo2")
    edit_json(folder / "config.json", architectures=["Olmo2Model"])
    assert load("ar", folder).info()["hidden_size"] == 48


def test_random_weights_need_only_the_config(make_text_model):
    _, folder = make_text_model("gemma2", **GEMMA)
    (folder / "model.safetensors").unlink()
    [result] = load("ar", folder, "model.weights=random").generate(
        [Request(token_ids=[5], max_tokens=3, ignore_eos=True)]
    )
    assert len(result.token_ids) == 3
