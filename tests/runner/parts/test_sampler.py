import pytest
import scipy.stats
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from omnirun import Request, parts
from tests.helpers import slow_sampler
from tests.helpers.support import TINY_TTS, build, prepared

EOS, SLOTS = 2, 64
few = st.integers(0, 7)  # the tokens that the logits below favour, so that every rule comes into play
requests = st.builds(
    Request,
    token_ids=st.lists(few, min_size=1, max_size=4),
    seed=st.integers(0, 2**63 - 1),
    temperature=st.sampled_from([1.0, 0, 1e-6, 0.4, 2.5]),
    top_k=st.sampled_from([None, -1, 1, 3, 20, 999]),
    top_p=st.sampled_from([None, 0.3, 0.9]),
    min_p=st.sampled_from([None, 0.02, 0.5, 1.0]),
    repetition_penalty=st.sampled_from([None, 0.8, 1.5]),
    frequency_penalty=st.sampled_from([None, -0.5, 1.0]),
    presence_penalty=st.sampled_from([None, -0.5, 1.5]),
    allowed_token_ids=st.none() | st.lists(few, min_size=1),
    bad_words=st.none() | st.lists(st.lists(few, min_size=1, max_size=3)),
    logit_bias=st.none() | st.dictionaries(few, st.sampled_from([-9.0, 1.5])),
    min_tokens=st.sampled_from([None, 1, 6]),
    stop_token_ids=st.none() | st.lists(few, max_size=2),
)


class Subclass(parts.GumbelSampler):
    """It is compiled around the kernel, which the default sampler calls directly."""


@pytest.fixture(scope="module", params=["pytorch", "kernels", pytest.param("compiled", marks=pytest.mark.slow)])
def loop(request, tiny_llama):
    own = [f"runner.sampler._target_={__name__}.Subclass"] if request.param == "compiled" else []
    return build("ar", tiny_llama, f"scheduler.max_batch={SLOTS}", *own, mode=request.param).loop


def favouring_few(rows, seed):
    logits = torch.randn(rows, 300, generator=torch.Generator().manual_seed(seed)) * 1.5
    logits[:, 8:] -= 7
    return logits


@given(batch=st.lists(requests, min_size=1, max_size=5))
def test_a_mixed_batch_gets_the_tokens_of_the_slow_sampler(loop, batch):
    sampler, outputs = loop.runner.parts.sampler, {slot: [] for slot in range(len(batch))}
    for slot, request in enumerate(batch):
        sampler.admit(slot, prepared(loop.input_processor, request))
    for step in range(12):
        if not outputs:
            break
        logits = favouring_few(len(outputs), step)
        positions = [len(batch[slot].token_ids) - 1 + step for slot in outputs]
        with torch.no_grad():
            tokens = loop.runner.choose_tokens.sample(logits, torch.tensor(list(outputs)), torch.tensor(positions))
        for row, token, (slot, output) in zip(logits.tolist(), tokens.tolist(), list(outputs.items()), strict=True):
            assert token == slow_sampler.next_token(row, batch[slot].token_ids, output, batch[slot], EOS)
            output.append(token)
            if token < 0:
                del outputs[slot]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.0},
        {"temperature": 3.0, "top_k": 40, "top_p": 0.8},
        {"temperature": 0.7, "min_p": 0.05, "repetition_penalty": 1.6, "logit_bias": {9: 7.0}, "bad_words": [[0]]},
    ],
)
def test_draws_pass_a_chi_squared_test(loop, fields):
    sampler, logits, rounds = loop.runner.parts.sampler, favouring_few(1, 0), 300
    chances = slow_sampler.distribution(logits[0].tolist(), [1, 3], [], Request(**fields), EOS)
    requests = [prepared(loop.input_processor, Request(token_ids=[1, 3], seed=seed, **fields)) for seed in range(SLOTS)]
    observed = torch.zeros(300, dtype=torch.int64)
    for position in range(1, 1 + rounds):
        for slot, request in enumerate(requests if position == 1 or "repetition_penalty" in fields else ()):
            sampler.admit(slot, request)
        with torch.no_grad():
            tokens = sampler(logits.repeat(SLOTS, 1), torch.arange(SLOTS), torch.full((SLOTS,), position))
        observed += tokens.bincount(minlength=300)
    assert observed[list(chances)].sum() == rounds * SLOTS

    cells = [(observed[token].item(), chance * rounds * SLOTS) for token, chance in chances.items()]
    common, rare = [cell for cell in cells if cell[1] >= 5], [cell for cell in cells if cell[1] < 5]
    pooled = [tuple(map(sum, zip(*rare, strict=True)))] if rare else []
    assert len(common) > 3
    assert scipy.stats.chisquare(*zip(*common, *pooled, strict=True)).pvalue > 0.001


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_a_number_fails_its_own_row(loop, value):
    sampler, logits = loop.runner.parts.sampler, favouring_few(2, 0)
    for slot in 0, 1:
        sampler.admit(slot, prepared(loop.input_processor, Request(token_ids=[1], temperature=0)))
    logits[1, 299] = value
    assert sampler(logits, torch.arange(2), torch.zeros(2, dtype=torch.int64)).tolist() == [logits[0].argmax(), -1]


