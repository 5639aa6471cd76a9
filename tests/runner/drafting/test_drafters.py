"""Each drafter leaves the output as it is, and proposes what an independent run of its model would."""

from types import NoneType

import attrs
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from omnirun import Request
from omnirun.errors import ConfigError
from omnirun.parts import GumbelSampler, NGramDrafter, SeededDraw, SelfDrafter
from omnirun.runner.drafting import auto
from omnirun.system import resources
from tests.helpers.support import SMOLLM2, assert_idle, build, download, in_mode, load

FIXED = "runner.speculation.adaptive=false"
CRAMPED = "scheduler.max_batch=4", "scheduler.max_step_tokens=14", "cache.block_size=4", "cache.num_blocks=22"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}

needs_mtp = pytest.mark.skipif(
    not hasattr(transformers.modeling_layers, "MtpModel"), reason="needs a transformers that has MtpModel"
)


class Repeater:
    """A BatchDrafter. It draws every guess from the logits that gave the last token, with each position's noise."""

    max_tokens = 2
    hidden_states = (0, -1)

    def __init__(self, config, context):
        self.model = context.model
        self.draw = SeededDraw(context, context.vocab_size)
        self.seen = torch.zeros(2, context.hidden_size, device=context.device)

    def admit(self, slot, request):
        self.draw.admit(slot, request.sampling.draw, request.sampling.seed)

    def __call__(self, tokens, hidden, slots, positions):
        self.seen.copy_(hidden[0])
        logits = self.model.unembed(hidden[:, 1].contiguous())
        return torch.stack([self.draw(logits, slots, positions + n) for n in range(self.max_tokens)], 1)


class OwnSampler(GumbelSampler):
    pass


class Recorder:
    """A logits processor that notes how many tokens it is shown in each call."""

    def __init__(self):
        self.lengths = []

    def __call__(self, logits, token_ids, request):
        self.lengths.append(len(token_ids))
        return logits


@pytest.fixture(scope="module")
def llama(make_text_model):
    return make_text_model(**SIZES)[1]


@pytest.fixture(scope="module")
def with_mtp(make_text_model):
    """Makes a GLM-4.5 checkpoint whose MTP layers are stored as in the published one."""

    def make(count):
        from transformers.modeling_layers import MtpModel

        model, folder = make_text_model("glm4_moe", num_mtp_layers=count, **SIZES, **GLM)
        generator = torch.Generator().manual_seed(1)
        tensors = load_file(folder / "model.safetensors")
        for index, layer in enumerate(MtpModel(model, count).layers, start=model.config.num_hidden_layers):
            for name, empty in layer.state_dict().items():
                stored = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
                values = 0.15 * torch.randn(empty.shape, generator=generator) + ("norm" in name)
                tensors[f"model.layers.{index}.{stored}"] = values
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    with pytest.MonkeyPatch.context() as patch:  # transformers knows such layers by their published numbers
        patterns = [r"model\.layers\.2.*", r"model\.layers\.3.*"]
        patch.setattr(transformers.Glm4MoePreTrainedModel, "_keys_to_ignore_on_load_unexpected", patterns)
        yield make


@pytest.fixture(scope="module")
def drafters(llama, with_mtp):
    """For each drafter, a function that gives a checkpoint and the overrides that choose it."""
    return {
        "self": lambda: (llama, "runner/drafter=self"),
        "model": lambda: (llama, "runner/drafter=model", f"runner.drafter.path={llama}", "runner.drafter.context=16"),
        "mtp": lambda: (with_mtp(2), "runner/drafter=mtp", "runner.drafter.context=16"),
        "own": lambda: (llama, f"runner.drafter._target_={__name__}.Repeater"),
    }


def traffic():
    common = {"ignore_eos": True, "export": ["hidden"], "export_positions": "output", "logprobs": 1}
    settings = [
        {"temperature": 0},
        {"temperature": 5},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"temperature": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"temperature": 1, "allowed_token_ids": [3, 4, 5], "bad_words": [[3, 3]]},
        {"temperature": 5, "max_tokens": 2},
    ]
    return [
        Request(token_ids=[*range(9), *range(n, 4 * n)], seed=n, **{"max_tokens": 30, **common, **own})
        for n, own in enumerate(settings)
    ]


