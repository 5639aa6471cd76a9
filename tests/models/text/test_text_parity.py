"""Text models against transformers."""

import random

import pytest
import torch
import transformers

from omnirun import Request
from tests.helpers.support import HAS_GPU, SMOLLM2, build, download, in_mode, load
from tests.helpers.text_reference import greedy_reference

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "llama": ("llama", {}),
    "llama_sharded_tied": ("llama", {"shard_size": "40KB", "tie_word_embeddings": True}),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama_seven_layers": ("llama", {"num_hidden_layers": 7}),
    "llama3_rope": ("llama", {"rope_scaling": LLAMA3}),
    "linear_rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
    "qwen3_yarn": (
        "qwen3",
        {"head_dim": 16, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    ),
}
MATRIX = [
    *((name, mode) for name in VARIANTS for mode in ("pytorch", "kernels")),
    ("qwen3", "compiled"),
    ("qwen3_moe", "compiled"),
    *(pytest.param(name, "compiled", marks=pytest.mark.slow) for name in ("llama", "llama_biased", "qwen2")),
    pytest.param("qwen3", "compiled_pytorch", marks=pytest.mark.slow),
    *(in_mode(name, "graphs") for name in ("llama", "qwen3")),
    *(
        in_mode(name, "triton", slow=name != "qwen3" and not HAS_GPU)
        for name in ("llama_biased", "qwen2", "qwen3", "qwen3_moe")
    ),
    in_mode("qwen3", "compiled_cuda"),
]


@pytest.mark.parametrize(("variant", "mode"), MATRIX)
def test_tiny_checkpoints(make_text_model, variant, mode):
    family, changes = VARIANTS[variant]
    model, folder = make_text_model(family, **changes)
    assert (folder / "model.safetensors.index.json").exists() == ("shard_size" in changes)
    assembly = build("ar", folder, "scheduler.max_step_tokens=29", "scheduler.max_batch=4", mode=mode)
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 300), k=length) for length in (1, 2, 15, 16, 17, 70, 33)]
    references = [greedy_reference(model, prompt, 20) for prompt in prompts]

    layers = {"hidden.0": 0, "hidden.1": 1, "hidden": -1}
    requests = [Request(token_ids=prompt, max_tokens=20, export=list(layers)) for prompt in prompts]
    for result, (tokens, states, _) in zip(assembly.engine.generate(requests), references, strict=True):
        assert result.token_ids == tokens
        for name, layer in layers.items():
            torch.testing.assert_close(result.tensors[name], states[layer], atol=1e-4, rtol=0)
    assert assembly.compiler.recompiles == 0


@pytest.fixture(scope="module")
def smollm2():
    folder = download(SMOLLM2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = ["Hi", "Why is the sky blue?", "天空为什么是蓝色的？", "Name the colour: " + "red, green, " * 25]
    cases = []
    for text in texts:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        tokens, states, _ = greedy_reference(model, tokenizer.encode(chat, add_special_tokens=False), 24)
        cases.append((text, tokens, tokenizer.decode(tokens, skip_special_tokens=True), states[-1]))
    return folder, cases


@pytest.mark.parametrize("mode", ["pytorch", "kernels", pytest.param("compiled", marks=pytest.mark.slow)])
def test_smollm2(smollm2, mode):
    folder, cases = smollm2
    engine = load("ar", folder, "scheduler.max_step_tokens=64", mode=mode)
    results = engine.generate(Request(text=text, max_tokens=24, export=["hidden"]) for text, *_ in cases)
    for result, (_, tokens, text, hidden) in zip(results, cases, strict=True):
        assert (result.token_ids, result.text) == (tokens, text)
        torch.testing.assert_close(result.tensors["hidden"], hidden, atol=1e-4, rtol=1e-4)

    text, _, whole, _ = cases[2]  # its characters span tokens
    assert "".join(chunk.text for chunk in engine.stream(Request(text=text, max_tokens=24))) == whole
