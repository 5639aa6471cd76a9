"""A batch of requests that use many features, and a comparison of two engines' results."""

import numpy as np
import pytest
import torch

from omnirun import Request

FEATURES = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "logprobs": 2},
    {"temperature": 1.2, "repetition_penalty": 1.3, "export": ["hidden", "hidden.1"]},
    {"temperature": 1.0, "logit_bias": {7: 2.0}, "export": ["hidden"], "export_positions": "mean"},
    {"temperature": 0.7, "min_p": 0.05, "min_tokens": 2},
]


def traffic(runner, count=7):
    """They differ in length, so the batch takes every size, and later ones are read while others decode."""
    return [
        Request(
            **{"text": "Hi there"[: 2 + i]} if runner == "ar_mtp" else {"token_ids": list(range(5 + i, 8 + 4 * i))},
            **FEATURES[i % len(FEATURES)],
            max_tokens=10 - i,
            ignore_eos=True,
            seed=i,
        )
        for i in range(count)
    ]


def assert_same(results, expected):
    for ours, right in zip(results, expected, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (right.token_ids, right.finish_reason)
        torch.testing.assert_close(ours.tensors, right.tensors, atol=1e-4, rtol=0)
        own, others = ([x["logprob"] for best in r.logprobs or () for x in best] for r in (ours, right))
        assert own == pytest.approx(others, abs=1e-4)
        if right.audio is not None:
            np.testing.assert_allclose(ours.audio, right.audio, atol=1e-5, rtol=0, strict=True)
