"""Prefix hits, preemption and drafts save or redo work, and change no output."""

import attrs
import numpy as np
import pytest
import torch
import transformers

from omnirun import Request
from omnirun.parts import CodePredictorHead, NGramDrafter
from tests.helpers.support import TINY_TTS, assert_idle, build, joined, submit

PROMPT = list(range(10, 60))


def counted(assembly, *requests):
    """The results, and how many positions came from the prefix cache."""
    counts = assembly.loop.scheduler.counts
    before = counts.prefix_hit_tokens
    return *assembly.engine.generate(requests), counts.prefix_hit_tokens - before


@pytest.mark.parametrize("step_tokens", [512, 7])
def test_hidden_rows_cold_and_warm_equal_transformers(tiny_llama, step_tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[-1][0]
    assembly = build("ar", tiny_llama, f"scheduler.max_step_tokens={step_tokens}", mode="kernels")
    request = Request(token_ids=PROMPT, max_tokens=0, export=["hidden"])
    for positions, rows, hits in (("all", expected, 0), ("all", expected, 0), ("last", expected[-1:], 48)):
        result, found = counted(assembly, attrs.evolve(request, export_positions=positions))
        assert found == hits
        torch.testing.assert_close(result.tensors["hidden"], rows, atol=1e-4, rtol=0)


def test_requests_that_arrive_together_share_a_prefix(tiny_llama):
    requests = [Request(token_ids=[*PROMPT, n], max_tokens=6, ignore_eos=True) for n in range(3)]
    *shared, hits = counted(build("ar", tiny_llama), *requests)
    *apart, none = counted(build("ar", tiny_llama, "cache.prefix=false"), *requests)
    assert (hits, none) == (96, 0)
    assert [result.token_ids for result in shared] == [result.token_ids for result in apart]


def test_a_talkers_frames_leave_the_cache_to_its_voices():
    assembly = build("ar_mtp", TINY_TTS, "cache.block_size=4", "cache.num_blocks=64", mode="kernels")
    blocks = set()
    for seed in range(4):
        state, _ = submit(assembly.loop, Request(text="Good morning.", max_tokens=40, ignore_eos=True, seed=seed))
        while assembly.loop.has_work:
            assembly.loop.step()
            blocks.update(state.sequence.block_ids)
    prompt_length = state.request.prompt.length
    assert assembly.loop.counts()["prefix_hit_tokens"] == 3 * ((prompt_length - 1) // 4 * 4) > 0
    assert len(blocks) <= (prompt_length + 40) // 4 + 2


def test_the_prefix_cache_tells_embeddings_and_conditioning_apart(tiny_llama):
    warm, cold = build("ar", tiny_llama), build("ar", tiny_llama, "cache.prefix=false")
    embeds = torch.randn(40, 48, generator=torch.Generator().manual_seed(0))
    later = embeds.index_fill(0, torch.tensor(20), 1)
    for fields, hits in (
        ({"prompt_embeds": embeds}, 0),
        ({"prompt_embeds": embeds.clone()}, 32),
        ({"prompt_embeds": -embeds}, 0),
        ({"prompt_embeds": later}, 16),
        ({"prompt_embeds": embeds, "additional_information": {"speaker": torch.zeros(2)}}, 0),
        ({"prompt_embeds": embeds, "additional_information": {"speaker": torch.ones(2)}}, 0),
        ({"prompt_embeds": embeds, "additional_information": {"speaker": torch.ones(2)}}, 32),
    ):
        request = Request(**fields, max_tokens=2, ignore_eos=True, export=["hidden"], export_positions="last")
        (result, found), (expected, _) = counted(warm, request), counted(cold, request)
        assert found == hits
        torch.testing.assert_close(result.tensors, expected.tensors)


def test_the_prefix_cache_tells_voices_apart():
    warm, cold = (build("ar_mtp", TINY_TTS, "cache.block_size=2", f"cache.prefix={on}") for on in (True, False))
    voices = warm.loop.runner.context.model.speech.voices[:2]
    for voice in voices * 2:
        request = Request(text="One text.", voice=voice, seed=0, max_tokens=4, text_layout="whole")
        (result, hits), (expected, _) = counted(warm, request), counted(cold, request)
        assert abs(result.audio - expected.audio).max() < 1e-5
    assert hits > 10


class CountingHead(CodePredictorHead):
    num_frames = 0

    def __call__(self, hidden, first, slots, positions):
        self.num_frames += len(first)
        return super().__call__(hidden, first, slots, positions)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("frame", [1, 10, 96])
def test_preempted_speech_goes_on_in_another_slot(speech_engine, frame, overlap):
    sizes = "scheduler.max_batch=2", "scheduler.max_step_tokens=13", f"scheduler.overlap={overlap}"
    head = f"runner.mtp_head._target_={__name__}.CountingHead"
    loop = build("ar_mtp", TINY_TTS, *sizes, head, "cache.prefix=false", mode="kernels").loop
    request = Request(text="On and on. " * 8, seed=4, max_tokens=frame + 9, ignore_eos=True, export=["codes", "hidden"])
    request = attrs.evolve(request, text_layout="incremental")
    loop.runner.parts.mtp_head.num_frames = 0

    state, chunks = submit(loop, request)
    submit(loop, Request(text="Me first.", priority=-1, max_tokens=frame + 8, ignore_eos=True))
    while state.num_output_tokens < frame:
        loop.step()
    slot = loop.runner.parts.request_store.find(state.key)[1]
    submit(loop, Request(text="Me too.", priority=-1, max_tokens=12, ignore_eos=True))
    while not (loop.scheduler.counts.preemptions and loop.scheduler.sequences[state.key].status.has_slot):
        assert loop.has_work
        loop.step()
    assert loop.scheduler.counts.preemptions == 1
    assert loop.runner.parts.request_store.find(state.key)[1] != slot
    while loop.has_work:
        loop.step()

    result, [alone] = joined(chunks), speech_engine.generate([request])
    assert torch.equal(result.tensors["codes"], alone.tensors["codes"])
    torch.testing.assert_close(result.tensors["hidden"], alone.tensors["hidden"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(result.audio, alone.audio, atol=1e-5, rtol=0, strict=True)
    assert loop.runner.parts.mtp_head.num_frames == frame + 9 + frame + 8 + 12  # none went through it twice
    assert_idle(loop)


def test_a_request_that_could_never_fit_fails_alone(tiny_llama):
    engine = build("ar", tiny_llama, "cache.block_size=4", "cache.num_blocks=5").engine
    long_output, long_prompt, fits, unlimited = engine.generate(
        Request(token_ids=[5] * length, max_tokens=count, ignore_eos=True)
        for length, count in ((10, 12), (21, 1), (10, 11), (10, None))
    )
    assert "could never fit the KV cache" in long_output.error
    assert "limit is 20 positions (cache.num_blocks)" in long_prompt.error
    assert len(fits.token_ids) == len(unlimited.token_ids) == 11


class Oracle:
    """Drafts a known answer, with a mistake at every fifth place and an id that does not exist at every seventh."""

    answer = ()

    @attrs.frozen
    class Config:
        max_tokens: int
        min_match: int
        max_match: int

    def __init__(self, config, context):
        self.max_tokens = config.max_tokens

    def __call__(self, token_ids):
        places = range(len(token_ids), min(len(token_ids) + self.max_tokens, len(self.answer)))
        return [9999 if at % 7 == 0 else 3 if at % 5 == 0 else self.answer[at] for at in places]


ORACLE = (
    f"runner.drafter._target_={__name__}.Oracle",
    "runner.drafter.max_tokens=3",
    "runner.speculation.adaptive=false",
)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "frequency_penalty": 1, "top_k": 9}])
def test_a_users_drafter_changes_no_output(text_engine, tiny_llama, monkeypatch, sampling):
    request = Request(token_ids=[4], max_tokens=40, ignore_eos=True, seed=0, export=["hidden"], logprobs=1, **sampling)
    [plain] = text_engine.generate([request])
    monkeypatch.setattr(Oracle, "answer", [4, *plain.token_ids])
    assembly = build("ar", tiny_llama, *ORACLE)
    stopping = attrs.evolve(request, stop_token_ids=plain.token_ids[21:22])
    drafted, stopped = assembly.engine.generate([request, stopping])

    assert drafted.token_ids == plain.token_ids
    assert [best[1]["token_id"] for best in drafted.logprobs] == [best[1]["token_id"] for best in plain.logprobs]
    torch.testing.assert_close(drafted.tensors, plain.tensors, atol=1e-4, rtol=0)
    assert stopped.token_ids == plain.token_ids[: plain.token_ids.index(plain.token_ids[21]) + 1]
    assert len(stopped.tensors["hidden"]) == len(stopped.token_ids)
    counts = assembly.loop.scheduler.counts
    assert 15 < counts.accepted_draft_tokens < counts.draft_tokens


def test_a_drafter_that_raises_fails_one_request(tiny_llama, monkeypatch):
    monkeypatch.setattr(Oracle, "__call__", lambda _, token_ids: {4: []}[token_ids[0]])
    engine = build("ar", tiny_llama, *ORACLE).engine
    good, bad = engine.generate(Request(token_ids=[first], max_tokens=5, ignore_eos=True) for first in (4, 5))
    assert len(good.token_ids) == 5
    assert "the drafter raised KeyError" in bad.error


@pytest.mark.parametrize(
    ("history", "draft"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 4, 1, 2, 5, 6, 7, 1, 2], [3, 4, 1]),  # the longest match
        ([1, 2, 3, 3, 1, 2, 5, 6, 7, 1, 2], [5, 6, 7]),  # then the latest
        ([1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_the_ngram_drafter(history, draft):
    assert NGramDrafter(NGramDrafter.Config(max_tokens=3), None)(np.array(history, np.int32)) == draft
