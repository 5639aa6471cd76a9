"""Pocket TTS against transformers, and in all the ways in which an engine runs a talker whose frames are continuous."""

import fnmatch
import json
import shutil
from types import SimpleNamespace

import attrs
import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import omnirun
from omnirun import ConfigError, Request
from omnirun.cli.main import main
from omnirun.config.schema import ModelConfig
from omnirun.models import LatentLayout
from omnirun.models.codecs.mimi import transformer
from omnirun.models.loading.backend import Backend, LayerShard
from omnirun.models.registry import load_model
from tests.helpers.serving import read_until, samples, send, serve
from tests.helpers.support import (
    arguments,
    assert_idle,
    build,
    copy_checkpoint,
    edit_json,
    in_mode,
    joined,
    load,
    prepared,
    submit,
)
from tests.helpers.tiny_pocket import LONG_WORD, VOICES, TinyPocket

FRAME = 1920
SHORT = "Just four words here."
LONGER = "This one has five words."


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyPocket(tmp_path_factory.mktemp("pocket"))


@pytest.fixture(scope="module")
def engine(tiny):
    return load("ar_mtp", tiny.folder, mode="kernels")


@pytest.fixture(scope="module")
def recording():
    """It ends in near silence, within a frame."""
    noise = 0.2 * np.random.default_rng(0).standard_normal(30_000, np.float32)
    noise[23_000:] *= 1e-3
    return noise


def ask(text=SHORT, seed=None, **fields):
    """Without a seed, it asks for no noise."""
    temperature = 0 if seed is None else None
    return Request(**{"text": text, "seed": seed, "temperature": temperature, "export": ["latents"], **fields})


def assert_matches(result, latents, audio):
    assert result.error is None
    torch.testing.assert_close(result.tensors["latents"], latents, atol=1e-4, rtol=0)
    np.testing.assert_allclose(result.audio, audio, atol=1e-4, rtol=0, strict=True)


def assert_same(result, expected):
    assert_matches(result, expected.tensors["latents"], expected.audio)


@pytest.fixture(scope="module")
def cases(tiny, recording):
    cloned = {"ref_audio": (recording, 24_000)}
    limit = {"max_new_tokens": 24}
    pairs = [
        (ask(), tiny.generate(SHORT, **limit)),
        (ask(seed=1, voice="marius"), tiny.generate(SHORT, "marius", seed=1, **limit)),
        (ask(f" {LONGER}\n", seed=2, voice="Jean"), tiny.generate(LONGER, "jean", seed=2, **limit)),
        (ask("Grüße.", seed=3, temperature=1.5), tiny.generate("Grüße.", seed=3, temperature=1.5, **limit)),
        (ask(LONGER, **cloned), tiny.generate(LONGER, recording, **limit)),
        (ask(seed=4, **cloned), tiny.generate(SHORT, recording, seed=4, **limit)),
    ]
    return [(attrs.evolve(request, max_tokens=24), expected) for request, expected in pairs]


@pytest.mark.parametrize(
    "mode",
    [
        in_mode("pytorch"),
        in_mode("kernels"),
        in_mode("graphs"),
        in_mode("compiled", slow=True),
        in_mode("compiled_pytorch", slow=True, marks=[pytest.mark.extended]),
    ],
)
def test_it_gives_transformers_latents_and_audio_batched_alone_and_streamed(tiny, cases, mode):
    assert min(np.abs(audio).max() for _, (_, audio) in cases) > 0.1
    assert all(len(latents) < 24 for _, (latents, _) in cases[1:3])  # a short and a longer text end by themselves
    engine = load("ar_mtp", tiny.folder, "scheduler.max_batch=4", mode=mode)
    batched = engine.generate(request for request, _ in cases)
    for (request, expected), in_batch in zip(cases, batched, strict=True):
        assert_matches(in_batch, *expected)
        assert in_batch.finish_reason == "length" or in_batch.warnings == []
        assert_matches(engine.generate([request])[0], *expected)
        if mode != "graphs":  # a stream has a thread of its own, and the simulated card serves only one
            assert_matches(joined(list(engine.stream(request))), *expected)


@pytest.mark.parametrize(
    "variant",
    [
        {"flow_type": "drifting", "num_key_value_heads": 2, "attention_bias": True},
        {"num_flow_steps": 3, "hidden_act": "gelu"},
    ],
)
def test_other_checkpoints_of_the_layout(tmp_path, variant):
    other = TinyPocket(tmp_path, **variant)
    [result] = load("ar_mtp", other.folder, mode="kernels").generate([ask(seed=5, max_tokens=12)])
    assert_matches(result, *other.generate(SHORT, seed=5, max_new_tokens=12))


