"""The ops on rows of logits, at the sizes at which the C++ takes its shortcuts."""

import numpy as np
import pytest
import scipy.special
import torch

from omnirun.kernels import PYTORCH
from tests.kernels.conftest import noise

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def awkward_rows(vocab):
    """Peaked, flat, tied, sorted, with the best tokens a vector's width apart, and with few tokens possible."""
    rows = noise(8, vocab) * torch.tensor([4, 0.01, 2, 3, 3, 1, 3, 3])[:, None]
    rows[2] = rows[2].round()
    rows[3] = rows[3].sort().values
    rows[4] = rows[4].sort(descending=True).values
    rows[5, ::128] += 9
    rows[6, :-3] = -torch.inf
    rows[7, 1::2] = -torch.inf
    return rows


@pytest.mark.parametrize("vocab", [2048, 20_011])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0, 50, 1), (1, None, 1), (0.9, 50, 1), (2, 300, 0.9), (0.8, None, 0.9), (1.5, None, 0.999), (1e-4, None, 0.5)],
)
def test_a_large_vocabulary_draws_as_it_does_with_a_sort(native, vocab, temperature, top_k, top_p):
    scores = awkward_rows(vocab).repeat(6, 1)
    knobs = torch.tensor([[temperature, top_k or vocab, top_p]], dtype=torch.float32).repeat(len(scores), 1)
    arguments = scores, knobs, torch.arange(len(scores)), torch.full((len(scores),), 256)
    assert native.draw(vocab)(*arguments).tolist() == PYTORCH.draw(vocab)(*arguments).tolist()


def test_a_top_p_too_small_for_float32_keeps_the_best_token(kernels):
    scores = noise(3, 3000)
    knobs = torch.tensor([[1, 3000, 1e-50]]).repeat(3, 1)
    assert torch.equal(kernels.draw(3000)(scores, knobs, torch.arange(3), torch.arange(3)), scores.argmax(1))


@both_dtypes
@pytest.mark.parametrize("vocab", [5, 64, 20_011])
def test_a_mask_forbids_exactly_the_tokens_whose_bits_are_clear(kernels, dtype, vocab):
    logits = noise(3, vocab).to(dtype)
    is_allowed = noise(3, vocab // 32 * 32 + 32, seed=1) > torch.tensor([[-9], [0], [9]])
    expected = logits.where(is_allowed[:, :vocab], -torch.inf)
    kernels.forbid(logits, torch.from_numpy(np.packbits(is_allowed.numpy(), axis=1, bitorder="little")))
    assert torch.equal(logits, expected)


@both_dtypes
@pytest.mark.parametrize(("vocab", "count"), [(9, 9), (3001, 0), (3001, 5), (20_011, 100)])
def test_logprobs_and_their_ranks(kernels, dtype, vocab, count):
    logits = ((awkward_rows(vocab) * 1024).round() / 1024).to(dtype)  # no two are near enough for rounding to tie them
    sampled = torch.full((len(logits),), vocab - 1)
    token_ids, values, ranks = kernels.top_logprobs(logits, sampled, count)
    all_expected = scipy.special.log_softmax(logits.double().numpy(), axis=1)
    for expected, own_ids, own_values, own_ranks in zip(all_expected, token_ids, values, ranks, strict=True):
        np.testing.assert_allclose(own_values, [expected[-1], *np.sort(expected)[::-1][:count]], atol=2e-5, rtol=0)
        possible = own_values.isfinite()
        ids = own_ids[possible].tolist()
        np.testing.assert_allclose(own_values[possible], expected[ids], atol=2e-5, rtol=0)
        assert own_ranks[possible].tolist() == [(expected >= expected[token_id]).sum() for token_id in ids]
        assert len(set(own_ids[1:][possible[1:]].tolist())) == possible[1:].sum()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_a_number_spoils_its_own_rows_logprobs(kernels, value):
    logits = noise(2, 1000)
    logits[1, 777] = value
    _, values, _ = kernels.top_logprobs(logits, torch.tensor([3, 3]), 2)
    assert values[:, 0].isnan().tolist() == [False, True]
