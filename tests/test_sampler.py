import pytest
import torch
import transformers
from support import build

from omnirun import Request


@pytest.mark.parametrize(("logits", "winner"), [([21, 19.5], 0), ([16, 15.25], 1)])
def test_the_penalty_is_applied_once_and_in_float32(tiny_llama, logits, winner):
    loop = build("ar", tiny_llama, "model.dtype=bfloat16").loop
    sampler = loop.runner.parts.sampler
    sampler.admit(0, loop.submit(Request(token_ids=[0, 0], temperature=0, repetition_penalty=1.05), "", 0).request)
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