@pytest.mark.parametrize("overlap", ["false", "true"])
def test_preemption_changes_nothing_and_never_runs_the_head_twice(tiny, cases, overlap, monkeypatch):
    settings = "cache.num_blocks=26", "cache.block_size=4", "scheduler.max_step_tokens=9"
    loop = build("ar_mtp", tiny.folder, *settings, f"scheduler.overlap={overlap}", mode="kernels").loop
    head = loop.runner.parts.mtp_head
    keys = {}  # by slot
    drawn = []
    admit = type(head).admit
    call = type(head).__call__

    def noting(self, slot, request):
        keys[slot] = request.key
        admit(self, slot, request)

    def counting(self, hidden, first, slots, positions):
        drawn.extend(zip(map(keys.get, slots.tolist()), positions.tolist(), strict=True))
        return call(self, hidden, first, slots, positions)

    monkeypatch.setattr(type(head), "admit", noting)
    monkeypatch.setattr(type(head), "__call__", counting)
    running = [submit(loop, request)[1] for request, _ in cases]
    while loop.has_work:
        loop.step()
    for chunks, (_, expected) in zip(running, cases, strict=True):
        assert_matches(joined(chunks), *expected)
    assert loop.scheduler.counts.preemptions > 0
    assert len(set(drawn)) == len(drawn) > 0
    assert_idle(loop)


def test_a_voice_is_found_in_the_prefix_cache_and_no_other_voice_is(tiny, recording):
    loop = build("ar_mtp", tiny.folder, "cache.block_size=8", mode="kernels").loop

    def hits(text, voice):
        before = loop.scheduler.counts.prefix_hit_tokens
        fields = {"voice": voice} if isinstance(voice, str) else {"ref_audio": (voice, 24_000)}
        _, chunks = submit(loop, ask(text, max_tokens=3, **fields))
        while loop.has_work:
            loop.step()
        assert_matches(joined(chunks), *tiny.generate(text, voice, max_new_tokens=3))
        return loop.scheduler.counts.prefix_hit_tokens - before

    assert [hits("One.", "alba"), hits("Two.", "alba"), hits("One.", "marius")] == [0, 16, 0]
    assert [hits("One.", recording), hits("Two.", recording), hits("One.", -recording)] == [0, 8, 0]


def test_a_latent_keeps_every_bit_in_a_row():
    layout = LatentLayout(latent_dim=4)
    latents = torch.tensor([[-0.0, 1e-45, -3.4e38, 1 / 3]])
    steps = layout.pack(torch.tensor([7]), latents)
    assert steps[0, 0] == 7
    for rows in steps, steps.int():
        assert layout.gather(rows).numpy().tobytes() == latents.numpy().tobytes()


def test_the_end_can_be_put_off_and_the_default_limit_is_that_of_transformers(tiny, engine):
    [plain] = engine.generate([ask(seed=1)])
    frames = len(plain.tensors["latents"])
    endless, later = engine.generate([ask(seed=1, ignore_eos=True, max_tokens=40), ask(seed=1, min_tokens=frames + 1)])
    assert_matches(endless, *tiny.generate(SHORT, seed=1, eos_threshold=1e9, max_new_tokens=40))
    assert later.finish_reason == "stop"
    assert len(later.tensors["latents"]) > frames

    budget, _ = tiny.generate("Hi.", eos_threshold=1e9)
    request = prepared(build("ar_mtp", tiny.folder).loop.input_processor, ask("Hi."))
    assert request.max_tokens == len(budget) + 1  # for the stop token


def test_a_long_recording_is_encoded_in_pieces(tiny, recording, monkeypatch):
    monkeypatch.setattr(transformer, "QUERIES_AT_ONCE", 50)
    [result] = load("ar_mtp", tiny.folder).generate([ask(ref_audio=(recording, 24_000), max_tokens=3)])
    assert_matches(result, *tiny.generate(SHORT, recording, max_new_tokens=3))


def test_hidden_states_begin_after_a_shipped_voice(engine):
    [result] = engine.generate([ask("Hi.", export=["hidden"], export_positions="prompt", max_tokens=1)])
    assert result.tensors["hidden"].shape == (len("Hi.") + 1, 64)


@pytest.mark.parametrize(
    ("setting", "bound"), [("model.quantize=int8", 0.02), ("model.quantize=int4", 0.1), ("model.dtype=bfloat16", 0.02)]
)
def test_it_can_be_quantized(tiny, engine, setting, bound):
    request = ask(seed=1, max_tokens=4)
    [exact] = engine.generate([request])
    [rounded] = load("ar_mtp", tiny.folder, setting, mode="kernels").generate([request])
    latents = exact.tensors["latents"]
    assert 0 < (rounded.tensors["latents"] - latents).norm() / latents.norm() < bound
    assert np.linalg.norm(rounded.audio - exact.audio) / np.linalg.norm(exact.audio) < bound