def watch_drafts(assembly, monkeypatch):
    """Each step's first span with its drafts filled in, as they come."""
    runner, spans = assembly.loop.runner, []
    run = runner.run_backbone
    monkeypatch.setattr(runner, "run_backbone", lambda batch, **x: spans.append(batch.spans[0]) or run(batch, **x))
    return spans


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, mode) for name in ("self", "model", "own") for mode in ("kernels", "pytorch")),
        in_mode("mtp", "kernels", marks=[needs_mtp]),
        in_mode("own", "compiled", marks=[pytest.mark.extended]),
        in_mode("mtp", "compiled", slow=True, marks=[needs_mtp]),
        in_mode("model", "graphs"),
        in_mode("own", "graphs"),
        in_mode("mtp", "graphs", marks=[needs_mtp]),
    ],
)
def test_drafts_change_no_output(drafters, name, mode):
    path, *choice = drafters[name]()
    assembly = build("ar", path, *choice, FIXED, *CRAMPED, mode=mode)
    expected = load("ar", path, mode="pytorch" if mode == "graphs" else mode).generate(traffic())
    for drafted, plain in zip(assembly.engine.generate(traffic()), expected, strict=True):
        assert drafted.token_ids == plain.token_ids
        is_exact = mode == "kernels" and name != "mtp"
        torch.testing.assert_close(drafted.tensors, plain.tensors, atol=0 if is_exact else 1e-4, rtol=0)
    counts = assembly.counts()
    assert 0 < counts["accepted_draft_tokens"] < counts["draft_tokens"]
    assert counts["preemptions"]
    assert counts["prefix_hit_tokens"]
    assert not counts["recompiles"]
    assert assembly.parts["drafter"] == "compiled" or mode != "compiled"
    assert_idle(assembly.loop)


@pytest.mark.parametrize("mode", ["kernels", in_mode("graphs")])
def test_a_model_that_drafts_for_itself_is_never_wrong(llama, mode):
    """It can only be right if its cache, its positions and its noise all are."""
    choice = "runner/drafter=model", f"runner.drafter.path={llama}", "runner.drafter.quantize=null"
    assembly = build("ar", llama, *choice, FIXED, *CRAMPED, mode=mode)
    assembly.engine.generate(traffic()[:3])
    counts = assembly.counts()
    assert counts["accepted_draft_tokens"] == counts["draft_tokens"] > 50


def test_a_model_drafts_what_transformers_writes_after_a_rejection_and_in_a_full_window(
    llama, make_text_model, monkeypatch
):
    small, folder = make_text_model(num_hidden_layers=1)
    choice = "runner/drafter=model", f"runner.drafter.path={folder}", "runner.drafter.quantize=null"
    assembly = build("ar", llama, *choice, "runner.drafter.max_tokens=3", "runner.drafter.context=16", FIXED)
    spans = watch_drafts(assembly, monkeypatch)
    [result] = assembly.engine.generate([Request(token_ids=[5, 6, 7], max_tokens=30, temperature=0, ignore_eos=True)])
    origin = 0
    for span in spans[1:-1]:
        if span.start + 1 + len(span.drafts) - origin > 16:
            origin = span.start + 1 - 8
        known = [5, 6, 7, *result.token_ids][origin : span.start + 1]
        for draft in span.drafts:
            assert draft == small(torch.tensor([known])).logits[0, -1].argmax()
            known.append(draft)
    assert origin > 8


@needs_mtp
@pytest.mark.parametrize("count", [1, 2])
def test_mtp_layers_draft_what_transformers_do(with_mtp, count, monkeypatch):
    from transformers.cache_utils import MtpCache
    from transformers.modeling_layers import MtpModel

    folder = with_mtp(count)
    assembly = build("ar", folder, "runner/drafter=mtp", FIXED, "scheduler.max_step_tokens=5")
    spans = watch_drafts(assembly, monkeypatch)
    prompt = list(range(3, 15))
    [result] = assembly.engine.generate([Request(token_ids=prompt, max_tokens=16, temperature=0, ignore_eos=True)])

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    mtp = MtpModel.from_pretrained(model)
    compared = [span for span in spans if len(span.drafts) >= count]
    for span in compared:
        known = torch.tensor([[*prompt, *result.token_ids][: span.start + 1]])
        hidden = model(known[:, :-1], output_hidden_states=True).hidden_states[-1]
        positions = torch.arange(1, span.start + 1)[None]
        expected, *_ = mtp(known[:, 1:], hidden, None, positions, MtpCache(config=model.config.get_mtp_config()))
        assert span.drafts[:count] == expected[0].tolist()
    assert len(compared) > 8


def test_a_batch_drafter_gets_the_states_that_it_asks_for(drafters):
    assembly = build("ar", *drafters["own"](), FIXED)
    request = Request(token_ids=[5, 6, 7], max_tokens=3, temperature=0, export=["hidden.0", "hidden"])
    [result] = assembly.engine.generate([request])
    expected = torch.stack([result.tensors["hidden.0"][2], result.tensors["hidden"][2]])
    assert torch.equal(assembly.loop.runner.parts.drafter.part.seen, expected)


