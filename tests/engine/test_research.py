"""Scoring, steering, exports and the logit lens, against transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import omnirun
from omnirun import ConfigError, Request
from omnirun.runner.sampling import prompt_logprobs
from tests.helpers.manual import import_example
from tests.helpers.research import CRAMPED, FAMILIES, hooked, noise, prompts_of
from tests.helpers.support import (
    SMOLLM2,
    TINY_TTS,
    assert_idle,
    build,
    copy_checkpoint,
    download,
    in_mode,
    joined,
    load,
)
from tests.helpers.text_reference import greedy_reference

LAYERS = "runner.steering.layers=[7,0,3,4]"


@pytest.fixture(scope="module")
def models(make_text_model):
    return {family: make_text_model(family, **changes, eos_token_id=None) for family, changes in FAMILIES.items()}


@pytest.fixture(scope="module")
def steerable(models):
    return load("ar", models["llama"][1], LAYERS)


@pytest.mark.parametrize(("family", "mode"), [("llama", "kernels"), ("gemma2", "pytorch"), in_mode("llama", "graphs")])
def test_prompt_logprobs(models, monkeypatch, family, mode):
    monkeypatch.setattr(prompt_logprobs, "MAX_LOGITS", 5 * 300)
    model, folder = models[family]
    assembly = build("ar", folder, *CRAMPED, mode=mode)
    prompts = prompts_of(27, 1, 2, 30, 26)
    assembly.engine.generate(
        Request(token_ids=prompt, max_tokens=1) for prompt in prompts[:1]
    )  # fills the prefix cache
    requests = [Request(token_ids=prompt, max_tokens=n, prompt_logprobs=3) for n in (20, 0) for prompt in prompts]
    cases = list(zip(requests, assembly.engine.generate(requests), strict=True))
    if mode != "graphs":  # a stream steps in another thread, and the simulated card is this thread's
        cases.append((requests[0], joined(list(assembly.engine.stream(requests[0])))))
    for request, result in cases:
        prompt = request.token_ids
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(1).detach()
        first, *entries = result.prompt_logprobs
        assert first is None
        for logprobs, token_id, entry in zip(expected[:-1], prompt[1:], entries, strict=True):
            ids = [token_id, *logprobs.topk(3).indices.tolist()]
            assert [x["token_id"] for x in entry] == ids
            assert [x["logprob"] for x in entry] == pytest.approx(logprobs[ids].tolist(), abs=1e-4)
            assert [x["rank"] for x in entry] == [(logprobs >= logprobs[token_id]).sum(), 1, 2, 3]
    assert assembly.counts()["preemptions"]
    assert_idle(assembly.loop)


def test_a_prompt_that_is_preempted_midway_is_scored_once(models):
    assembly = build("ar", models["llama"][1], *CRAMPED)
    scored = Request(token_ids=prompts_of(56)[0], max_tokens=0, prompt_logprobs=0)
    _, crowded = assembly.engine.generate([Request(token_ids=prompts_of(15)[0][::-1], max_tokens=9), scored])
    assert assembly.counts()["preemptions"]
    [alone] = assembly.engine.generate([scored])
    crowded_values, values = ([x["logprob"] for (x,) in result.prompt_logprobs[1:]] for result in (crowded, alone))
    assert crowded_values == pytest.approx(values, abs=1e-4)


def test_scoring_never_holds_the_logits_of_a_whole_prompt(make_text_model):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    _, folder = make_text_model(vocab_size=100_000, hidden_size=8, max_position_embeddings=1024)
    engine = load("ar", folder, "scheduler.max_step_tokens=1024", "scheduler.max_batch=1")
    sizes = []
    for length in 300, 900:
        with Largest() as largest:
            [result] = engine.generate([Request(token_ids=[5] * length, max_tokens=0, prompt_logprobs=1)])
        assert len(result.prompt_logprobs) == length
        sizes.append(largest.size)
    assert 100_000 < sizes[0] == sizes[1]


def test_embeddings_in_a_prompt_have_no_logprobs(steerable):
    [result] = steerable.generate([Request(prompt_embeds=noise(3, 48, seed=0), max_tokens=0, prompt_logprobs=1)])
    assert result.prompt_logprobs == [None] * 3


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("llama", "pytorch"),
        ("llama", "kernels"),
        ("gemma2", "kernels"),
        in_mode("llama", "compiled_pytorch", slow=True),
        in_mode("llama", "graphs"),
        in_mode("gemma2", "graphs"),
        in_mode("llama", "compiled_cuda"),
    ],
)
def test_steering_equals_a_forward_hook(models, family, mode):
    """The requests share a prompt, so one that took another's blocks from the prefix cache would go wrong."""
    model, folder = models[family]
    assembly = build("ar", folder, *CRAMPED, LAYERS, mode=mode)
    a, b = noise(2, 48, seed=1)
    steers = [
        [],
        [{"layer": 3, "vector": a, "scale": 2.0}],
        [{"layer": 4, "vector": a, "scale": 2.0}],
        [{"layer": 3, "vector": a.numpy(), "scale": -2.0}],
        [{"layer": 3, "vector": a, "scale": 2.0, "positions": "prompt"}],
        [{"layer": 0, "vector": b.tolist(), "positions": "output"}],
        [
            {"layer": 7, "vector": a},
            {"layer": 0, "vector": b, "scale": 0.5},
            {"layer": 7, "vector": b, "positions": "output"},
        ],
    ]
    [prompt] = prompts_of(17)

    def check(cases, positions):
        fields = {"max_tokens": 12, "export": ["hidden.*"], "export_positions": positions}
        results = assembly.engine.generate(Request(token_ids=own, steer=steer, **fields) for own, steer in cases)
        for (own, steer), result in zip(cases, results, strict=True):
            with hooked(model, steer, len(own)) as inputs:
                tokens, states, _ = greedy_reference(model, own, 12)
            assert result.token_ids == tokens
            first = len(own) if positions == "output" else 0
            expected = {f"hidden.{n}": x[first:] for n, x in {**inputs, 8: states[-1]}.items()}
            torch.testing.assert_close(result.tensors, expected, atol=1e-4, rtol=1e-5)
        return results

    results = check([(prompt, steer) for steer in steers], "all")
    assert len({tuple(result.token_ids) for result in results}) > 1
    check([(prompt, steer) for steer in steers for _ in range(2)], "output")
    # These tokens were steered as output, and must not be when they come back as a prompt.
    [earlier] = check([(prompt, steers[5])], "output")
    check([(prompt + earlier.token_ids, steers[5])], "output")
    counts = assembly.counts()
    assert counts["preemptions"]
    assert counts["prefix_hit_tokens"]
    assert not counts["recompiles"]
    assert bool(counts["graph_replays"]) == (mode in ("graphs", "compiled_cuda"))


