"""CSM against transformers, and in all the ways in which an engine runs a talker."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import omnirun
from omnirun import ConfigError, Request
from omnirun.cli.main import main
from omnirun.config.schema import ModelConfig
from omnirun.models.loading.fingerprints import fingerprint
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
from tests.helpers.tiny_talkers import AUDIO, EOS, TinyCsm

FRAME = 1920
WORDS = "What was said before."
SENTENCES = "One comes first.", "Two is next.", "Three follows.", "Four is last."
LONG = " ".join(SENTENCES)
END = 63  # the last id of the tiny codec


@pytest.fixture(scope="module")
def around_mimi(tmp_path_factory):
    return TinyCsm(tmp_path_factory.mktemp("csm"), codebooks=32)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyCsm(tmp_path_factory.mktemp("csm"), codebooks=4, codebook_size=64, tied=False)


@pytest.fixture(scope="module")
def engine(tiny):
    return load("ar_mtp", tiny.folder, mode="kernels")


@pytest.fixture(scope="module")
def recording():
    [result] = load("ar_mtp", "bundled:demo_voice", mode="kernels").generate([Request(text=WORDS, seed=0)])
    return result.audio[:-77]  # it ends within a frame


def ask(text="Hello.", frames=12, **fields):
    return Request(**{"text": text, "max_tokens": frames, "export": ["codes"], **fields})


def sampled(text="Hello.", frames=12, seed=0, **fields):
    return ask(text, frames, temperature=0.9, mtp={"temperature": 0.9}, seed=seed, **fields)


def assert_matches(result, codes, audio):
    assert result.error is None
    assert result.tensors["codes"].tolist() == codes.tolist()
    np.testing.assert_allclose(result.audio, audio, atol=1e-4, rtol=0, strict=True)


def assert_same(result, expected):
    assert_matches(result, expected.tensors["codes"], expected.audio)


def make_cases(csm, recording):
    context = {"ref_audio": (recording, 24_000), "ref_text": WORDS}
    return [
        (ask("Hello.", 9), csm.generate("Hello.", 9)),
        (ask("Grüße, twelve.", 5, voice="12"), csm.generate("Grüße, twelve.", 5, speaker=12)),
        (ask("And now.", 7, **context), csm.generate("And now.", 7, context=(WORDS, recording))),
        (ask("Me too.", 4, voice="1", **context), csm.generate("Me too.", 4, speaker=1, context=(WORDS, recording))),
    ]


def assert_parity(engine, cases):
    batched = engine.generate(request for request, _ in cases)
    for (request, expected), in_batch in zip(cases, batched, strict=True):
        assert_matches(in_batch, *expected)
        assert_matches(engine.generate([request])[0], *expected)


@pytest.fixture(scope="module")
def cases_around_mimi(around_mimi, recording):
    return make_cases(around_mimi, recording)


@pytest.mark.extended
@pytest.mark.parametrize(
    "mode",
    [in_mode("pytorch"), in_mode("kernels"), in_mode("compiled", slow=True), in_mode("compiled_pytorch", slow=True)],
)
def test_around_the_real_mimi_it_gives_transformers_codes_and_audio(around_mimi, cases_around_mimi, mode):
    assert_parity(load("ar_mtp", around_mimi.folder, "scheduler.max_batch=4", mode=mode), cases_around_mimi)


@pytest.mark.parametrize("mode", [in_mode("kernels"), in_mode("graphs"), in_mode("triton", slow=True)])
def test_with_untied_tables_and_fewer_codebooks_than_its_codec(tiny, recording, mode):
    assert_parity(load("ar_mtp", tiny.folder, "scheduler.max_batch=4", mode=mode), make_cases(tiny, recording))


@pytest.mark.parametrize("overlap", ["false", "true"])
def test_it_stops_at_a_frame_of_zeros_and_not_at_a_first_code_of_zero(tmp_path, overlap):
    csm = TinyCsm(tmp_path, codebooks=3, codebook_size=4)
    streamer = "runner.audio_streamer.chunk_frames=[1]"  # so the stop frame is decoded before it is known to be one
    engine = load("ar_mtp", csm.folder, f"scheduler.overlap={overlap}", streamer)
    texts = [f"Text {n}." for n in range(12)]
    results = engine.generate(ask(text, 20) for text in texts)
    for text, result in zip(texts, results, strict=True):
        codes, audio = csm.generate(text, 20)
        stopped = not codes[-1, :-1].any()
        kept = codes[:-1] if stopped else codes
        assert result.finish_reason == ("stop" if stopped else "length")
        assert_matches(result, kept, audio[: len(kept) * FRAME])
    assert any((result.tensors["codes"][:, 0] == 0).any() for result in results)

    text, result = next((text, x) for text, x in zip(texts, results, strict=True) if x.finish_reason == "stop")
    frames = len(result.tensors["codes"])
    [at_the_minimum] = engine.generate([ask(text, 20, min_tokens=frames)])
    assert_same(at_the_minimum, result)
    for passed_over in engine.generate([ask(text, 20, min_tokens=frames + 1), ask(text, 20, ignore_eos=True)]):
        assert passed_over.tensors["codes"][frames, :-1].tolist() == [0, 0]
        assert len(passed_over.audio) == len(passed_over.tensors["codes"]) * FRAME


def test_ids_that_the_codec_lacks_are_never_drawn(engine):
    flat = {"temperature": 100, "top_k": 0}
    [result] = engine.generate([ask(frames=150, **flat, mtp=flat, seed=0, ignore_eos=True)])
    assert result.tensors["codes"].max() == 63


def test_the_names_of_control_tokens_stay_text(tiny):
    text = f"a{EOS}{AUDIO}"
    prompt = prepared(build("ar_mtp", tiny.folder).loop.input_processor, ask(text)).prompt
    assert prompt.length == len(f"[0]{text}") + 2


@pytest.mark.parametrize("mode", [in_mode("kernels"), in_mode("graphs")])
def test_preemption_and_the_prefix_cache_change_nothing(tiny, engine, recording, mode):
    context = {"ref_audio": (recording, 24_000), "ref_text": WORDS}
    requests = [sampled(f"Number {n}.", 40, seed=n, **context) for n in range(4)]
    loop = build("ar_mtp", tiny.folder, "cache.num_blocks=9", "scheduler.max_batch=4", mode=mode).loop
    streams = [submit(loop, request)[1] for request in requests]
    while loop.has_work:
        loop.step()
    assert loop.counts()["preemptions"]
    assert loop.counts()["prefix_hit_tokens"]
    for chunks, request in zip(streams, requests, strict=True):
        assert len(chunks) > 4
        assert_same(joined(chunks), engine.generate([request])[0])
    assert_idle(loop)


def test_the_depth_decoders_drafts_change_nothing(tiny):
    requests = [sampled(f"Number {n}.", seed=n) for n in range(3)]
    drafts = "runner.speculation.head_drafts=3", "runner.speculation.adaptive=false"
    drafting = build("ar_mtp", tiny.folder, *drafts, mode="kernels")
    expected = load("ar_mtp", tiny.folder, mode="kernels").generate(requests)
    for result, plain in zip(drafting.engine.generate(requests), expected, strict=True):
        assert_same(result, plain)
    assert drafting.counts()["accepted_head_draft_tokens"]


@pytest.mark.parametrize(("recipe", "bound"), [("int8", 0.05), ("int4", 0.3)])
def test_it_can_be_quantized(tiny, engine, recipe, bound):
    request = ask(export=["hidden"], export_positions="prompt", ignore_eos=True)
    [exact] = engine.generate([request])
    [rounded] = load("ar_mtp", tiny.folder, f"model.quantize={recipe}", mode="kernels").generate([request])
    assert 0 < (rounded.tensors["hidden"] - exact.tensors["hidden"]).norm() / exact.tensors["hidden"].norm() < bound
    assert len(rounded.audio) == 12 * FRAME


def test_a_saved_voice_is_the_context(engine, recording):
    engine.save_voice("Ada", (recording, 24_000), WORDS)
    try:
        saved, given = engine.generate([ask(voice="ada"), ask(ref_audio=(recording, 24_000), ref_text=WORDS)])
        assert engine.voices() == ["0", "1", "ada"]
    finally:
        engine.delete_voice("ada")
    assert_same(saved, given)
    with pytest.raises(ValueError, match="one of this model's own voices"):
        engine.save_voice("7", (recording, 24_000), WORDS)


def test_what_it_cannot_do_is_refused_with_the_reason(engine, recording):
    reference = recording, 24_000
    refused = {
        "Give ref_text": ask(ref_audio=reference),
        "leave clone unset": ask(ref_audio=reference, ref_text=WORDS, clone="embedding"),
        "no speaker embeddings": ask(speaker_embedding=[0.0] * 64),
        "unknown voice 'ryan'. The voices are: 0, 1": ask(voice="ryan"),
        "cannot read messages": Request(messages=[{"role": "user", "content": "Hi"}]),
        "Use ids below 260": Request(token_ids=[260]),
    }
    *results, good = engine.generate([*refused.values(), ask()])
    assert [reason for reason, result in zip(refused, results, strict=True) if reason not in result.error] == []
    assert good.error is None


def after_turns(csm, turns, text, frames):
    """transformers' greedy codes for a text, after turns that are given as a text and its codes. It never draws END."""
    model = csm.model
    embed_frames = model.backbone_model.embed_tokens

    def embed_text(words):
        return model.embed_text_tokens(csm.processor.tokenizer(f"[0]{words}{EOS}", return_tensors="pt").input_ids)

    codes = torch.zeros(1, 0, model.config.num_codebooks, dtype=torch.int64)
    with torch.no_grad():
        prompt = []
        for words, spoken in turns:
            prompt += embed_text(words), embed_frames(torch.cat([spoken, torch.zeros_like(spoken[:1])])[None])
        for _ in range(frames):
            embeds = torch.cat([*prompt, embed_text(text), embed_frames(codes)], 1)
            hidden = model.backbone_model(inputs_embeds=embeds).last_hidden_state[:, -1]
            frame = torch.tensor([[0, model.lm_head(hidden)[0, :END].argmax()]])
            while frame.shape[1] <= codes.shape[2]:
                logits = model.depth_decoder(frame, backbone_last_hidden_state=hidden, use_cache=False).logits
                frame = torch.cat([frame, logits[:, -1:].argmax(2)], 1)
            codes = torch.cat([codes, frame[None, :, 1:]], 1)
    return codes[0]


