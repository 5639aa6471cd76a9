"""Qwen3-TTS against what the makers' package computes."""

import attrs
import pytest
import torch

from omnirun.engine.step.speech_output import DROPPED_TEXT
from omnirun.kernels import native
from omnirun.runner.compile import compiler, jit
from tests.helpers.support import HAS_GPU, TINY_TTS, build, golden_cases, in_mode, needs_reference, tts_folder

CHECKPOINTS = {"custom_voice": [], "voice_design": [], "base": [], "custom_voice_wide": [needs_reference]}
MATRIX = [
    in_mode(name, mode, slow=slow, marks=marks)
    for name, marks in CHECKPOINTS.items()
    for mode, slow in [
        ("pytorch", False),
        ("kernels", False),
        ("compiled", name != "custom_voice"),
        ("compiled_pytorch", True),
        ("graphs", name != "base" and not HAS_GPU),
        ("triton", not HAS_GPU),
        ("compiled_cuda", name != "custom_voice"),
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
    cases = list(golden_cases(checkpoint))
    sizes = "scheduler.max_step_tokens=37", f"scheduler.max_batch={len(cases)}"
    assembly = build("ar_mtp", tts_folder(checkpoint) / "checkpoint", *sizes, mode=mode)
    engine, requests = assembly.engine, [request for _, request, _, _ in cases]

    alone = [engine.generate([request])[0] for request in requests]
    for results in (alone, engine.generate(requests)):
        for (name, _, golden, reason), result in zip(cases, results, strict=True):
            check(name, result, golden, reason)
    assert assembly.compiler.recompiles == 0


def test_a_voice_that_stops_with_text_unread_makes_what_the_makers_does_and_fails(speech_engine):
    [(_, request, golden, _)] = [case for case in golden_cases("custom_voice") if case[3] == "stop"]
    [result] = speech_engine.generate([attrs.evolve(request, stop_token_ids=None, export=["codes"])])
    assert (result.finish_reason, result.error) == ("error", DROPPED_TEXT.message)
    assert torch.equal(result.tensors["codes"], golden["codes"].long())
    torch.testing.assert_close(torch.from_numpy(result.audio), golden["waveform"], atol=1e-5, rtol=0)


@pytest.mark.triton
@pytest.mark.replay
def test_the_short_cases_on_the_triton_kernels():
    """As many as the interpreter runs in a minute."""
    cases = [case for case in golden_cases("custom_voice") if len(case[2]["codes"]) <= 4][-3:]
    sizes = "scheduler.max_step_tokens=12", "scheduler.max_batch=2", "runner.capture.buckets=[1,2]"
    assembly = build("ar_mtp", TINY_TTS, *sizes, "runner.audio_streamer.chunk_frames=[1,3]", mode="triton")
    results = assembly.engine.generate(request for _, request, _, _ in cases)
    for (name, _, golden, reason), result in zip(cases, results, strict=True):
        check(name, result, golden, reason)
    assert assembly.loop.runner.parts.capture.counts.graph_fallbacks == 0


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.skipif(HAS_GPU, reason="needs the interpreter")
def test_inductor_around_the_triton_kernels(monkeypatch, caplog):
    from omnirun.kernels.gpu import choice

    def refuse(call):
        raise RuntimeError("a GPU uses torch.compile")

    monkeypatch.setattr(native, "load", lambda library: choice.load(torch.device("cpu"), jit.own_cache))
    monkeypatch.setattr(compiler, "trace", refuse)
    cases = [case for case in golden_cases("custom_voice") if len(case[2]["codes"]) <= 4][-2:]
    sizes = "scheduler.max_step_tokens=12", "runner.input_batch.short_span=100"
    assembly = build("ar_mtp", TINY_TTS, *sizes, mode="compiled")
    caplog.clear()
    results = assembly.engine.generate(request for _, request, _, _ in cases)
    for (name, _, golden, reason), result in zip(cases, results, strict=True):
        check(name, result, golden, reason)
    assert assembly.loop.runner.context.model.backbone.live_lengths
    assert assembly.compiler.recompiles == 0
