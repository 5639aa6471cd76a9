"""Orpheus against transformers and the `snac` package, and in all the ways in which an engine runs a talker."""

import copy
import json
import shutil

import numpy as np
import pytest
import scipy.stats
import torch
from safetensors.torch import load_file, save_file

import omnirun
from omnirun import ConfigError, Request, models
from omnirun.cli.main import main
from omnirun.config.schema import ModelConfig
from omnirun.errors import RequestError
from omnirun.models.registry import load_model
from omnirun.request.result import join
from tests.helpers.serving import read_until, samples, send, serve
from tests.helpers.support import (
    ROOT,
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
from tests.helpers.tiny_talkers import EOS, TinyOrpheus

FRAME = 2048
END_OF_SPEECH = 128_258
SMALL = "scheduler.max_batch=4"


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    return TinyOrpheus(tmp_path_factory.mktemp("orpheus"))


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return TinyOrpheus(tmp_path_factory.mktemp("orpheus"), noise=True)


def engine_of(orpheus, *extra, runner="ar_mtp", mode="kernels"):
    return load(runner, orpheus.folder, orpheus.codec_key, SMALL, *extra, mode=mode)


@pytest.fixture(scope="module")
def engine(quiet):
    return engine_of(quiet)


def greedy(text="Hello.", tokens=35, **fields):
    return Request(text=text, max_tokens=tokens, temperature=0, **fields)


def assert_whole(orpheus, result):
    assert result.error is None
    np.testing.assert_allclose(result.audio, orpheus.decode(result.token_ids), atol=1e-5, rtol=0, strict=True)


@pytest.fixture(scope="module")
def cases(quiet):
    return [
        (greedy("Hello.", 7 * 13), quiet.generate("Hello.", 7 * 13, repetition_penalty=1.3)),
        (greedy("Grüße <giggle>", 7, voice="Leo"), quiet.generate("Grüße <giggle>", 7, "leo", repetition_penalty=1.3)),
        (greedy("Cut short.", 31, repetition_penalty=1), quiet.generate("Cut short.", 31)),
    ]


@pytest.mark.parametrize(
    "mode",
    [
        *(in_mode(mode) for mode in ("pytorch", "kernels", "graphs")),
        *(in_mode(mode, slow=True) for mode in ("compiled", "compiled_pytorch")),
    ],
)
def test_it_gives_transformers_tokens_and_snacs_audio(quiet, cases, mode):
    engine = engine_of(quiet, mode=mode)
    batched = engine.generate(request for request, _ in cases)
    for (request, token_ids), in_batch in zip(cases, batched, strict=True):
        for result in in_batch, engine.generate([request])[0]:
            assert result.token_ids == token_ids
            assert result.audio.std() > 0.01
            assert_whole(quiet, result)


@pytest.mark.parametrize("changes", [{"decoder_rates": [5, 3]}, {"noise": False}, {"latent_dim": 24}])
def test_other_shapes_of_snac(tmp_path, changes):
    orpheus = TinyOrpheus(tmp_path, **changes)
    assert_whole(orpheus, engine_of(orpheus).generate([greedy(tokens=7 * 12)])[0])


@pytest.mark.parametrize("overlap", ["false", "true"])
def test_speech_ends_only_between_frames(quiet, overlap):
    engine = engine_of(quiet, f"scheduler.overlap={overlap}")
    eager_to_end = {END_OF_SPEECH: 100}
    minimums = [1, 7, 8, 22, 29, 50]
    results = engine.generate(greedy(tokens=99, min_tokens=n, logit_bias=eager_to_end) for n in minimums)
    assert [len(result.token_ids) for result in results] == [8, 8, 15, 29, 36, 57]
    for result in results:
        assert (result.token_ids[-1], result.finish_reason) == (END_OF_SPEECH, "stop")
        assert_whole(quiet, result)


def test_only_tokens_of_the_next_place_can_be_drawn(engine):
    tempting = {5: 100, 128_257: 100, 128_266: 100, 156_939: 100}
    request = Request(text="Hi", max_tokens=70, temperature=50, top_p=1, seed=0, logit_bias=tempting, logprobs=2)
    [result] = engine.generate([request])
    assert [(token_id - 128_266) // 4096 for token_id in result.token_ids] == [*range(7)] * 10
    assert [(best[-1]["token_id"] - 128_266) // 4096 for best in result.logprobs] == [*range(7)] * 10


def test_noise_follows_the_seed_whatever_the_batch_and_the_chunks(noisy):
    requests = [greedy(tokens=7 * 12, seed=seed) for seed in (1, 2, 1)]
    first, other, again = engine_of(noisy).generate(requests)
    [alone] = engine_of(noisy, "runner.audio_streamer.chunk_frames=[5]").generate(requests[:1])
    assert first.token_ids == other.token_ids
    np.testing.assert_array_equal(again.audio, first.audio)
    np.testing.assert_allclose(alone.audio, first.audio, atol=1e-6, rtol=0)
    assert np.std(other.audio - first.audio) > 1e-3


def test_given_the_same_noise_it_gives_snacs_audio(noisy, monkeypatch):
    [result] = engine_of(noisy).generate([greedy(tokens=7 * 6, seed=9)])
    blocks = iter(range(4))

    def randn(shape, **_):
        return models.normal_noise(torch.tensor([9]), 4 * torch.arange(shape[2])[None] + next(blocks)).view(shape)

    monkeypatch.setattr(torch, "randn", randn)
    assert_whole(noisy, result)


def test_the_noise_is_standard_normal_and_white():
    noise = models.normal_noise(torch.tensor([0, 1]), torch.arange(-50_000, 50_000).expand(2, -1)).numpy()
    assert scipy.stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(noise)[0, 1]) < 0.02
    assert abs(np.corrcoef(noise[0, 4:], noise[0, :-4])[0, 1]) < 0.02


@pytest.mark.parametrize("mode", [in_mode("kernels"), in_mode("graphs")])
def test_preemption_and_the_prefix_cache_change_nothing(noisy, mode):
    requests = [Request(text=f"The same opening words, then {n}.", max_tokens=63, seed=n) for n in range(3)]
    expected = engine_of(noisy).generate(requests)
    loop = build("ar", noisy.folder, noisy.codec_key, "cache.num_blocks=12", SMALL, mode=mode).loop
    streams = [submit(loop, request)[1] for request in requests]
    while loop.has_work:
        loop.step()
    assert loop.counts()["preemptions"]
    assert loop.counts()["prefix_hit_tokens"]
    for chunks, whole in zip(streams, expected, strict=True):
        assert len(chunks) > 2
        assert joined(chunks).token_ids == whole.token_ids
        np.testing.assert_allclose(joined(chunks).audio, whole.audio, atol=1e-5, rtol=0, strict=True)
    assert_idle(loop)


def test_it_can_be_quantized(quiet, engine):
    request = greedy(logprobs=0)
    [exact] = engine.generate([request])
    [rounded] = engine_of(quiet, "model.quantize=int8", "model.codec_dtype=float32").generate([request])
    assert 0 < abs(rounded.logprobs[0][0]["logprob"] - exact.logprobs[0][0]["logprob"]) < 0.2
    assert_whole(quiet, rounded)


def prompt_of(orpheus, request, folder=None):
    loop = build("ar_mtp", folder or orpheus.folder, orpheus.codec_key, SMALL).loop
    return prepared(loop.input_processor, request).prompt.rows[2:-4, 0].tolist()


def test_the_names_of_control_tokens_stay_text(quiet):
    text = f"a{EOS}<custom_token_10>"
    assert len(prompt_of(quiet, greedy(text))) == len(f"tara: {text}")


def test_a_fine_tune_has_its_own_voices_or_none(quiet, tmp_path):
    ids = lambda text: quiet.tokenizer(text, add_special_tokens=False).input_ids  # noqa: E731
    with pytest.raises(RequestError, match=r"unknown voice 'taara'. This checkpoint has: tara, .* in omnirun\.json"):
        prompt_of(quiet, greedy("Hi", voice="taara"))

    folder = copy_checkpoint(quiet.folder, tmp_path / "tuned")
    for voices, expected in (["Amelie"], "Amelie: Hi"), ([], "Hi"):
        (folder / "omnirun.json").write_text(json.dumps({"voices": voices}))
        assert prompt_of(quiet, greedy("Hi"), folder) == ids(expected)
        with pytest.raises(RequestError, match="unknown voice 'tara'"):
            prompt_of(quiet, greedy("Hi", voice="tara"), folder)
    (folder / "omnirun.json").write_text(json.dumps({"voice": ["Amelie"]}))
    with pytest.raises(ConfigError, match="unknown field `voice`"):
        prompt_of(quiet, greedy("Hi"), folder)


def test_a_job_that_a_release_began_in_an_unlisted_voice_goes_on_in_it(quiet, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "in.txt").write_text("One.\nTwo.\n")
    fields = "request.voice=mine", "request.max_tokens=14", "request.seed=1"
    job = f"input={tmp_path / 'in.txt'}", f"output={out}", *fields, SMALL
    command = ["+runner=ar_mtp", *arguments("ar_mtp", quiet.folder, quiet.codec_key, *job, mode="kernels")]
    assert main([*command, "model.strict_voices=false"]) == 0
    expected = omnirun.read_results(out)[0]
    stored = json.loads((out / "job.json").read_text())
    released = {"settings": stored["settings"], "input_sha256": stored["input_sha256"], "format_version": 1}
    (out / "job.json").write_text(json.dumps(released))
    (out / "0.wav").unlink()
    assert main(command) == 0
    assert omnirun.read_results(out)[0].token_ids == expected.token_ids
    assert main([*command, "overwrite=true"]) != 0


def test_it_speaks_200_letters_at_most(engine):
    request = greedy("Some more words go here. " * 20, tokens=7)
    with engine.open(request) as live:
        live.end()
        fed = join(list(live))
    for result in fed, engine.generate([request])[0]:
        assert " ".join(segment["text"] for segment in result.segments) == request.text.strip()
        assert max(len(segment["text"]) for segment in result.segments) <= 200


def test_a_tag_that_a_fine_tune_has_added_is_one_token(quiet, tmp_path):
    folder = copy_checkpoint(quiet.folder, tmp_path / "tuned")
    tokenizer = copy.deepcopy(quiet.tokenizer)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<whisper>", "<|audio|>"]})
    tokenizer.save_pretrained(folder)
    expected = tokenizer("tara: <whisper>a", add_special_tokens=False).input_ids
    assert prompt_of(quiet, greedy("<whisper>a"), folder) == expected
    assert len(prompt_of(quiet, greedy(f"<|audio|>{EOS}"), folder)) == len(f"tara: <|audio|>{EOS}")


def test_a_fine_tunes_voice_may_have_one_of_openais_names(quiet, tmp_path):
    folder = copy_checkpoint(quiet.folder, tmp_path / "tuned")
    (folder / "omnirun.json").write_text(json.dumps({"voices": ["Ada", "Nova"]}))
    with serve("ar_mtp", folder, quiet.codec_key, SMALL) as server:
        ada, nova, alloy = (server.speak(input="Hi.", voice=x, max_new_tokens=14) for x in ("Ada", "Nova", "alloy"))
    assert alloy.content == ada.content != nova.content


def test_what_it_cannot_do_is_refused_with_the_reason(engine):
    refused = {
        "cannot clone": greedy(ref_audio=(np.zeros(24_000, np.float32), 24_000), ref_text="Words."),
        "cannot read messages": Request(messages=[{"role": "user", "content": "Hi"}]),
        "Use ids below 156940": Request(token_ids=[156_940]),
    }
    *results, good = engine.generate([*refused.values(), greedy()])
    assert [reason for reason, result in zip(refused, results, strict=True) if reason not in result.error] == []
    assert good.error is None


def test_it_speaks_a_thinkers_answer(quiet, engine, tiny_omni):
    talker = f"stages.talker.model.path={quiet.folder}", f"stages.talker.{quiet.codec_key}"
    request = Request(text="?", regex="Hello there", talker={"max_tokens": 35, "temperature": 0})
    [answer] = load("omni", tiny_omni.folder, *talker, SMALL).generate([request])
    [alone] = engine.generate([greedy("Hello there")])
    np.testing.assert_allclose(answer.audio, alone.audio, atol=1e-5, rtol=0, strict=True)


def test_it_is_served(quiet, engine):
    [expected] = engine.generate([Request(text="Hello there.", voice="mia", max_tokens=35, seed=1)])
    with serve("ar_mtp", quiet.folder, quiet.codec_key, SMALL) as server:
        response = server.speak(input="Hello there.", voice="mia", max_new_tokens=35)
        assert response.status_code == 200, response.text
        assert server.http.get("/v1/audio/voices").json()["voices"][0] == "tara"
        with server.socket() as socket:
            send(socket, "session.config", voice="mia", max_new_tokens=35, seed=1, response_format="pcm")
            send(socket, "input.text", text="Hello ")
            send(socket, "input.text", text="there.")
            send(socket, "input.done")
            _, in_pieces = read_until(socket, "session.done")
    for pcm in response.content, in_pieces:
        np.testing.assert_allclose(samples(pcm), expected.audio, atol=1 / 32767, rtol=0)


def test_a_job_knows_its_codec(quiet, noisy, tmp_path):
    codec = copy_checkpoint(quiet.codec_folder, tmp_path / "snac")
    job = "text=Hello.", f"output={tmp_path / 'out'}", "request.max_tokens=35", "request.export=[waveform]", SMALL
    settings = arguments("ar", quiet.folder, f"model.codec_path={codec}", *job, mode="kernels")
    command = ["+runner=ar", "model=orpheus_3b", *settings]
    assert main(command) == 0
    [result] = omnirun.read_results(tmp_path / "out")
    np.testing.assert_allclose(result.tensors["waveform"], quiet.decode(result.token_ids), atol=1e-5, rtol=0)
    shutil.copy(noisy.codec_folder / "pytorch_model.bin", codec)
    assert main(command) == 2


def test_a_job_knows_the_codec_that_it_does_not_name(quiet, noisy, tmp_path, monkeypatch, capsys):
    codec = copy_checkpoint(quiet.codec_folder, tmp_path / "snac")
    monkeypatch.setattr("omnirun.models.families.orpheus.model.SNAC", str(codec))
    fields = "text=Hi.", "request.max_tokens=7", f"output={tmp_path / 'out'}"
    job = ["+runner=ar_mtp", *arguments("ar_mtp", quiet.folder, *fields, mode="pytorch")]
    assert (main(job), main(job)) == (0, 0)
    (codec / "pytorch_model.bin").write_bytes((noisy.codec_folder / "pytorch_model.bin").read_bytes())
    assert main(job) == 2
    assert f"from before {codec} changed" in capsys.readouterr().err


@pytest.mark.replay
def test_float32_weights_reach_a_card_sliced_and_in_its_dtype(quiet, tmp_path, monkeypatch):
    folder = copy_checkpoint(quiet.folder, tmp_path / "talker")
    tensors = load_file(quiet.folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    uploads = []
    move = torch.Tensor.to

    def note_upload(tensor, *args, **options):
        moved = move(tensor, *args, **options)
        if tensor.is_cpu and moved.is_cuda and len(tensor) > 20_000:
            uploads.append((len(moved), moved.dtype))
        return moved

    monkeypatch.setattr(torch.Tensor, "to", note_upload)
    config = ModelConfig(path=str(folder), codec_path=str(quiet.codec_folder), max_len=64)
    load_model(config, models.Backend(device=torch.device("cuda", 0), dtype=torch.bfloat16), has_mtp_head=False)
    assert uploads == [(156_940, torch.bfloat16), (28_680, torch.bfloat16)]


def test_without_a_codec_it_is_still_a_text_model(quiet):
    [result] = load("ar", quiet.folder, SMALL).generate([Request(token_ids=[1], max_tokens=2)])
    assert (len(result.token_ids), result.audio) == (2, None)


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_snacs_file_is_read_in_either_naming_and_never_run(quiet, engine, tmp_path):
    codec = copy_checkpoint(quiet.codec_folder, tmp_path / "snac")
    key = f"model.codec_path={codec}"
    older = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): tensor
        for name, tensor in quiet.snac.state_dict().items()
    }
    torch.save(older, codec / "pytorch_model.bin")
    assert_whole(quiet, engine_of(quiet, key).generate([greedy()])[0])

    torch.save({"tensor": Hostile(tmp_path / "opened")}, codec / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="truncated or damaged"):
        engine_of(quiet, key)
    assert not (tmp_path / "opened").exists()

    edit_json(codec / "config.json", vq_strides=[8, 4, 2, 1])
    with pytest.raises(ConfigError, match="not the SNAC that Orpheus writes codes for"):
        engine_of(quiet, key)
    with pytest.raises(ConfigError, match=r"model.codec_path '/no/such/place' is not a folder"):
        engine_of(quiet, "model.codec_path=/no/such/place")
    (codec / "config.json").unlink()
    with pytest.raises(ConfigError, match=r"Point model.codec_path at"):
        engine_of(quiet, key)


def test_a_copy_of_its_folder_works_from_outside_the_package(quiet, cases, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "src" / "omnirun" / "models" / "families" / "orpheus", tmp_path / "my_orpheus")
    monkeypatch.syspath_prepend(tmp_path)
    assembly = build("ar", quiet.folder, quiet.codec_key, SMALL, "model.loader._target_=my_orpheus.model.load")
    assert type(assembly.loop.input_processor.model.speech.codec).__module__ == "my_orpheus.snac"
    request, token_ids = cases[0]
    [result] = assembly.engine.generate([request])
    assert result.token_ids == token_ids
    assert_whole(quiet, result)
