"""Models with recurrent layers: against transformers, and with each feature that must carry their state."""

import copy
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from omnirun import ConfigError, Request
from omnirun.config.schema import ModelConfig
from omnirun.engine.step.grammar_masks import GrammarMasks
from omnirun.models.families.generic.architecture import find_architecture
from omnirun.models.families.generic.modules import read_tensors
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.models.loading.tensor_file import LazyTensor
from omnirun.models.loading.weights import FileWeights
from omnirun.models.registry import default_dtype
from omnirun.system import machine
from tests.helpers.adapters import adapted_copy, save_adapter
from tests.helpers.hybrids import HYBRIDS, make_hybrid, publish_qwen3_5
from tests.helpers.serving import serve
from tests.helpers.support import arguments, assert_idle, build, in_mode, load
from tests.helpers.text_reference import greedy_reference
from tests.helpers.tiny_chat import DICTATION, TOOLS, TinyChat, in_xml

QWEN = "qwen3_5_text"
MAIN = QWEN, "lfm2", "mamba2"
CRAMPED = "scheduler.max_step_tokens=13", "scheduler.max_batch=4", "cache.block_size=4"
ALWAYS = "runner.speculation.adaptive=false"
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(scope="module")
def hybrid(make_text_model):
    made = {}

    def get(family):
        if family not in made:
            made[family] = make_hybrid(make_text_model, family, eos_token_id=None, max_position_embeddings=1024)
        return made[family]

    return get


def tokens(length, seed=0):
    return random.Random(seed).choices(range(3, 300), k=length)


def greedy(prompt, count=8, **fields):
    fields = {"export": ["hidden"], "export_positions": "output"} | fields
    return Request(token_ids=prompt, max_tokens=count, temperature=0, **fields)


@torch.no_grad()
def check(model, prompt, result):
    """`result` is that of `greedy`. One pass of transformers over all its tokens must agree with it."""
    output = model(torch.tensor([prompt + result.token_ids[:-1]]), output_hidden_states=True)
    assert result.token_ids == output.logits[0, len(prompt) - 1 :].argmax(1).tolist()
    torch.testing.assert_close(result.tensors["hidden"], output.hidden_states[-1][0, len(prompt) :], **CLOSE)


def recomputed(assembly, model, prompt, count=8):
    """Runs and checks a request. Returns how much of its prompt was not a hit, and its tokens."""
    before = assembly.counts()["prefix_hit_tokens"]
    [result] = assembly.engine.generate([greedy(prompt, count)])
    check(model, prompt, result)
    return len(prompt) - (assembly.counts()["prefix_hit_tokens"] - before), result.token_ids


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        *((family, "kernels") for family in HYBRIDS),
        *((family, "pytorch") for family in (*MAIN, "qwen3_next")),
        *(in_mode(family, "graphs") for family in MAIN),
        (QWEN, "compiled"),
        *(in_mode(family, "compiled", slow=True) for family in ("lfm2", "granitemoehybrid")),
        in_mode("mamba2", "compiled_pytorch", slow=True),
    ],
)
def test_tiny_checkpoints(hybrid, family, mode):
    model, folder = hybrid(family)
    assembly = build("ar", folder, *CRAMPED, "cache.num_blocks=18", "model.max_len=128", mode=mode)
    if mode.startswith("compiled"):
        assert assembly.engine.info()["parts"]["backbone"] == "compiled"
    prompts = [tokens(length, seed=length) for length in (40, 1, 17, 23)]
    references = [greedy_reference(model, prompt, 12) for prompt in prompts]
    for chosen, positions in ([0, 1, 2, 3], "all"), ([0], "output"), ([0, 0, 1, 2, 3], "output"):
        fields = {"export": ["hidden.*", "logits"], "export_positions": positions}
        results = assembly.engine.generate([greedy(prompts[n], 12, **fields) for n in chosen])
        for n, result in zip(chosen, results, strict=True):
            token_ids, states, logits = references[n]
            assert result.token_ids == token_ids
            first = len(prompts[n]) if positions == "output" else 0
            expected = {f"hidden.{layer}": x[first:] for layer, x in enumerate(states)} | {"logits": logits[first:]}
            torch.testing.assert_close(result.tensors, expected, **CLOSE)
    counts = assembly.counts()
    assert counts["preemptions"]
    assert counts["prefix_hit_tokens"]
    assert not counts["recompiles"]
    assert_idle(assembly.loop)


