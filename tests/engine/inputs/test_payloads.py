"""prompt_embeds and additional_information, and what is said about a request that cannot run."""

import base64
import logging

import attrs
import pytest
import torch
import transformers

from omnirun import Request
from omnirun.parts import Span
from omnirun.request.payload import digest, flatten_information
from tests.helpers.support import TINY_TTS, build, submit

DTYPES = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "int64", "int8", "uint8", "bool", "complex64"]
GOOD = Request(token_ids=[5, 6], max_tokens=5, ignore_eos=True)
NAN = float("nan")
CYCLE = {}
CYCLE["again"] = CYCLE


def serialized(tensor, prefix=""):
    data = base64.b64encode(bytes(tensor.clone().untyped_storage())).decode()
    fields = {"data": data, "shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
    return {prefix + name: value for name, value in fields.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_every_dtype_round_trips(dtype, shape):
    tensor = (torch.arange(torch.Size(shape).numel()) * 1.5 + 1).view(shape).to(getattr(torch, dtype))
    found = flatten_information({"a": tensor, "b": serialized(tensor), "c": serialized(tensor, "tensor_")})
    assert [serialized(found[name]) for name in "abc"] == [serialized(tensor)] * 3


def test_a_strided_view_is_taken_by_its_values():
    view, plain = (digest(flatten_information({"k": x})) for x in (torch.ones(1, 3)[:, 0], torch.ones(1)))
    assert view == plain


def test_information_is_flattened():
    given = {"meta": {"turn": 2, "gone": None}, "ids": {"list_data": [1, 2]}, "name": {"scalar_data": "x"}, "no": None}
    assert flatten_information(given) == {"meta.turn": 2, "ids": [1, 2], "name": "x"}
    assert flatten_information({"entries": given}) == flatten_information(given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prompt_embeds_match_transformers(text_engine, tiny_llama, dtype):
    embeds = torch.randn(30, 48, generator=torch.Generator().manual_seed(0)).to(dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    expected = model.generate(inputs_embeds=embeds.float()[None], max_new_tokens=8, pad_token_id=0)[0].tolist()
    forms = embeds, embeds[None], serialized(embeds), embeds.float().numpy(), embeds.tolist()
    results = text_engine.generate(Request(prompt_embeds=x, max_tokens=8, export=["token_ids"]) for x in forms)
    assert [result.token_ids for result in results] == [expected] * 5
    assert results[0].tensors["token_ids"].tolist() == [-1] * 30 + expected[:-1]


def test_a_talkers_own_prompt_embeddings_give_the_same_speech(speech_engine):
    request = Request(text="Hello.", text_layout="whole", max_tokens=6, seed=1, export=["hidden.0", "codes"])
    [spoken] = speech_engine.generate([attrs.evolve(request, export_positions="prompt")])
    [again] = speech_engine.generate([attrs.evolve(request, text=None, prompt_embeds=spoken.tensors["hidden.0"])])
    assert torch.equal(again.tensors["codes"], spoken.tensors["codes"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(({name: NAN}, name) for name in ("top_p", "min_p", "repetition_penalty", "presence_penalty", "max_tokens")),
        *(({name: -2}, name) for name in ("temperature", "top_k", "min_p", "seed", "min_tokens", "logprobs")),
        *(({name: 2.5}, name) for name in ("top_p", "min_p", "frequency_penalty", "priority")),
        *(({name: [300]}, "beyond the vocabulary") for name in ("token_ids", "stop_token_ids", "allowed_token_ids")),
        ({"token_ids": [-1]}, "token_ids"),
        ({"temperature": float("inf")}, "temperature"),
        ({"logit_bias": {300: 1}}, "beyond the vocabulary"),
        ({"logit_bias": {3: NAN}}, "logit_bias"),
        ({"bad_words": [[1, 300]]}, "beyond the vocabulary"),
        ({"bad_words": [[1] * 17]}, "16 tokens"),
        ({"logprobs": 301}, "at most 300"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [4], "bad_words": [[4, 4]]}, "every one was ruled out"),
        ({"stop": "x"}, "needs a tokenizer"),
        ({"prompt_embeds": torch.zeros(3, 47)}, "takes [length, 48]"),
        ({"prompt_embeds": torch.full((3, 48), NAN)}, "finite"),
        ({"prompt_embeds": [[1.0], [1.0, 2.0]]}, "is not a tensor"),
        ({"prompt_embeds": {**serialized(torch.zeros(3, 48)), "shape": [4, 48]}}, "has 576 bytes"),
        ({"prompt_embeds": {**serialized(torch.zeros(3, 48)), "dtype": "load"}}, "unknown dtype"),
        ({"additional_information": {"x": {**serialized(torch.zeros(3), "tensor_"), "tensor_shape": [2]}}}, "12 bytes"),
        ({"additional_information": {"x": object()}}, "additional_information.x"),
        ({"prompt_embeds": {"data": bytes(48), "shape": [1, 48], "dtype": "uint4"}}, "cannot be read"),
        ({"token_ids": torch.ones(2, device="meta")}, "cannot be read"),
        ({"additional_information": CYCLE}, "RecursionError"),
        ({"additional_information": [1]}, "must be a mapping"),
    ],
)
def test_a_bad_request_fails_alone(text_engine, fields, cause):
    bad = attrs.evolve(GOOD, **({"token_ids": None} if "prompt_embeds" in fields else {}), **fields)
    [alone], (before, failed, after) = text_engine.generate([GOOD]), text_engine.generate([GOOD, bad, GOOD])
    assert failed.finish_reason == "error"
    assert cause in failed.error
    assert before.token_ids == after.token_ids == alone.token_ids


def test_requests_may_share_an_id(text_engine):
    results = text_engine.generate(attrs.evolve(GOOD, id="same", max_tokens=count) for count in (4, 2))
    assert [(result.id, len(result.token_ids)) for result in results] == [("same", 4), ("same", 2)]


def test_reprs_and_logs_show_no_text_and_no_tokens(caplog):
    caplog.set_level(logging.DEBUG, "omnirun")
    loop = build("ar_mtp", TINY_TTS).loop
    private = {"additional_information": {"note": "secret"}, "allowed_token_ids": [123]}
    requests = [Request(seed=0, max_tokens=2, **private, **x) for x in ({"text": "secret"}, {"token_ids": [123]})]
    chunks = [submit(loop, request)[1] for request in requests]
    plan = loop.scheduler.schedule()
    loop.runner.execute_model(plan)
    spans = [Span(new.request, slot=0, start=0, length=2, samples=True, drafts=[123]) for new in plan.new_requests]
    output = loop.runner.sample_tokens().get_output()
    loop.abort_all()
    stopped = attrs.evolve(plan.new_requests[0].request.sampling, stop=("secret",)), Request(stop="secret")
    shown = repr([stopped, requests, plan, spans, chunks]) + caplog.text + repr(output).partition(" at 0x")[0]
    assert "text=<length 6>" in shown
    assert "secret" not in shown
    assert "123" not in shown