def ending_after(frames):
    """Fields that make every utterance stop by itself after so many frames, which random weights never do."""
    return {"min_tokens": frames, "max_tokens": frames + 9, "stop_token_ids": [END], "logit_bias": {END: 100}}


@pytest.mark.parametrize(("frames", "num_kept"), [(50, 1), (26, 2)])
def test_the_first_four_seconds_of_a_long_text_are_the_context_of_the_rest(tiny, engine, frames, num_kept):
    turns = []
    for text in SENTENCES:
        turns.append((text, after_turns(tiny, turns[:num_kept], text, frames)))
    [whole] = engine.generate([ask(LONG, split="sentence", **ending_after(frames))])
    assert whole.tensors["codes"].tolist() == torch.cat([codes for _, codes in turns]).tolist()

    streamed = joined(list(engine.stream(ask(LONG, split="sentence", export=None, **ending_after(frames)))))
    assert streamed.tensors == {}
    np.testing.assert_allclose(streamed.audio, whole.audio, atol=1e-6)

    with engine.open(ask(LONG, split="sentence", **ending_after(frames))) as live:
        live.end()
        assert joined(list(live)).tensors["codes"].tolist() == whole.tensors["codes"].tolist()


@pytest.mark.parametrize("fields", [{"max_tokens": 5}, ending_after(50)], ids=["never ends", "leaves no room"])
def test_a_segment_that_would_spoil_the_others_is_not_their_context(tiny, fields, caplog):
    engine = load("ar_mtp", tiny.folder, "model.max_len=100", mode="kernels")
    whole, *alone = engine.generate(ask(text, split="sentence", **fields) for text in [LONG, *SENTENCES])
    assert whole.tensors["codes"].tolist() == torch.cat([result.tensors["codes"] for result in alone]).tolist()
    assert caplog.text.count("the voice may change") == 1