@pytest.mark.parametrize("family", MAIN)
def test_a_shared_prefix_and_a_chats_next_turn_are_hits(hybrid, family):
    model, folder = hybrid(family)
    assembly = build("ar", folder, mode="kernels")
    shared = tokens(600)
    recomputed(assembly, model, shared + tokens(200, seed=1))
    assert recomputed(assembly, model, shared + tokens(20, seed=2))[0] == 88 + 20  # from the state at 512
    question = shared + tokens(30, seed=3)
    missed, answer = recomputed(assembly, model, question, count=40)
    assert missed == 8 + 30  # from where the first two forked
    assert recomputed(assembly, model, question + answer + tokens(5, seed=4))[0] < 16 + 5
    assert recomputed(assembly, model, question)[0] <= 16


def test_saved_states_stay_within_their_budget(make_text_model):
    sizes = {"linear_key_head_dim": 96, "linear_value_head_dim": 96}  # 1 MiB holds three states
    model, folder = make_hybrid(make_text_model, QWEN, eos_token_id=None, **sizes)
    assembly = build("ar", folder, "cache.state_mb=1", "scheduler.max_batch=2", mode="kernels")
    assert assembly.loop.scheduler.pool.num_states == 3
    missed = [recomputed(assembly, model, tokens(17, seed))[0] for seed in (0, 1, 2, 0, 3, 0, 1)]
    assert missed == [17, 17, 17, 1, 17, 1, 17]


def test_only_attention_takes_blocks_and_states_count_as_memory(hybrid, monkeypatch):
    taken = [build("ar", hybrid(family)[1]).loop.runner.context.model.backbone.bytes_per_position for family in MAIN]
    assert taken == [2 * 2 * 16 * 4, 2 * 2 * 12 * 4, 0]
    monkeypatch.setattr(machine, "memory_bytes", lambda device: 8 << 20)
    with pytest.raises(ConfigError, match=r"recurrent states need .* Lower scheduler.max_batch, cache.state_mb"):
        build("ar", hybrid(QWEN)[1], "runner.drafter.max_tokens=100")


@pytest.mark.distributed
@pytest.mark.parametrize("family", [QWEN, pytest.param("mamba2", marks=pytest.mark.slow)])
def test_a_prefill_in_one_process_decodes_in_another(hybrid, family, tmp_path, monkeypatch):
    model, folder = hybrid(family)
    prompts = [tokens(length) for length in (41, 41, 2, 27)]  # The second is a hit up to its last position.
    connected = arguments("ar", folder, f"connector.path={tmp_path}", mode="kernels")
    script = f"""
import omnirun
engine = omnirun.load("ar", *{connected}, "connector.role=prefill", *{CRAMPED})
for prompt in {prompts}:
    engine.generate([omnirun.Request(token_ids=prompt)])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    receiver = build("ar", folder, f"connector.path={tmp_path}", "connector.role=decode", "cache.prefix=false")
    fed, execute = [], receiver.loop.runner.execute_model
    monkeypatch.setattr(
        receiver.loop.runner,
        "execute_model",
        lambda plan: (fed.extend(plan.num_scheduled_tokens.values()), execute(plan)),
    )
    for prompt, result in zip(prompts, receiver.engine.generate(map(greedy, prompts)), strict=True):
        check(model, prompt, result)
    assert (set(fed), receiver.counts()["transfers_received"]) == ({1}, 4)


@pytest.mark.parametrize("drafter", ["self", "model"])
def test_rejected_drafts_leave_no_trace(hybrid, drafter):
    model, folder = hybrid(QWEN)
    own = [f"runner.drafter.path={folder}", "runner.drafter.context=24"] if drafter == "model" else []
    assembly = build("ar", folder, f"runner/drafter={drafter}", *own, ALWAYS, "cache.block_size=4", mode="kernels")
    prompts = [tokens(length, seed=length) for length in (9, 2, 14)]
    results = assembly.engine.generate([greedy(prompt, 40) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        check(model, prompt, result)
    counts = assembly.counts()
    assert 0 < counts["accepted_draft_tokens"] < counts["draft_tokens"]
    assert recomputed(assembly, model, prompts[0] + results[0].token_ids)[0] < 40


def test_a_drafting_model_takes_its_own_state_back(hybrid):
    """A bias that the drafter ignores makes it wrong at times. Whatever it drafts is still the model's own choice."""
    model, folder = hybrid(QWEN)
    own = f"runner.drafter.path={folder}", "runner.drafter.quantize=null", "runner.drafter.max_tokens=3"
    assembly = build("ar", folder, "runner/drafter=model", *own, ALWAYS)
    spans = watch_drafts(assembly)
    [result] = assembly.engine.generate([greedy(tokens(5), 20, logit_bias=dict.fromkeys(range(150), 0.5))])
    assert 0 < assembly.counts()["accepted_draft_tokens"] < assembly.counts()["draft_tokens"]
    for span in spans:
        known = (tokens(5) + result.token_ids)[: span.start + 1]
        assert span.drafts == greedy_reference(model, known, len(span.drafts))[0]


