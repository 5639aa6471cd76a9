"""Requests with only what the scheduler reads."""

from types import SimpleNamespace

import numpy as np

from omnirun.request.prepared import Export, PreparedRequest, Prompt

NOTHING = Export(names=(), layers={}, positions="all")
UNSCORED = SimpleNamespace(prompt_logprobs=None)


def request(key, length, max_tokens, priority=0):
    prompt = Prompt(rows=np.arange(length, dtype=np.int32)[:, None], length=length, max_tokens=max_tokens)
    return PreparedRequest(
        key=key, id="", priority=priority, prompt=prompt, max_tokens=max_tokens, sampling=UNSCORED, export=NOTHING
    )