@pytest.mark.parametrize("mode", ["pytorch", "kernels"])
def test_a_talker_is_steered_as_by_shifted_embeddings(tmp_path, mode):
    """The input at each output position is a sum that holds one embedding of the last codebook."""
    engine = load("ar_mtp", TINY_TTS, "runner.steering.layers=[0,1]", mode=mode)
    vector = noise(engine.info()["hidden_size"], seed=2) / 4
    folder = copy_checkpoint(TINY_TTS, tmp_path / "shifted")
    tensors = {name: x.float().clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["talker.code_predictor.model.codec_embedding.14.weight"] += vector  # the MTP head never reads the last
    save_file(tensors, folder / "model.safetensors")

    fields = {"text": "Hello there.", "max_tokens": 8, "min_tokens": 8, "temperature": 0, "export": ["codes", "hidden"]}
    steer = [{"layer": 0, "vector": vector, "positions": "output"}]
    plain, steered = engine.generate([Request(**fields), Request(**fields, steer=steer)])
    [expected] = load("ar_mtp", folder, mode=mode).generate([Request(**fields)])
    torch.testing.assert_close(steered.tensors, expected.tensors, atol=1e-4, rtol=0)
    assert not torch.equal(steered.tensors["codes"], plain.tensors["codes"])


@pytest.mark.parametrize(
    ("steer", "message"),
    [
        ({"layer": 3}, "must be a list of mappings"),
        ([{"layer": 2, "vector": [0.0] * 48}], "runner.steering.layers is [0, 3, 4, 7]"),
        ([{"layer": 3, "vector": [0.0] * 47}], "steer[0].vector has shape [47]"),
        ([{"layer": 3}], "steer[0].vector is not a tensor"),
        ([{"vector": [0.0] * 48}], "layer"),
        ([{"layer": 3, "vector": [1.0] * 48, "scale": float("nan")}], "must be finite"),
        ([{"layer": 3, "vector": [1.0] * 48, "scael": 2}], "scale"),
        ([{"layer": 3, "vector": [1.0] * 48, "positions": "last"}], "positions"),
    ],
)
def test_bad_steering_fails_alone(steerable, steer, message):
    bad, good = steerable.generate(Request(token_ids=[5], max_tokens=2, steer=x) for x in (steer, None))
    assert message in bad.error
    assert len(good.token_ids) == 2


def test_a_prompt_whose_logits_overflow_fails_alone(steerable):
    steer = [{"layer": layer, "vector": [3e38] * 48} for layer in (3, 4)]
    bad, good = steerable.generate(
        Request(token_ids=[5, 6], max_tokens=0, prompt_logprobs=0, steer=x) for x in (steer, None)
    )
    assert "not finite" in bad.error
    assert good.prompt_logprobs[1][0]["token_id"] == 6


def test_steered_layers_must_exist(models):
    with pytest.raises(ConfigError, match="layers 0 to 7"):
        load("ar", models["llama"][1], "runner.steering.layers=[8]")


def test_an_open_request_keeps_its_steering(steerable):
    steer = [{"layer": 3, "vector": noise(48, seed=1), "scale": 2}]
    [plain, whole] = steerable.generate(Request(token_ids=[5, 6], max_tokens=6, steer=x) for x in (None, steer))
    live = steerable.open(Request(max_tokens=6, steer=steer))
    live.feed(Request(token_ids=[5, 6]))
    live.end()
    assert joined(list(live)).token_ids == whole.token_ids != plain.token_ids
    [refusal] = steerable.open(Request(steer=[steer[0] | {"positions": "output"}]))
    assert "Steer all positions" in refusal.error


def test_requests_that_export_logits_together_get_their_own(models):
    model, folder = models["llama"]
    engine = load("ar", folder, "scheduler.max_step_tokens=7", mode="kernels")
    prompts = prompts_of(1, 3, 20, 2)  # the long one is still being read while the others decode
    requests = [Request(token_ids=prompt, max_tokens=6, export=["logits"]) for prompt in prompts]
    for prompt, request, result in zip(prompts, requests, engine.generate(requests), strict=True):
        _, _, expected = greedy_reference(model, prompt, 6)
        torch.testing.assert_close(result.tensors["logits"], expected, atol=1e-4, rtol=1e-5)
        [alone] = engine.generate([request])
        assert torch.equal(result.tensors["logits"], alone.tensors["logits"])


@pytest.mark.parametrize("family", FAMILIES)
def test_exports_by_negative_layer_and_the_logit_lens(models, family):
    model, folder = models[family]
    engine = load("ar", folder, "scheduler.max_step_tokens=7", mode="kernels")
    [prompt] = prompts_of(20)
    _, states, logits = greedy_reference(model, prompt, 4)
    names = ["hidden.-1", "hidden.-2", "hidden.-9", "logits"]
    whole, last, beyond = engine.generate(
        [
            Request(token_ids=prompt, max_tokens=4, export=names),
            Request(token_ids=prompt, max_tokens=4, export=names, export_positions="last"),
            Request(token_ids=prompt, export=["hidden.-10"]),
        ]
    )
    expected = dict(zip(names, [states[-1], states[-2], states[0], logits], strict=True))
    torch.testing.assert_close(whole.tensors, expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(last.tensors, {name: x[-1:] for name, x in expected.items()}, atol=1e-4, rtol=1e-5)
    assert "has no hidden.-10" in beyond.error

    torch.testing.assert_close(engine.unembed(states[-1], norm=False), logits, atol=1e-4, rtol=0)
    lens = model.lm_head(model.model.norm(states[3])).detach()
    lens = 3 * (lens / 3).tanh() if family == "gemma2" else lens
    torch.testing.assert_close(engine.unembed(states[3]), lens, atol=1e-4, rtol=0)
    torch.testing.assert_close(engine.unembed(states[3][0].numpy()), lens[0], atol=1e-4, rtol=0)
    by_name = engine.unembed({"hidden.3": states[3], "hidden.8": states[8], "hidden": states[8], "logits": logits})
    torch.testing.assert_close(by_name, {"hidden.3": lens, "hidden.8": logits, "hidden": logits}, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="no hidden state"):
        engine.unembed({"logits": logits})
    with pytest.raises(ValueError, match=r"\[\.\.\., 48\]"):
        engine.unembed(torch.zeros(48, 2))
    info = engine.info()
    assert (info["num_layers"], info["hidden_size"], info["vocab_size"], info["max_len"]) == (8, 48, 300, 256)


def test_tokenize_and_detokenize_are_the_tokenizers():
    folder = download(SMOLLM2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    engine = load("ar", folder)
    text = " 天空 is blue.<|im_end|>\n"
    token_ids = engine.tokenize(text)
    assert token_ids == tokenizer.encode(text)
    assert engine.detokenize(torch.tensor(token_ids)) == text
    assert engine.detokenize(token_ids, skip_special_tokens=True) == " 天空 is blue.\n"
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert engine.tokenize(Request(text="Hi")) == tokenizer.encode(chat)
    with pytest.raises(ValueError, match="beyond the vocabulary"):
        engine.detokenize([10**6])
    for wrong in 5, [-1], [[5]], [0.5]:
        with pytest.raises(ValueError, match="token_ids"):
            engine.detokenize(wrong)


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    download("openai-community/gpt2")
    monkeypatch.setattr("omnirun.load", lambda *given, load=omnirun.load: load(*given, "compile=eager"))
    example = import_example("hidden-states.md", "unembed", tmp_path / "research.py", monkeypatch)
    assert example.scores[0.5] > example.scores[-0.5] + 1
    assert "hidden.11 ' Paris'" in capsys.readouterr().out