def watch_drafts(assembly):
    spans, drafter = [], assembly.loop.runner.parts.drafter
    observe = drafter.observe
    drafter.observe = lambda kept, states: (spans.extend(x for x in kept.values() if x.drafts), observe(kept, states))
    return spans


@pytest.mark.parametrize("family", [QWEN, "qwen3_5_moe_text"])
@torch.no_grad()
def test_qwen3_5_as_it_is_published_drafts_with_its_mtp_layer(hybrid, family, tmp_path):
    text = copy.deepcopy(hybrid(family)[0])
    own = publish_qwen3_5(text, tmp_path)
    block = text.model.layers[1]
    assembly = build("ar", tmp_path, "runner/drafter=mtp", ALWAYS, mode="kernels")
    spans = watch_drafts(assembly)
    [result] = assembly.engine.generate([greedy(tokens(12), 16)])
    check(text, tokens(12), result)

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, [48], 1 + own[name], 1e-6)

    assert len(spans) > 8
    for span in spans:
        known = torch.tensor([(tokens(12) + result.token_ids)[: span.start + 1]])
        hidden = norm(text.model(known[:, :-1])[0], "pre_fc_norm_hidden")
        x = torch.cat([norm(text.model.embed_tokens(known[:, 1:]), "pre_fc_norm_embedding"), hidden], 2) @ own["fc"].T
        x = block(x, position_embeddings=text.model.rotary_emb(x, torch.arange(span.start)[None]))
        assert span.drafts[0] == text.lm_head(norm(x, "norm"))[0, -1].argmax()


def test_qwen3_5_as_it_is_published_is_not_widened_for_its_few_float32_tensors(hybrid, tmp_path, monkeypatch):
    publish_qwen3_5(copy.deepcopy(hybrid(QWEN)[0]), tmp_path)
    config = ModelConfig(path=str(tmp_path))
    cls, model_config, _ = find_architecture(find_checkpoint(config, with_weights=False))
    tensors, _ = read_tensors(cls, model_config, FileWeights(tmp_path, lazy=True), "it")
    stored = FileWeights(tmp_path)
    assert all(isinstance(x, LazyTensor) and x.dtype == stored.peek(name).dtype for name, x in tensors.items())
    assert {x.dtype for x in tensors.values()} == {torch.bfloat16, torch.float32}
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: True)
    assert default_dtype(config, torch.device("cpu")) == "auto"


@pytest.mark.parametrize("trained", ["the text model", "its decoder"])
def test_qwen3_5_as_it_is_published_takes_an_adapter_that_never_saw_the_vision_tower(hybrid, trained, tmp_path):
    text = copy.deepcopy(hybrid(QWEN)[0])
    publish_qwen3_5(text, tmp_path)
    adapter = tmp_path / "adapter"
    save_adapter(text if trained == "the text model" else text.model, adapter, target_modules=["in_proj_z", "q_proj"])
    [result] = load("ar", tmp_path, f"model.adapter={adapter}").generate([greedy(tokens(12))])
    check(text, tokens(12), result)


@pytest.mark.slow
@torch.no_grad()
def test_qwen3_5_as_it_is_published_is_served(hybrid, tmp_path):
    text = copy.deepcopy(hybrid(QWEN)[0])
    publish_qwen3_5(text, tmp_path)
    chat = TinyChat(lambda **_: (text, tmp_path), "coder")
    prompts = [tokens(140) + tokens(length, seed=length) for length in (1, 9, 30, 50)]

    def ask(prompt):
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 0, "echo": True, "ignore_eos": True}
        [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
        [embedded] = server.http.post("/v1/embeddings", json={"input": prompt}).json()["data"]
        return choice["logprobs"]["token_logprobs"], torch.tensor(embedded["embedding"])

    with serve("ar", tmp_path, DICTATION, "runner/drafter=mtp", ALWAYS) as server, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, prompts))
        messages = [chat.saying(in_xml("weather", city="Oslo"))]
        [called] = server.openai.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices
        server.wait_until_idle()
    assert called.message.tool_calls[0].function.arguments == '{"city": "Oslo"}'
    for prompt, (logprobs, embedding) in zip(prompts, answers, strict=True):
        token_ids, states, logits = greedy_reference(text, prompt, 8)
        expected = logits.log_softmax(1)[range(len(logits)), prompt[1:] + token_ids]
        assert logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)
        last = states[-1][len(prompt) - 1]
        torch.testing.assert_close(embedding, last / last.norm(), **CLOSE)


