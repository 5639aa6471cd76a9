"""What cuBLAS, cuDNN and Triton would do to an engine on a card."""

import gc

import numpy as np
import pytest
import torch

from omnirun import Request
from tests.helpers.mixed_requests import assert_same, traffic
from tests.helpers.support import HAS_GPU, load

pytestmark = pytest.mark.replay
SMALL = "scheduler.max_batch=1", "scheduler.max_step_tokens=8", "runner.input_batch.short_span=9999"


def test_closing_an_engine_leaves_anothers_graphs_their_workspace(tiny_llama):
    kept = load("ar", tiny_llama, *SMALL, mode="graphs")
    for priority in 0, -1:  # PyTorch's pools have 32 streams, so the first engine's is now the next
        for _ in range(31):
            torch.cuda.Stream(torch.device("cuda", 0), priority=priority)
    load("ar", tiny_llama, *SMALL, mode="graphs").close()
    gc.collect()
    torch.cuda.empty_cache()
    requests = traffic("ar", 2)
    assert_same(kept.generate(requests), load("ar", tiny_llama).generate(requests))


def test_audio_is_encoded_in_true_float32(tiny_omni):
    recording = np.random.default_rng(0).uniform(-0.5, 0.5, 5000).astype(np.float32), 16_000
    request = Request(audio=recording, max_tokens=0, export=["hidden.0"])
    [on_card], [on_cpu] = (
        load("ar", tiny_omni.folder, *SMALL, mode=x).generate([request]) for x in ("graphs", "pytorch")
    )
    torch.testing.assert_close(on_card.tensors, on_cpu.tensors, atol=1e-5, rtol=1e-5)


@pytest.mark.skipif(HAS_GPU, reason="changes the simulated card")
@pytest.mark.parametrize(("capability", "warns"), [((7, 5), True), ((8, 0), False)])
def test_a_card_that_triton_does_not_support_is_told_so(card, tiny_llama, caplog, capability, warns):
    card.capability = capability
    load("ar", tiny_llama, *SMALL, mode="graphs")
    assert ("older than Ampere" in caplog.text) == warns
