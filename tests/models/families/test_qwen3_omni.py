"""Qwen3-Omni against transformers, on a tiny checkpoint."""

import functools
import json

import attrs
import numpy as np
import pytest
import soundfile
import torch
import transformers

import omnirun
from omnirun import ConfigError, Request
from omnirun.cli.main import main
from omnirun.config.compose import compose
from omnirun.config.schema import ModelConfig
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.registry import load_model
from tests.helpers.omni_requests import AUDIO, FRAMES, GREEDY, TOKENS, sound, user
from tests.helpers.support import assert_idle, build, copy_checkpoint, edit_json, in_mode, joined, load

# Messages, the seconds of each recording, and the voice. A window has 2 s, and a chunk 1 s.
CASES = {
    "text": ([user("Why?")], [], "Ethan"),
    "turns": (
        [
            {"role": "system", "content": "Be brief."},
            user("Hi"),
            {"role": "assistant", "content": "Hello"},
            user("So?"),
        ],
        [],
        "Chelsie",
    ),
    "under a chunk": ([user(AUDIO)], [0.437], "Ethan"),
    "whole windows": ([user(AUDIO, "What?")], [4], "Ethan"),
    "two recordings": (
        [user("A", AUDIO), {"role": "assistant", "content": "B"}, user(AUDIO, "C")],
        [2.33, 1.505],
        "Chelsie",
    ),
}


@pytest.fixture(scope="module")
def case(tiny_omni):
    @functools.cache
    def made(name):
        messages, lengths, voice = CASES[name]
        recordings = [sound(seconds, seed) for seed, seconds in enumerate(lengths)]
        request = Request(messages=messages, audio=[(x, 16_000) for x in recordings] or None, voice=voice, **GREEDY)
        return request, tiny_omni.answer(*tiny_omni.prompt(messages, recordings), TOKENS, FRAMES, voice)

    return made


@pytest.fixture(scope="module")
def engine(tiny_omni):
    return load("omni", tiny_omni.folder, mode="kernels")


def assert_matches(result, answer):
    assert (result.error, result.token_ids) == (None, answer.token_ids)
    assert result.tensors["codes"].tolist() == answer.codes.tolist()
    assert len(result.audio) == 1920 * len(answer.codes) - 555
    assert 0.01 < answer.waveform.std() < 0.9
    np.testing.assert_allclose(result.audio, answer.waveform, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "mode",
    [
        "pytorch",
        "kernels",
        in_mode("compiled", slow=True),
        in_mode("compiled_pytorch", slow=True),
        in_mode("graphs"),
        in_mode("triton", slow=True),
    ],
)
def test_text_codes_and_waveform_alone_and_batched(tiny_omni, case, mode):
    small = "scheduler.max_batch=3", "scheduler.max_step_tokens=40", "scheduler.max_encoder_tokens=30"
    assembly = build("omni", tiny_omni.folder, *small, mode=mode)
    requests, answers = zip(*map(case, CASES), strict=True)
    alone = [assembly.engine.generate([request])[0] for request in requests]
    for result, answer in zip(alone + assembly.engine.generate(requests), answers * 2, strict=True):
        assert_matches(result, answer)
    assert assembly.counts()["recompiles"] == 0
    if mode == "graphs":
        assert assembly.counts()["graph_replays"] > 100
    for stage in assembly.stages:
        assert_idle(stage.loop)


def test_preemption_overlap_and_an_encoder_cache_that_keeps_nothing(tiny_omni, case):
    tight = "cache.block_size=4", "cache.num_blocks=34", "cache.encoder_tokens=0", "scheduler.overlap=true"
    assembly = build("omni", tiny_omni.folder, *tight, "scheduler.max_step_tokens=7", "stages.talker.max_lead=1")
    requests, answers = zip(*map(case, [*CASES] * 2), strict=True)
    for result, answer in zip(assembly.engine.generate(requests), answers, strict=True):
        assert_matches(result, answer)
    assert assembly.counts()["preemptions"] > 0
    assert not any(stage.loop.runner.encoder_cache.outputs for stage in assembly.stages)


def test_a_stream_and_the_ways_to_give_audio(tiny_omni, case, engine, tmp_path):
    request, answer = case("whole windows")
    [(samples, rate)], token_ids = request.audio, tiny_omni.prompt(request.messages, [sound(4)])[0]
    soundfile.write(path := tmp_path / "a.wav", np.stack([samples] * 2, 1), rate, "FLOAT")
    assert_matches(joined(list(engine.stream(request))), answer)
    for fields in (
        {"text": "What?", "audio": path},
        {"messages": [{"role": "user", "content": "What?"}], "audio": [path.read_bytes()]},
        {"token_ids": token_ids, "audio": (samples, rate)},
    ):
        assert_matches(engine.generate([Request(**fields, **GREEDY)])[0], answer)
    only, answer = case("under a chunk")
    assert_matches(engine.generate([Request(audio=only.audio, **GREEDY)])[0], answer)