def test_a_saved_voice_is_cloned(engine, recording):
    engine.save_voice("Ada", (recording, 24_000))
    try:
        saved, given = engine.generate([ask(voice="ada", seed=1), ask(ref_audio=(recording, 24_000), seed=1)])
        assert engine.voices() == [*VOICES, "ada"]
    finally:
        engine.delete_voice("ada")
    assert_same(saved, given)


def test_what_it_cannot_do_is_refused_with_the_reason(engine, recording):
    refused = {
        "does not choose among tokens, so it cannot honour top_k": ask(top_k=5),
        "cannot honour logprobs": ask(logprobs=1),
        "cannot honour mtp": ask(mtp={"temperature": 1}),
        "Export latents": ask(export=["codes"]),
        "has no logits": ask(export=["logits"]),
        "no speaker embeddings": ask(speaker_embedding=[0.0] * 64),
        "each give a voice": ask(voice="alba", ref_audio=(recording, 24_000)),
        "unknown voice 'ryan'. The voices are: alba, jean, marius": ask(voice="ryan"),
        "Use ids below 261": Request(token_ids=[261]),
        "not finite": Request(prompt_embeds=torch.full((2, 64), 3e38), max_tokens=3),
    }
    *results, good = engine.generate([*refused.values(), ask(max_tokens=5)])
    assert [reason for reason, result in zip(refused, results, strict=True) if reason not in result.error] == []
    assert_same(good, engine.generate([ask(max_tokens=5)])[0])


def test_a_codec_without_its_encoder_speaks_and_cannot_clone(tmp_path, recording):
    other = TinyPocket(tmp_path, has_encoder=False)
    moved = other.codec_folder.rename(tmp_path / "moved")
    engine = load("ar_mtp", other.folder, f"model.codec_path={moved}")
    spoken, cloned = engine.generate([ask(max_tokens=3), ask(ref_audio=(recording, 24_000))])
    assert_matches(spoken, *other.generate(SHORT, max_new_tokens=3))
    assert "cannot clone a voice" in cloned.error
    assert "encoder" in cloned.error


def test_its_voices_and_its_codec_come_from_the_hub_too(tiny, tmp_path, monkeypatch):
    talker = copy_checkpoint(tiny.folder, tmp_path / "published")
    edit_json(talker / "processor_config.json", audio_tokenizer={"audio_tokenizer_name_or_path": "pocket/codec"})
    published = {"pocket/talker": talker, "pocket/codec": tiny.codec_folder}

    def files(repository):
        return [str(path.relative_to(published[repository])) for path in published[repository].rglob("*.*")]

    def model_info(repository, **_):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in files(repository)])

    def snapshot_download(repository, *, allow_patterns, **_):
        for pattern in allow_patterns:
            for name in fnmatch.filter(files(repository), pattern):
                (tmp_path / repository / name).parent.mkdir(parents=True, exist_ok=True)
                if not (tmp_path / repository / name).exists():
                    shutil.copy(published[repository] / name, tmp_path / repository / name)
        return tmp_path / repository

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    [result] = load("ar_mtp", "pocket/talker").generate([ask(voice="jean", max_tokens=3)])
    assert_matches(result, *tiny.generate(SHORT, "jean", max_new_tokens=3))


def test_a_voice_of_another_model_is_refused(tiny, tmp_path):
    folder = copy_checkpoint(tiny.folder, tmp_path / "copy")
    path = folder / "voices" / "jean.safetensors"
    save_file({name: x[..., :8].contiguous() for name, x in load_file(path).items()}, path)
    with pytest.raises(ConfigError, match=r"jean\.safetensors is not a voice of this checkpoint"):
        load("ar_mtp", folder)