class Interrupter:
    """A logits processor that notes the requests that it sees, and presses Ctrl-C once `limit` of them have ended."""

    limit = None
    keys = None

    def __call__(self, logits, token_ids, request):
        if request.key not in self.keys and len(self.keys) == self.limit:
            raise KeyboardInterrupt
        self.keys.add(request.key)
        return logits


@pytest.mark.parametrize("interrupted", [1, 3])
def test_a_long_text_that_resumes_keeps_its_voice(tiny, engine, tmp_path, monkeypatch, interrupted):
    fields = {"text": LONG, "split": "sentence", "voice": 1, **ending_after(26)}
    (tmp_path / "book.jsonl").write_text(json.dumps(fields))
    job = f"input={tmp_path / 'book.jsonl'}", f"output={tmp_path / 'out'}"
    processor = f"+runner.logits_processors.mine._target_={__name__}.Interrupter"
    command = ["+runner=ar_mtp", *arguments("ar_mtp", tiny.folder, *job, processor, mode="kernels")]
    monkeypatch.setattr(Interrupter, "keys", set())
    with monkeypatch.context() as patch:
        patch.setattr(Interrupter, "limit", interrupted)
        assert main([*command, "scheduler.max_batch=1"]) == 130
    Interrupter.keys.clear()
    assert main(command) == 0
    assert len(Interrupter.keys) == len(SENTENCES) - interrupted

    [resumed] = omnirun.read_results(tmp_path / "out")
    [whole] = engine.generate([Request(**fields | {"voice": "1"})])
    assert resumed.tensors == {}
    np.testing.assert_allclose(resumed.audio, whole.audio.clip(-1, 1), atol=2**-14, rtol=0)


