"""`logprobs_mode=processed`, against transformers' logits processors."""

import pytest
import torch
import transformers

from omnirun import Request
from tests.helpers.support import load


@pytest.mark.parametrize("mode", ["pytorch", "kernels"])
def test_logprobs_are_those_of_the_draw(make_text_model, mode):
    model, folder = make_text_model()
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.MinPLogitsWarper(0.02),
            transformers.TopKLogitsWarper(30),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    fields = {"token_ids": [5, 6, 7], "max_tokens": 6, "ignore_eos": True, "seed": 1, "logprobs": -1}
    fields |= {"repetition_penalty": 1.3, "temperature": 0.7, "min_p": 0.02, "top_k": 30, "top_p": 0.9}
    processed = fields | {"logprobs_mode": "processed"}
    requests = Request(**fields), Request(**processed), Request(**processed | {"temperature": 0})
    raw, result, greedy = load("ar", folder, mode=mode).generate(requests)
    assert raw.token_ids == result.token_ids
    assert len(raw.logprobs[0]) == 1 + model.config.vocab_size
    assert [[x["logprob"] for x in entry] for entry in greedy.logprobs] == [[0, 0]] * 6
    for step, (own, *best) in enumerate(result.logprobs):
        ids = torch.tensor([fields["token_ids"] + result.token_ids[:step]])
        [logprobs] = processors(ids, model(ids).logits[:, -1]).log_softmax(1).tolist()
        expected = {token_id: x for token_id, x in enumerate(logprobs) if x > -torch.inf}
        assert {x["token_id"]: x["logprob"] for x in best} == pytest.approx(expected, abs=1e-4)
        assert own["logprob"] == pytest.approx(expected[result.token_ids[step]], abs=1e-4)