def test_the_talker_stops_by_itself_and_after_a_thinker_that_did(tiny_omni, case, tmp_path):
    """The stop tokens are changed to ones that these greedy runs reach."""
    request, answer = case("text")
    config = json.loads(
        (folder := copy_checkpoint(tiny_omni.folder, tmp_path / "copy")).joinpath("config.json").read_text()
    )
    stop, talker = answer.token_ids[4], tiny_omni.model.config.talker_config
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny_omni.ids, "im_end", stop)
        longer = tiny_omni.answer(*tiny_omni.prompt(request.messages), TOKENS, FRAMES)
        patch.setattr(talker, "codec_eos_token_id", int(longer.codes[-3, 0]))
        shorter = tiny_omni.answer(*tiny_omni.prompt(request.messages), TOKENS, FRAMES)
        changed = config["talker_config"] | {"codec_eos_token_id": talker.codec_eos_token_id}
    edit_json(folder / "config.json", im_end_token_id=stop, talker_config=changed)
    [result] = load("omni", folder).generate([request])
    assert_matches(result, shorter)
    assert (result.finish_reason, len(result.token_ids) < TOKENS, len(shorter.codes) < FRAMES) == ("stop", True, True)


def test_each_turn_of_an_open_request_is_heard_and_spoken(tiny_omni, engine):
    recordings, token_ids, chunks = [sound(2.4), sound(1.2, 1)], [], []
    with engine.open(Request(**GREEDY)) as live:
        for samples in recordings:
            live.feed(Request(text="And?", audio=(samples, 16_000)))
        live.end()
        chunks = list(live)
    ends = [n + 1 for n, chunk in enumerate(chunks) if chunk.segment_end]
    for turn, (start, end) in enumerate(zip([0, ends[0]], ends, strict=True)):
        own, _ = tiny_omni.prompt([user(AUDIO, "And?")], [recordings[turn]])
        token_ids += own
        _, audio = tiny_omni.prompt([user(AUDIO)] * (turn + 1), recordings[: turn + 1])
        answer = tiny_omni.answer(token_ids, audio, TOKENS, FRAMES)
        assert_matches(joined([*chunks[start : end - 1], attrs.evolve(chunks[end - 1], finish_reason="stop")]), answer)
        token_ids += answer.token_ids[:-1] + tiny_omni.tokenizer.encode("<|im_end|>\n")


def test_audio_may_come_in_pieces_that_get_no_answer(tiny_omni, engine):
    recordings = [sound(2), sound(1.2, 1)]
    token_ids, audio = tiny_omni.prompt([user(AUDIO, AUDIO)], recordings)
    cut = token_ids.index(tiny_omni.ids["audio_end"]) + 1
    with engine.open(Request(**GREEDY)) as live:
        live.feed(Request(token_ids=token_ids[:cut], audio=(recordings[0], 16_000), max_tokens=0))
        live.feed(Request(token_ids=token_ids[cut:], audio=(recordings[1], 16_000), max_tokens=TOKENS))
        live.end()
        assert_matches(joined(list(live)), tiny_omni.answer(token_ids, audio, TOKENS, FRAMES))


def test_the_encoder_keeps_to_its_budget_and_knows_audio_by_its_content(tiny_omni, monkeypatch):
    assembly = build("ar", tiny_omni.folder, "scheduler.max_encoder_tokens=60")
    steps, execute = [], assembly.loop.runner.execute_model
    monkeypatch.setattr(assembly.loop.runner, "execute_model", lambda plan: (steps.append(plan), execute(plan)))
    asked = [
        Request(audio=(sound(9, seed), 16_000), max_tokens=0, export=["hidden"], export_positions="last")
        for seed in (0, 1)
    ]
    first, other = assembly.engine.generate(asked)
    assert max(sum(x.length for x in plan.encoder_inputs) for plan in steps) == 52
    assert assembly.counts().items() >= {"encoder_num_inputs": 10, "encoder_output_tokens": 234}.items()

    [again] = assembly.engine.generate([attrs.evolve(asked[0], export_positions="all")])
    assert assembly.counts().items() >= {"encoder_num_inputs": 10, "encoder_cache_hits": 5}.items()
    [warm] = assembly.engine.generate(asked[1:])
    assert assembly.counts()["prefix_hit_tokens"] > 100
    for seed, results in (0, [first, again]), (1, [other, warm]):
        token_ids, audio = tiny_omni.prompt([user(AUDIO)], [sound(9, seed)])
        with torch.no_grad():
            right = tiny_omni.model.thinker(torch.tensor([token_ids]), **audio, output_hidden_states=True)
        for hidden in (result.tensors["hidden"] for result in results):
            torch.testing.assert_close(hidden, right.hidden_states[-1][0, -len(hidden) :], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [user({"type": "image", "image": "a.png"})]}, "images and video"),
        ({"messages": [user({"type": "video_url"})]}, "images and video"),
        ({"text": "<|image_pad|>"}, "images and video"),
        ({"messages": [user(AUDIO)]}, "1 places for audio, and audio has 0"),
        ({"messages": [user(AUDIO | {"audio": "a.wav"})]}, "next recording in audio"),
        ({"token_ids": [5], "audio": (sound(1), 16_000)}, "0 places"),
        ({"audio": "absent.wav"}, "audio 'absent.wav' is not a file"),
        ({"audio": (sound(0.01), 16_000)}, "audio lasts 0.01 s"),
        ({"audio": (sound(50), 16_000)}, "too long"),
        ({"audio": (sound(1), 16_000), "export": ["hidden"], "export_positions": "last"}, "all or prompt"),
        ({"text": "Hi", "voice": "nobody"}, "has: ethan, chelsie"),
    ],
)
def test_a_bad_request_harms_no_other(engine, case, fields, cause):
    request, answer = case("text")
    bad, good = engine.generate([Request(**fields), request])
    assert cause in bad.error
    assert_matches(good, answer)


