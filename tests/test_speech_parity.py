"""Qwen3-TTS against what the makers' package computes."""

import attrs
import pytest
import torch
from support import build, golden_cases, needs_reference, tts_folder

CHECKPOINTS = {"custom_voice": [], "voice_design": [], "custom_voice_wide": [needs_reference]}
MATRIX = [
    pytest.param(name, mode, marks=marks + [pytest.mark.slow] * slow)
    for name, marks in CHECKPOINTS.items()
    for mode, slow in [
        ("pytorch", False),
        ("kernels", False),
        ("compiled", name != "custom_voice"),
        ("compiled_pytorch", True),
    ]
]


def check(name, result, golden, reason):
    def close(actual, expected, tolerance):
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, msg=lambda text: f"{name}: {text}")

    assert (name, result.finish_reason) == (name, reason)
    prompt, frames = len(golden["prefill_embeds"]), len(golden["codes"])
    close(result.tensors["codes"], golden["codes"].long(), 0)
    close(result.tensors["hidden.0"][:prompt], golden["prefill_embeds"], 1e-4)
    close(result.tensors["hidden"][prompt - 1 : prompt - 1 + frames], golden["talker_hidden"], 1e-4)
    close(torch.from_numpy(result.audio), golden["waveform"], 1e-5)


@pytest.mark.parametrize(("checkpoint", "mode"), MATRIX)
def test_every_case_alone_and_batched(checkpoint, mode):
    assembly = build("ar_mtp", tts_folder(checkpoint) / "checkpoint", "scheduler.max_step_tokens=37", mode=mode)
    engine, cases = assembly.engine, list(golden_cases(checkpoint))
    requests = [request for _, request, _, _ in cases]
    # Without an inner layer among the exports, decode steps take the captured unit.
    plain = [attrs.evolve(request, export=["codes"]) for request in requests]

    alone = [engine.generate([request])[0] for request in requests]
    for results in (alone, engine.generate(requests)):
        for (name, _, golden, reason), result in zip(cases, results, strict=True):
            check(name, result, golden, reason)
    for (_, _, golden, _), result in zip(cases, engine.generate(plain), strict=True):
        assert result.tensors["codes"].tolist() == golden["codes"].tolist()
    assert assembly.compiler.recompiles == 0