def test_a_drafter_that_does_not_fit_is_refused(llama, make_text_model):
    _, other = make_text_model(vocab_size=99)
    _, without_layers = make_text_model("glm4_moe", num_mtp_layers=1, **SIZES, **GLM)
    for path, choice, reason in [
        (llama, ["runner/drafter=model"], "needs runner.drafter.path"),
        (llama, ["runner/drafter=model", f"runner.drafter.path={other}"], "has another vocabulary"),
        (llama, ["runner/drafter=model", f"runner.drafter.path={other}/missing"], "runner.drafter.path: "),
        (llama, ["runner/drafter=model", "runner.drafter.path=bundled:demo_voice"], "speech model. Use a text model"),
        (llama, ["runner/drafter=mtp"], "has no MTP layers"),
        (without_layers, ["runner/drafter=mtp"], "MTP layers"),
        (llama, ["runner.speculation.head_drafts=2"], "needs omnirun's own MTP head"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            load("ar", path, *choice)


@pytest.mark.parametrize(
    ("settings", "kind", "max_tokens"),
    [
        ([], SelfDrafter, 6),
        (["runner.drafter.max_tokens=4"], NGramDrafter, 4),
        (["runner.drafter.max_tokens=0"], NoneType, None),
        (["runner/drafter=model", "runner.drafter.path=./missing", "runner.drafter.max_tokens=0"], NoneType, None),
        (["model.quantize=int8"], NoneType, None),
        (["model.weights=random"], NoneType, None),
        (["compile.cpu_kernels=false"], NoneType, None),
        ([f"runner.sampler._target_={__name__}.OwnSampler"], NoneType, None),
    ],
)
def test_the_default_drafts_only_for_exact_weights_on_the_cpu_kernels(llama, monkeypatch, settings, kind, max_tokens):
    monkeypatch.setattr(auto, "CACHED_WEIGHTS", 0)
    drafter = build("ar", llama, *settings, mode="kernels").loop.runner.parts.drafter
    assert (type(drafter), drafter and drafter.max_tokens) == (kind, max_tokens)


@pytest.mark.parametrize(("held", "kind"), [(7, SelfDrafter), (14, NoneType)])
def test_the_default_makes_no_copy_of_a_model_that_fills_the_machine(llama, monkeypatch, held, kind):
    monkeypatch.setattr(auto, "CACHED_WEIGHTS", 0)
    monkeypatch.setattr(resources, "memory_bytes", lambda: 16 << 30)
    monkeypatch.setattr(resources, "peak_bytes", lambda: held << 30)
    assert type(build("ar", llama, mode="kernels").loop.runner.parts.drafter) is kind


def test_drafts_change_no_bit_of_a_mean(llama):
    request = Request(token_ids=[5, 6, 7], max_tokens=30, seed=0, export=["hidden"], export_positions="mean")
    [plain] = load("ar", llama, mode="kernels").generate([request])
    assembly = build("ar", llama, "runner/drafter=self", FIXED, mode="kernels")
    [drafted] = assembly.engine.generate([request])
    assert assembly.counts()["accepted_draft_tokens"]
    assert torch.equal(drafted.tensors["hidden"], plain.tensors["hidden"])


@pytest.fixture(scope="module")
def with_words(make_text_model):
    model, folder = make_text_model(**SIZES)
    words = tokenizers.models.WordLevel({f"w{n}.": n for n in range(model.config.vocab_size)}, "w0.")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return folder


# It can draw only three tokens, and the n-gram drafter guesses them and more.
DEAD_END = Request(token_ids=[3] * 9, max_tokens=20, allowed_token_ids=[3], bad_words=[[3] * 4], ignore_eos=True)


def test_a_draft_after_a_stop_string_cannot_fail_its_request(with_words):
    assembly = build("ar", with_words, "runner/drafter=ngram", FIXED)
    [stopped] = assembly.engine.generate([attrs.evolve(DEAD_END, stop=["w3. w3. w3."])])
    assert (stopped.finish_reason, stopped.token_ids) == ("stop", [3, 3, 3])
    assert assembly.counts()["accepted_draft_tokens"]
    [unstopped] = assembly.engine.generate([DEAD_END])
    assert (unstopped.finish_reason, unstopped.token_ids) == ("error", [3, 3, 3])


def test_a_logits_processor_sees_nothing_after_a_stop_string(with_words):
    recorder = f"+runner.logits_processors.own._target_={__name__}.Recorder"
    assembly = build("ar", with_words, "runner/drafter=ngram", FIXED, recorder)
    [result] = assembly.engine.generate([attrs.evolve(DEAD_END, stop=["w3. w3."])])
    assert result.token_ids == [3, 3]
    assert assembly.loop.runner.parts.logits_processors[0].lengths == [9, 10]


@pytest.mark.extended
def test_smollm2_drafts_for_itself_by_default_and_keeps_its_grammars_and_stops():
    plain = Request(text="Tell me about owls.", max_tokens=24, temperature=0.9, seed=0)
    requests = [plain, attrs.evolve(plain, regex="[a-z ]{40}"), attrs.evolve(plain, stop=[" the"])]
    with load("ar", download(SMOLLM2), "runner.drafter.max_tokens=0", mode="kernels") as engine:
        expected = [(result.token_ids, result.text) for result in engine.generate(requests)]
    assembly = build("ar", download(SMOLLM2), FIXED, mode="kernels")
    assert [(result.token_ids, result.text) for result in assembly.engine.generate(requests)] == expected
    assert assembly.counts()["accepted_draft_tokens"] > 10