def test_a_model_that_cannot_listen_says_so(text_engine, speech_engine):
    for engine in text_engine, speech_engine:
        assert "cannot listen" in engine.generate([Request(token_ids=[1], audio=(sound(1), 16_000))])[0].error


def test_checkpoints_with_fused_experts_without_a_tokenizer_or_without_a_talker(tiny_omni, case, tmp_path):
    request, answer = case("text")
    by_id = attrs.evolve(request, messages=None, token_ids=tiny_omni.prompt(request.messages)[0])
    tiny_omni.model.save_pretrained(tmp_path)
    assert_matches(load("omni", tmp_path).generate([by_id])[0], answer)

    folder = copy_checkpoint(tiny_omni.folder, tmp_path / "thinking")
    config = json.loads((folder / "config.json").read_text()) | {"enable_audio_output": False}
    del config["talker_config"], config["code2wav_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert load("omni", folder).voices() == ["demo"]
    with pytest.raises(ConfigError, match="has no talker"):
        load("ar_mtp", folder)


def test_its_talker_also_speaks_plain_text(tiny_omni):
    engine = load("ar_mtp", tiny_omni.folder)
    with engine.open(Request(seed=1, max_tokens=6, ignore_eos=True)) as live:
        for piece in "as", "sist you":
            live.feed(piece)
        live.end()
        streamed = joined(list(live))
    [whole] = engine.generate(
        [Request(token_ids=tiny_omni.tokenizer.encode("assist you"), seed=1, max_tokens=6, ignore_eos=True)]
    )
    assert len(whole.audio) == 6 * 1920 - 555
    np.testing.assert_allclose(streamed.audio, whole.audio, atol=1e-5)


def test_a_job_finds_audio_beside_its_input_and_notices_a_change(tiny_omni, case, tmp_path, capsys):
    request, answer = case("under a chunk")
    soundfile.write(tmp_path / "q.wav", *request.audio[0], "FLOAT")
    (tmp_path / "in.jsonl").write_text(json.dumps({"audio": ["q.wav"], **GREEDY}))
    stages = [f"stages.{name}.model.dtype=float32" for name in ("thinker", "talker")]
    job = ["+runner=omni", f"stages.thinker.model.path={tiny_omni.folder}", *stages, "compile=eager", "device=cpu"]
    job += [f"input={tmp_path / 'in.jsonl'}", f"output={tmp_path / 'out'}"]
    assert main(job) == 0
    assert omnirun.read_results(tmp_path / "out")[0].tensors["codes"].tolist() == answer.codes.tolist()
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["encoder_num_inputs"] == 1
    soundfile.write(tmp_path / "q.wav", sound(1), 16_000)
    assert (main(job), "has since changed" in capsys.readouterr().err) == (2, True)


def test_the_preset_takes_the_tensors_that_transformers_has_at_its_dimensions(monkeypatch):
    config = ModelConfig(**compose(["+runner=ar", "model=qwen3_omni_30b", "model.weights=random"])["model"])
    taken = {}

    class Listed:
        def __contains__(self, name):
            return False

        def take(self, name, shape):
            taken[name] = torch.Size(shape).numel()
            return torch.empty(shape, device="meta")

        def finish(self, unused):
            pass

    monkeypatch.setattr(Checkpoint, "weights", lambda self: Listed())
    for speaks in False, True:
        load_model(config, Backend(device=torch.device("meta"), dtype=torch.bfloat16), has_mtp_head=speaks)
    dims = config.dims["config"]
    dims["talker_config"] |= {"spatial_merge_size": 2}
    dims["talker_config"]["code_predictor_config"] |= {"num_code_groups": 16}
    with torch.device("meta"):
        model = transformers.Qwen3OmniMoeForConditionalGeneration(transformers.Qwen3OmniMoeConfig(**dims))
    assert sum(taken.values()) == sum(x.numel() for name, x in model.named_parameters() if ".visual." not in name)
    assert len(taken) == 28_010 - 351  # the published checkpoint's, less its vision encoder's