def test_it_speaks_a_thinkers_answer_in_one_voice(tiny, engine, tiny_omni):
    pipeline = load("omni", tiny_omni.folder, f"stages.talker.model.path={tiny.folder}")
    request = Request(text="?", regex=r"Aa aa\. Bb bb\. Cc cc\.", split="sentence", talker=ending_after(5))
    [answer] = pipeline.generate([request])
    [alone] = engine.generate([ask("Aa aa. Bb bb. Cc cc.", split="sentence", **ending_after(5))])
    assert answer.tensors == {}
    np.testing.assert_allclose(answer.audio, alone.audio, atol=1e-4, rtol=0, strict=True)


def test_it_is_served(tiny, engine):
    [expected] = engine.generate([ask("Hello there.", 6, voice="1")])
    with serve("ar_mtp", tiny.folder) as server:
        response = server.speak(input="Hello there.", voice=1, max_new_tokens=6)
        assert response.status_code == 200, response.text
        assert server.http.get("/v1/audio/voices").json() == {
            "voices": ["0", "1"],
            "uploaded_voices": [],
            "aliases": {},
            "saved_voices": [],
        }
        with server.socket() as socket:
            send(socket, "session.config", voice="1", max_new_tokens=6, response_format="pcm")
            send(socket, "input.text", text="Hello ")
            send(socket, "input.text", text="there.")
            send(socket, "input.done")
            _, in_pieces = read_until(socket, "session.done")
    for pcm in response.content, in_pieces:
        np.testing.assert_allclose(samples(pcm), expected.audio.clip(-1, 1), atol=1 / 32767, rtol=0)


def test_it_reads_the_weights_that_config_json_names(tiny, engine, tmp_path):
    """The makers' repository has them in shards, beside a model.safetensors in the layout of their own code."""
    folder = copy_checkpoint(tiny.folder, tmp_path / "published")
    shard = folder / "transformers-00001-of-00001.safetensors"
    (folder / "model.safetensors").rename(shard)
    save_file({"backbone.norm.scale": torch.ones(64)}, folder / "model.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "transformers.safetensors.index.json").write_text(json.dumps(index))
    edit_json(folder / "config.json", transformers_weights="transformers.safetensors.index.json")
    assert_same(load("ar_mtp", folder).generate([ask()])[0], engine.generate([ask()])[0])

    before = fingerprint(ModelConfig(path=str(folder)))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    assert fingerprint(ModelConfig(path=str(folder))) != before

    edit_json(folder / "config.json", transformers_weights="gone.safetensors")
    with pytest.raises(ConfigError, match="names it in transformers_weights"):
        load("ar_mtp", folder)
    edit_json(folder / "config.json", transformers_weights="../elsewhere.safetensors")
    with pytest.raises(ConfigError, match="must name a safetensors file beside it"):
        load("ar_mtp", folder)


def test_a_null_in_its_generation_config_turns_that_setting_off(tiny, engine, tmp_path):
    folder = copy_checkpoint(tiny.folder, tmp_path / "tuned")
    names = "temperature", "top_k", "top_p"
    nulls = dict.fromkeys(["repetition_penalty", *names, *(f"depth_decoder_{name}" for name in names)])
    edit_json(folder / "generation_config.json", do_sample=True, depth_decoder_do_sample=True, **nulls)
    off = {"temperature": 1.0, "top_k": 0}
    assert_same(load("ar_mtp", folder).generate([ask(seed=0)])[0], engine.generate([ask(seed=0, **off, mtp=off)])[0])


def test_a_wrong_runner_layout_or_codec_is_explained(tiny, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"backbone_flavor": "llama-1B"}))
    with pytest.raises(ConfigError, match="not in transformers' layout"):
        load("ar_mtp", tmp_path)
    with pytest.raises(ConfigError, match=r"Run it with \+runner=ar_mtp"):
        load("ar", tiny.folder)
    with pytest.raises(ConfigError, match="takes no codec from elsewhere"):
        load("ar_mtp", tiny.folder, "model.codec_path=kyutai/mimi")