def test_a_step_that_is_taken_back_for_a_late_mask_is_fed_again(hybrid, monkeypatch):
    model, folder = hybrid(QWEN)
    assembly = build("ar", folder, *CRAMPED, mode="kernels")
    lateness = iter([True, False, True, False, False, True, True, False, False, True, True, False, True])
    monkeypatch.setattr(
        GrammarMasks, "collect", lambda self, states: ({}, {x.key for x in states if next(lateness, False)})
    )
    recomputed(assembly, model, tokens(30))
    assert next(lateness, None) is None
    assert assembly.counts()["preemptions"]
    assert_idle(assembly.loop)


@pytest.mark.parametrize("family", MAIN)
@torch.no_grad()
def test_an_adapter_steering_and_scores(hybrid, family, tmp_path):
    model, folder = hybrid(family)
    adapted = adapted_copy(model, tmp_path, target_modules=["in_proj_qkv" if family == QWEN else "in_proj"])
    engine = load("ar", folder, f"model.adapter={tmp_path}", "runner.steering.layers=[1]", *CRAMPED, mode="kernels")
    prompt, vector = tokens(30), torch.linspace(-1, 1, 48)
    request = Request(token_ids=prompt, max_tokens=0, prompt_logprobs=0, steer=[{"layer": 1, "vector": vector}])
    [result] = engine.generate([request])
    layer = adapted.get_base_model().base_model.layers[1]
    layer.register_forward_pre_hook(lambda _, args: (args[0] + vector, *args[1:]))
    expected = adapted(torch.tensor([prompt])).logits[0].log_softmax(1)[range(29), prompt[1:]]
    assert [best[0]["logprob"] for best in result.prompt_logprobs[1:]] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", MAIN)
@pytest.mark.parametrize("setting", ["model.quantize=int8", "model.dtype=bfloat16"])
@torch.no_grad()
def test_narrow_weights_stay_near(make_text_model, family, setting):
    sizes = {"hidden_size": 64} | ({"head_dim": 16} if family == "mamba2" else {})  # int8 takes multiples of 64 inputs
    model, folder = make_hybrid(make_text_model, family, eos_token_id=None, **sizes)
    engine = load("ar", folder, setting, *CRAMPED, mode="kernels")
    [result] = engine.generate([greedy(tokens(30), 4, export=["hidden.*"], export_positions="prompt")])
    expected = model(torch.tensor([tokens(30)]), output_hidden_states=True).hidden_states
    for layer, states in enumerate(expected):
        error = (result.tensors[f"hidden.{layer}"] - states[0]).norm() / states.norm()
        assert error < 0.1
    assert error > 1e-3  # Something was rounded.


@pytest.mark.parametrize("mode", ["kernels", in_mode("compiled", slow=True)])
def test_experts_without_a_gate_are_packed(make_text_model, mode):
    experts = {"n_routed_experts": 4, "moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 24}
    layers = {"hybrid_override_pattern": "ME*E", "moe_latent_size": 16}
    model, folder = make_hybrid(make_text_model, "nemotron_h", eos_token_id=None, **experts, **layers)
    assembly = build("ar", folder, *CRAMPED, mode=mode)
    assert assembly.loop.runner.context.model.backbone.capturable
    if mode == "compiled":
        assert assembly.engine.info()["parts"]["backbone"] == "compiled"
    recomputed(assembly, model, tokens(30))


def test_layers_that_get_different_arguments_keep_their_own(make_text_model):
    """Zamba2 passes each layer its index, by which the shared block chooses an adapter."""
    layers = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", *["hybrid"] * 3], "num_mem_blocks": 2}
    options = {"use_shared_attention_adapter": True, "adapter_rank": 4, "use_mem_rope": True}
    model, folder = make_hybrid(make_text_model, "zamba2", eos_token_id=None, **layers, **options)
    recomputed(build("ar", folder, *CRAMPED, mode="kernels"), model, tokens(30))


@pytest.mark.parametrize("family", [QWEN, "qwen3_5_moe_text"])
def test_the_rounding_of_a_deep_model_in_bfloat16_is_not_taken_for_a_fault(tmp_path, family):
    depth = {"num_hidden_layers": 48, "layer_types": ["linear_attention"] * 47 + ["full_attention"]}
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **HYBRIDS[family] | depth | sizes, num_key_value_heads=2)
    config.save_pretrained(tmp_path)
    engine = load("ar", tmp_path, "model.weights=random", "model.dtype=bfloat16", *CRAMPED, mode="kernels")
    [result] = engine.generate([greedy([1, 2, 3], 4)])
    assert len(result.token_ids) == 4


def test_a_convolution_of_one_tap_has_an_empty_state(make_text_model):
    model, folder = make_hybrid(make_text_model, "lfm2", eos_token_id=None, conv_L_cache=1)
    assembly = build("ar", folder, *CRAMPED, mode="kernels")
    for _ in range(2):
        recomputed(assembly, model, tokens(30))
