"""Scorers for tests, which note what they were given."""

import signal
import sys

import numpy as np
import torch

CALLS = []  # Each request and result.
BUILT = []  # The settings of each `Heavy`.


def characters(request, result, scale=1):
    CALLS.append((request, result))
    return scale * len(request.text)


def characters_per_word(request, result, scale=1):
    return scale * len(request.text) / len(request.text.split())


def from_metadata(request, result):
    """Returns what the row's `score` column evaluates to."""
    CALLS.append((request, result))
    return eval(result.metadata["score"], {"np": np, "signal": signal, "sys": sys, "torch": torch})


def first_token(request, result):
    return result.token_ids[0]


class Heavy:
    def __init__(self, mb=0):
        BUILT.append(mb)
        self._weights = np.ones(mb << 20, np.uint8)

    def __call__(self, request, result):
        return len(self._weights)