def test_a_long_text_is_cut_into_segments_in_one_voice(tiny, engine):
    sentences = [f"Sentence {n} goes on{' and on' * 3}." for n in "ABC"]
    [result] = engine.generate([ask(" ".join(sentences), voice="jean", max_tokens=8)])
    assert [segment["text"] for segment in result.segments] == sentences
    expected = torch.cat([tiny.generate(text, "jean", max_new_tokens=8)[0] for text in sentences])
    torch.testing.assert_close(result.tensors["latents"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("text", "num_segments"),
    [
        (f"Its{f' {LONG_WORD}' * 12} are few tokens.", 1),
        ("One. Two! It is 3.5 now. This sentence starts the second. Is it? Yes, and a third begins here.", 3),
        ("Hi. This one is too long, so it is cut; its clauses join their neighbours: that is all. Bye.", 3),
        ("Before. A clause has no place for a cut and so keeps its many tokens, as there.", 3),
    ],
)
def test_a_segment_has_up_to_50_tokens_as_in_transformers(tiny, engine, text, num_segments):
    expected = [" ".join(chunk.split()) for chunk in tiny.processor.split_text(text)]
    [result] = engine.generate([ask(text, max_tokens=1)])
    assert [segment["text"] for segment in result.segments] == expected
    assert len(expected) == num_segments


def test_a_text_without_marks_is_cut_between_words_and_a_sentence_keeps_its_clauses(engine):
    texts = "and on " * 50, "Hi. Now, this one, too long, is cut, but only once, and late."
    unmarked, by_sentence = engine.generate(ask(text, max_tokens=1, split="sentence") for text in texts)
    assert [len(segment["text"]) for segment in unmarked.segments] == [146, 146, 55]
    assert [segment["text"][-6:] for segment in by_sentence.segments] == ["Hi.", " once,", " late."]


def test_the_tokenizer_prepares_the_text(tiny, engine):
    [result] = engine.generate([ask("Two\nlines,", max_tokens=5)])
    assert_matches(result, *tiny.generate("Two lines.", max_new_tokens=5))


def test_a_shipped_voices_own_positions_cannot_be_steered(tiny):
    engine = load("ar_mtp", tiny.folder, "runner.steering.layers=[1]")
    edits = [[{"layer": 1, "vector": torch.linspace(-9, 9, 64), "positions": [position]}] for position in (20, 21)]
    refused, steered, plain = engine.generate(ask(steer=steer, max_tokens=1) for steer in [*edits, None])
    assert "one of the voice's 21 positions" in refused.error
    assert not torch.allclose(steered.tensors["latents"], plain.tensors["latents"], atol=1e-4)


def test_it_speaks_a_thinkers_answer(tiny, tiny_omni):
    pipeline = load("omni", tiny_omni.folder, f"stages.talker.model.path={tiny.folder}")
    talker = {"temperature": 0, "max_tokens": 6}
    [answer] = pipeline.generate([Request(text="?", regex=r"Aa aa\.", voice="jean", talker=talker, export=["latents"])])
    assert_matches(answer, *tiny.generate("Aa aa.", "jean", max_new_tokens=6))


def test_it_runs_a_job(tiny, tmp_path):
    lines = [{"text": text, "temperature": 0, "max_tokens": 5, "export": ["latents"]} for text in (SHORT, LONGER)]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    job = f"input={tmp_path / 'texts.jsonl'}", f"output={tmp_path / 'out'}"
    assert main(["+runner=ar_mtp", *arguments("ar_mtp", tiny.folder, *job, mode="kernels")]) == 0
    for text, result in zip((SHORT, LONGER), omnirun.read_results(tmp_path / "out"), strict=True):
        latents, audio = tiny.generate(text, max_new_tokens=5)
        assert_matches(result, latents, audio.clip(-1, 1))


def test_it_is_served(tiny):
    _, expected = tiny.generate(SHORT, "jean", seed=1, max_new_tokens=6)
    fields = {"voice": "jean", "seed": 1, "max_new_tokens": 6}
    with serve("ar_mtp", tiny.folder) as server:
        response = server.speak(input=SHORT, **fields)
        assert response.status_code == 200, response.text
        assert server.http.get("/v1/audio/voices").json()["voices"] == list(VOICES)
        with server.socket() as socket:
            send(socket, "session.config", **fields, response_format="pcm")
            send(socket, "input.text", text=SHORT[:7])
            send(socket, "input.text", text=SHORT[7:])
            send(socket, "input.done")
            _, in_pieces = read_until(socket, "session.done")
    for pcm in response.content, in_pieces:
        np.testing.assert_allclose(samples(pcm), expected.clip(-1, 1), atol=1e-4, rtol=0)


def test_it_cannot_be_split_over_ranks(tiny):
    whole = Backend(device=torch.device("cpu"), dtype=torch.float32)
    first_rank = attrs.evolve(whole, shard=LayerShard(lambda depth: range(1), whole))
    with pytest.raises(ConfigError, match=r"cannot reach other ranks\. Set ranks\.count=1"):
        load_model(ModelConfig(path=str(tiny.folder)), first_rank, has_mtp_head=True)


def test_its_weights_cannot_be_updated(engine):
    with pytest.raises(ValueError, match="voices are made from its weights"):
        engine.update_weights({})