@pytest.mark.parametrize("mode", ["pytorch", "kernels"])
@pytest.mark.parametrize(("logits", "winner"), [([21, 19.5], 0), ([16, 15.25], 1)])
def test_the_penalty_is_applied_once_and_in_float32(tiny_llama, mode, logits, winner):
    loop = build("ar", tiny_llama, "model.dtype=bfloat16", mode=mode).loop
    sampler = loop.runner.parts.sampler
    sampler.admit(0, prepared(loop.input_processor, Request(token_ids=[0, 0], temperature=0, repetition_penalty=1.05)))
    row = torch.tensor([logits + [0] * 298], dtype=torch.bfloat16)
    assert sampler(row, torch.tensor([0]), torch.tensor([1])).tolist() == [winner]


def test_penalty_and_min_tokens_match_transformers(text_engine, tiny_llama):
    model, prompt = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), [7, 8, 9, 7]

    def theirs(**options):
        ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=30, pad_token_id=0, **options)
        return ids[0, len(prompt) :].tolist()

    stop = theirs()[2]
    plain, penalized, stopped, delayed = text_engine.generate(
        Request(token_ids=prompt, max_tokens=30, **fields)
        for fields in (
            {},
            {"repetition_penalty": 1.8},
            {"stop_token_ids": [stop]},
            {"stop_token_ids": [stop], "min_tokens": 3},
        )
    )
    assert plain.token_ids != penalized.token_ids == theirs(repetition_penalty=1.8)
    assert (stopped.token_ids, stopped.finish_reason) == (theirs(eos_token_id=[2, stop]), "stop")
    assert stopped.token_ids != delayed.token_ids == theirs(eos_token_id=[2, stop], min_new_tokens=3)


def test_each_request_in_a_batch_has_its_own_settings(text_engine):
    settings = [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-9}, {}]
    *greedy, sampled = text_engine.generate(
        Request(**{"token_ids": [9], "max_tokens": 12, "temperature": 2, "seed": 0, **own}) for own in settings
    )
    assert [result.token_ids for result in greedy[1:]] == [greedy[0].token_ids] * 3
    assert sampled.token_ids != greedy[0].token_ids


def test_logprobs_and_ranks_match_transformers(text_engine, tiny_llama):
    model, counts = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), [None, 0, 3, -1]
    settings = {"max_tokens": 5, "ignore_eos": True, "temperature": 2, "seed": 1, "logit_bias": {9: 3}}
    none, *results = text_engine.generate(Request(token_ids=[7, 8], logprobs=n, **settings) for n in counts)
    assert none.logprobs is None
    with torch.no_grad():
        raw = model(torch.tensor([[7, 8, *none.token_ids[:-1]]])).logits[0, 1:].log_softmax(1)
    for result, count in zip(results, [0, 3, 300], strict=True):
        for token, entries, row in zip(none.token_ids, result.logprobs, raw, strict=True):
            ids = [entry["token_id"] for entry in entries]
            assert ids[:4] == [token, *row.topk(min(count, 3)).indices.tolist()]
            assert [entry["logprob"] for entry in entries] == pytest.approx(row[ids].tolist(), abs=1e-5)
            assert [entry["rank"] for entry in entries] == [(row >= row[token]).sum(), *range(1, count + 1)]


def test_a_talker_penalizes_only_its_own_codes_and_its_head_has_its_own_settings():
    engine = build("ar_mtp", TINY_TTS).engine
    base = {"text": "Hello.", "max_tokens": 30, "ignore_eos": True, "temperature": 0, "seed": 0, "export": ["codes"]}
    greedy, penalized, top_one, warm = engine.generate(
        Request(**base, **own)
        for own in (
            {"repetition_penalty": 1},
            {"repetition_penalty": 1e6, "presence_penalty": 2},
            {"repetition_penalty": 1, "mtp": {"temperature": 5, "top_k": 1}},
            {"repetition_penalty": 1, "mtp": {"temperature": 5}},
        )
    )
    assert penalized.token_ids[0] == greedy.token_ids[0] == warm.token_ids[0]
    assert len(set(greedy.token_ids)) < len(set(penalized.token_ids))
    assert torch.equal(top_one.tensors["codes"], greedy.tensors["codes"])
    assert not torch.equal(warm.tensors["codes"][0], greedy.tensors["codes"][0])
