"""A model written outside the package, on public names alone, gets all that the engine offers."""

import functools
import itertools
import json
import re

import attrs
import numpy as np
import pytest
import torch
import toy_talker
import transformers
from safetensors.torch import load_file

import omnirun
from omnirun import ConfigError, Request, models
from omnirun.cli.main import main
from tests.helpers.serving import decode, read_until, samples, send, serve
from tests.helpers.support import ROOT, arguments, assert_idle, build, in_mode, joined, load, stepped, submit

TOY = "model.loader._target_=toy_talker.load"
EOS = 32
FRAME = 480  # samples
TEXT = "Grüße from a toy."
RECORDED = 250  # the samples for each code of a recording, at 1 kHz


class DelayedLayout:
    """Two codebooks, of which the second lags two steps behind."""

    codes_per_step = 2
    steps_per_frame = 1
    delay_steps = 2

    def gather(self, steps):
        return torch.stack([steps[:, :-2, 0], steps[:, 2:, 1]], 2)


class OwnHead:
    @attrs.frozen
    class Config:
        pass

    def __init__(self, config, context):
        pass

    def admit(self, slot, request):
        pass

    def __call__(self, hidden, first, slots, positions):
        return torch.stack([first, hidden.argmax(1)], 1)


class MixingCodec(toy_talker.Codec):
    """Takes one or two codebooks, and mixes them into one."""

    def decode(self, batch, state):
        first = batch.codes[:, :, :1]
        mixed = (first + 5 * batch.codes[:, :, 1:].sum(2, keepdim=True)) % EOS
        return super().decode(batch._replace(codes=mixed.where(first != models.ABSENT, first)), state)


@attrs.frozen
class VariantPrompter(toy_talker.BytePrompter):
    """The toy's prompts with a channel for each code of a step, and with a recording's steps before the text."""

    reference: np.ndarray  # [steps, codes_per_step]
    ignored_fields = frozenset()

    def __call__(self, request):
        return self.adapt(super().__call__(request))

    def open(self):
        feed = super().open()
        return lambda request, **flags: (prompt := feed(request, **flags)) and self.adapt(prompt)

    def adapt(self, prompt):
        steps, codes = self.reference.shape
        rows = np.full((steps + len(prompt.rows), codes + 1), models.ABSENT, np.int32)
        rows[1 : 1 + steps, :codes] = self.reference
        rows[steps:, codes] = prompt.rows[:, 1]
        ready = prompt.num_ready_rows + steps
        return attrs.evolve(prompt, rows=rows, length=1 + steps, num_reference_rows=steps, num_ready_rows=ready)


def load_variant(context, *, steps_per_frame=1, delayed=False, lookahead=2, delay=0):
    toy = toy_talker.load(context)
    layout = DelayedLayout() if delayed else models.FlatLayout(steps_per_frame=steps_per_frame)
    codes = layout.codes_per_step
    codec = MixingCodec(**attrs.asdict(toy.speech.codec) | {"lookahead": lookahead, "delay": delay})

    def conditioner(voice, *, in_context):
        return VariantPrompter((voice.source.samples[::RECORDED] * EOS).astype(int).reshape(-1, codes))

    def embed(rows, positions):
        return sum(toy.embed(torch.stack([rows[:, book], rows[:, codes]], 1), positions) for book in range(codes))

    return attrs.evolve(
        toy,
        prompter=VariantPrompter(np.empty((0, codes))),
        embed=embed,
        blank_row=(*[EOS] * codes, toy_talker.NO_TEXT),
        speech=attrs.evolve(toy.speech, codec=codec, layout=layout, conditioner=conditioner),
    )


def load_too_few_channels(context):
    return attrs.evolve(load_variant(context, delayed=True), blank_row=(models.ABSENT,))


class WholeTextPrompter(toy_talker.BytePrompter):
    """The prompt is all of the text, so an open request can start only with its last piece."""

    def __call__(self, request):
        return self.whole(super().__call__(request))

    def open(self):
        feed = super().open()

        def wait_for_all(request, *, started, last):
            prompt = feed(request, started=started, last=last)
            return self.whole(prompt) if prompt and last else None

        return wait_for_all

    def whole(self, prompt):
        return attrs.evolve(prompt, length=len(prompt.rows))


def load_whole_text(context):
    return attrs.evolve(toy_talker.load(context), prompter=WholeTextPrompter())


class OneChannelPrompter(toy_talker.BytePrompter):
    """Text and codes share a channel. A byte's id follows those of the codes, so the head cannot draw it."""

    def __call__(self, request):
        rows = super().__call__(request).rows[:, 1:] + EOS + 1
        return models.Prompt(rows=rows, length=len(rows), max_tokens=8)


def load_one_channel(context):
    toy = toy_talker.load(context)

    def embed(rows, positions):
        return toy.embed(torch.cat([rows.clamp(max=EOS), (rows - EOS - 1).clamp(min=0)], 1), positions)

    return attrs.evolve(toy, prompter=OneChannelPrompter(), embed=embed, blank_row=(EOS,))


def load_nothing(context):
    return {}


VARIANTS = {
    "causal": {"lookahead": 0},
    "two_steps": {"steps_per_frame": 2},
    "two_steps_causal": {"steps_per_frame": 2, "lookahead": 0},
    "delayed": {"delayed": True},
    "delayed_causal": {"delayed": True, "lookahead": 0},
    "codec_delay": {"delay": FRAME + 7},
    "codec_delay_causal": {"delay": FRAME + 7, "lookahead": 0},
}
every_variant = pytest.mark.parametrize("keys", VARIANTS.values(), ids=VARIANTS)
with_and_without_overlap = pytest.mark.parametrize("overlap", ["scheduler.overlap=false", "scheduler.overlap=true"])


def variant(keys):
    own = f"model.loader._target_={__name__}.load_variant", f"runner.mtp_head._target_={__name__}.OwnHead"
    return *own, *(f"+model.loader.{name}={value}" for name, value in keys.items())


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    toy_talker.main(str(folder))
    return folder


@pytest.fixture(scope="module")
def engine(toy):
    return load("ar", toy, TOY)


@functools.cache
def weights_of(folder):
    return load_file(folder / "model.safetensors")


def whole_decode(folder, steps, *, steps_per_frame=1, delayed=False, lookahead=2, delay=0, volume=0.25):
    """An utterance's samples, from all its steps [steps, codes_per_step]. It shares no code with the toy's codec."""
    table, kernel = (weights_of(folder)[f"codec.{name}"].double().numpy() for name in ("table", "kernel"))
    steps = steps.tolist()
    if delayed:
        frames = [[steps[n][0], steps[n + 2][1]] for n in range(len(steps) - 2)]
    else:
        frames = list(zip(*[iter(code for [code] in steps)] * steps_per_frame, strict=False))
    codes = [(first + 5 * sum(others)) % EOS for first, *others in frames]
    audio = np.zeros((len(codes), FRAME))
    for frame, tap in itertools.product(range(len(codes)), range(6)):
        if 0 <= (source := frame + lookahead - 5 + tap) < len(codes):
            audio[frame] += kernel[:, :, tap] @ table[codes[source]]
    return (volume * np.tanh(audio)).astype(np.float32).ravel()[delay:]


def assert_same_audio(audio, expected):
    np.testing.assert_allclose(audio, expected, atol=1e-6, rtol=0, strict=True)


def assert_whole(folder, result, **keys):
    assert result.error is None
    assert_same_audio(result.audio, whole_decode(folder, result.tensors["codes"], **keys))


def ending(reason, steps, **fields):
    """A request that samples this many steps, and then draws EOS ("stop") or is at its limit ("length")."""
    if reason == "stop":
        fields |= {"min_tokens": steps, "logit_bias": {EOS: 100}, "max_tokens": steps + 9}
        fields["stop_token_ids"] = [EOS]  # the stop is asked for, since it may come before the end of the text
    else:
        fields |= {"max_tokens": steps, "ignore_eos": True}
    return Request(**{"text": TEXT, "seed": steps, "export": ["codes"], **fields})


def every_ending(most, **fields):
    lengths = {"stop": range(most + 1), "length": range(1, most + 1)}
    return {(reason, steps): ending(reason, steps, **fields) for reason in lengths for steps in lengths[reason]}


def drain(step):
    while step():
        pass


def streamed(loop, requests):
    """Each request's chunks, when all of them are submitted at once."""
    streams = [submit(loop, request)[1] for request in requests]
    while loop.has_work:
        loop.step()
    assert_idle(loop)
    return streams


def recording(steps):
    return np.repeat((steps.numpy().ravel() + 0.5) / EOS, RECORDED).astype(np.float32), 1000


@pytest.mark.parametrize("runner", ["ar", "ar_mtp"])
def test_greedy_codes_are_those_of_transformers(toy, runner):
    weights = weights_of(toy)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**json.loads((toy / "config.json").read_text())))
    llama.load_state_dict({name: weights[name] for name in llama.state_dict()})
    text = [*TEXT.encode(), *[toy_talker.NO_TEXT] * 30]
    codes = [EOS]
    for length in range(1, 31):
        embeds = weights["model.embed_tokens.weight"][codes] + weights["embed_bytes.weight"][text[:length]]
        codes.append(llama(inputs_embeds=embeds[None]).logits[0, -1, :EOS].argmax().item())

    [result] = load(runner, toy, TOY).generate([ending("length", 30, temperature=0)])
    assert (result.token_ids, result.sample_rate) == (codes[1:], 24_000)
    assert len(set(codes)) > 8
    assert_whole(toy, result)


def test_it_draws_eos_by_itself(toy, engine):
    results = engine.generate(Request(text=TEXT, seed=seed, export=["codes"]) for seed in range(8))
    assert "stop" in {result.finish_reason for result in results}
    for result in results:
        drew_eos = result.token_ids[-1] == EOS
        assert (result.finish_reason == "stop") == (drew_eos and len(result.token_ids) >= len(TEXT.encode()))
        assert_same_audio(result.audio, whole_decode(toy, result.tensors["codes"]))


def test_what_it_cannot_read_fails_alone(engine):
    bad = Request(token_ids=[256]), Request(messages=[{"role": "user", "content": "Hi"}])
    results = engine.generate([*bad, Request(token_ids=[255], max_tokens=2)])
    assert [result.error_kind for result in results] == ["request", "request", None]


@with_and_without_overlap
@pytest.mark.parametrize("chunk_frames", [[1], [3], [1, 2, 4, 8], [8, 2]], ids=str)
def test_chunks_add_up_to_the_whole_decode(toy, chunk_frames, overlap):
    loop = build("ar", toy, TOY, f"runner.audio_streamer.chunk_frames={chunk_frames}", overlap).loop
    requests = every_ending(19)
    streams = streamed(loop, requests.values())
    for (reason, steps), chunks in zip(requests, streams, strict=True):
        result = joined(chunks)
        assert (result.finish_reason, len(result.audio)) == (reason, steps * FRAME)
        assert_whole(toy, result)
    sizes = [len(chunk.audio) // FRAME for chunk in streams[-1]]
    assert sizes[: len(chunk_frames)] == chunk_frames


@pytest.mark.parametrize("mode", [in_mode("pytorch"), in_mode("graphs"), in_mode("compiled", slow=True)])
def test_a_batch_in_reused_slots_equals_each_alone(toy, engine, mode):
    requests = [ending(("stop", "length")[n % 2], 3 + 5 * n % 17, text=TEXT[n:]) for n in range(10)]
    loop = build("ar", toy, TOY, "scheduler.max_batch=3", mode=mode).loop
    for request, chunks in zip(requests, streamed(loop, requests), strict=True):
        [alone] = engine.generate([request])
        assert joined(chunks).token_ids == alone.token_ids
        assert_whole(toy, joined(chunks))
    assert (loop.counts()["graph_replays"] > 0) == (mode == "graphs")


@with_and_without_overlap
@pytest.mark.parametrize("mode", [in_mode("pytorch"), in_mode("graphs")])
@pytest.mark.parametrize("keys", [None, VARIANTS["two_steps"], VARIANTS["delayed"]], ids=["toy", "two", "delayed"])
def test_preemption_changes_nothing(toy, keys, mode, overlap):
    model = variant(keys) if keys else [TOY]
    tight = "scheduler.max_batch=4", "cache.block_size=4", "cache.num_blocks=12", overlap
    loop = build("ar_mtp", toy, *model, *tight, mode=mode).loop
    requests = [ending(("stop", "length")[n % 2], 20 + n, text=TEXT[n:]) for n in range(6)]
    results = [joined(chunks) for chunks in streamed(loop, requests)]
    assert loop.counts()["preemptions"] > 1
    for result, roomy in zip(results, load("ar_mtp", toy, *model).generate(requests), strict=True):
        assert torch.equal(result.tensors["codes"], roomy.tensors["codes"])
        assert_whole(toy, result, **keys or {})


@every_variant
@with_and_without_overlap
def test_other_layouts_and_codecs_add_up_too(toy, keys, overlap):
    loop = build("ar_mtp", toy, *variant(keys), "runner.audio_streamer.chunk_frames=[1,3]", overlap).loop
    requests = every_ending(15)
    for (reason, steps), chunks in zip(requests, streamed(loop, requests.values()), strict=True):
        result = joined(chunks)
        # After EOS, delayed codebooks are completed. At the limit, the frames that lack one are dropped.
        lost = 2 if keys.get("delayed") and reason == "length" else 0
        frames = (steps - lost) // keys.get("steps_per_frame", 1)
        assert (result.finish_reason, len(result.audio)) == (reason, max(frames * FRAME - keys.get("delay", 0), 0))
        assert_whole(toy, result, **keys)


@pytest.mark.parametrize("keys", [{}, *VARIANTS.values()], ids=["plain", *VARIANTS])
def test_a_clone_continues_one_decode_of_its_reference(toy, keys):
    loop = build("ar_mtp", toy, *variant(keys), "scheduler.max_batch=8").loop
    for frames in 1, 2, 3, 11:  # around the lookahead, and more than a chunk
        shape = frames * keys.get("steps_per_frame", 1), 2 if keys.get("delayed") else 1
        reference = torch.randint(EOS, shape, generator=torch.Generator().manual_seed(frames))
        requests = every_ending(7, ref_audio=recording(reference), ref_text="Said before.")
        for result in map(joined, streamed(loop, requests.values())):
            assert result.error is None
            whole = whole_decode(toy, torch.cat([reference, result.tensors["codes"]]), **keys)
            assert_same_audio(result.audio, whole[frames * FRAME :])


@with_and_without_overlap
@pytest.mark.parametrize("keys", [None, VARIANTS["two_steps"], VARIANTS["delayed"]], ids=["toy", "two", "delayed"])
def test_text_in_pieces_sounds_like_the_whole_text(toy, keys, overlap):
    loop = build("ar_mtp", toy, *(variant(keys) if keys else [TOY]), overlap).loop
    engine, step = stepped(loop)
    for reason, steps in itertools.product(["stop", "length"], [1, 7, 8, 13, 22]):  # in, between and after the pieces
        [whole] = map(joined, streamed(loop, [ending(reason, steps)]))
        live = engine.open(ending(reason, steps, text=None))
        for piece in TEXT[:1], TEXT[1:6], "", TEXT[6:]:
            live.feed(piece)
            drain(step)
        live.end()
        drain(step)
        result = joined(list(live))
        assert (result.token_ids, result.finish_reason) == (whole.token_ids, reason)
        assert_whole(toy, result, **keys or {})


@pytest.mark.parametrize("mode", [in_mode("pytorch"), in_mode("graphs")])
@pytest.mark.parametrize("steps", [1, 9, 30])  # with 30 it waits for text, and with fewer only for the end
def test_an_open_request_that_loses_its_slot_while_it_waits_gets_its_last_frames(toy, steps, mode):
    loop = build("ar", toy, TOY, "scheduler.max_batch=1", mode=mode).loop
    engine, step = stepped(loop)
    live = engine.open(ending("length", steps))
    drain(step)
    _, other = submit(loop, ending("length", 20, seed=99, priority=-1))
    for _ in range(10):
        loop.step()
    assert loop.counts()["preemptions"] == 1

    live.feed(" And more.")
    live.end()
    drain(step)
    result = joined(list(live))
    assert len(result.audio) == steps * FRAME
    assert_whole(toy, result)
    assert_whole(toy, joined(other))
    assert_idle(loop)


def test_a_talker_that_reads_all_its_text_first_can_be_opened(toy):
    engine = load("ar", toy, f"model.loader._target_={__name__}.load_whole_text")
    [whole] = engine.generate([ending("stop", 9)])
    live = engine.open(ending("stop", 9, text=TEXT[:6]))
    live.feed(TEXT[6:])
    live.end()
    result = joined(list(live))
    assert result.token_ids == whole.token_ids
    assert_whole(toy, result)


def test_a_prompt_may_hold_ids_that_the_head_cannot_draw(toy):
    [result] = load("ar", toy, f"model.loader._target_={__name__}.load_one_channel").generate([ending("stop", 9)])
    assert_whole(toy, result)


def test_it_speaks_a_thinkers_answer(toy, engine, tiny_omni):
    talker = f"stages.talker.model.path={toy}", f"stages.talker.{TOY}"
    letters = tiny_omni.tokenizer.encode("abcdefgh")
    settings = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
    request = Request(text="?", seed=0, max_tokens=12, allowed_token_ids=letters, export=["codes"], talker=settings)
    [answer] = load("omni", tiny_omni.folder, *talker).generate([request])
    [alone] = engine.generate([Request(text=answer.text, export=["codes"], **settings)])
    assert len(answer.text) == 12
    assert torch.equal(answer.tensors["codes"], alone.tensors["codes"])
    assert_whole(toy, answer)


def test_it_is_served(toy, engine):
    [expected] = engine.generate([Request(text=TEXT, seed=1, stop_token_ids=[EOS], export=["codes"])])
    audio = whole_decode(toy, expected.tensors["codes"])
    assert len(audio) > 3 * FRAME
    with serve("ar", toy, TOY, f"request.stop_token_ids=[{EOS}]") as server:
        response = server.speak(input=TEXT, voice="alloy")
        assert response.status_code == 200, response.text
        with server.socket() as socket:
            send(socket, "session.config", seed=1, response_format="pcm")
            send(socket, "input.text", text=TEXT[:6])
            send(socket, "input.text", text=TEXT[6:])
            send(socket, "input.done")
            _, in_pieces = read_until(socket, "session.done")
    for pcm in response.content, in_pieces:
        np.testing.assert_allclose(samples(pcm), audio, atol=1 / 32767, rtol=0)


def test_it_runs_a_job_from_the_command_line(toy, tmp_path):
    lines = [json.dumps({"id": f"n{n}", "text": TEXT[n:], "seed": n, "min_tokens": 4}) for n in range(3)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    job = f"input={tmp_path / 'in.jsonl'}", f"output={tmp_path / 'out'}", "request.export=[codes,waveform]"
    job += (f"request.stop_token_ids=[{EOS}]",)  # the random weights may end before the text does
    assert main(["+runner=ar", *arguments("ar", toy, TOY, *job, mode="pytorch")]) == 0
    results = omnirun.read_results(tmp_path / "out")
    assert len(results) == 3
    for result in results:
        waveform = result.tensors["waveform"].numpy()
        assert_same_audio(waveform, whole_decode(toy, result.tensors["codes"]))
        audio, _ = decode((tmp_path / "out" / f"{result.id}.wav").read_bytes())
        np.testing.assert_allclose(audio, waveform, atol=2**-15, rtol=0)  # a step of 16-bit audio


def test_a_job_knows_that_it_speaks_without_an_mtp_head(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path / "cache"))
    fields = "request.subtitles=srt", "request.min_tokens=4", "request.max_tokens=4", "request.text_file=book.txt"
    job = ["+runner=ar", *arguments("ar", toy, TOY, *fields, mode="pytorch")]
    (tmp_path / "book.txt").write_text("One. Two.")
    assert (main([*job, "output_file=a.wav"]), main([*job, "output=out"])) == (0, 0)
    assert "Two." in (tmp_path / "a.srt").read_text()
    assert (tmp_path / "a.srt").read_text() == (tmp_path / "out/0.srt").read_text()
    (tmp_path / "book.txt").write_text("One. Three.")
    assert main([*job, "output=out"]) == 0
    assert "kept 1 of 2 segments" in capsys.readouterr().err

    assert main([*job, "output_file=a.wav", "model.max_len=99999"]) == 2
    assert "model.max_len=99999 is more" in capsys.readouterr().err

    loads = []
    monkeypatch.setattr(toy_talker, "load", loads.append)
    assert (main([*job, "output=out"]), loads) == (0, [])  # A finished job does not ask the loader again.


def test_keys_beside_the_target_are_the_loaders_arguments(toy):
    [result] = load("ar", toy, TOY, "+model.loader.volume=0.5").generate([ending("length", 5)])
    assert_whole(toy, result, volume=0.5)


@pytest.mark.parametrize(
    ("runner", "settings", "message"),
    [
        ("ar", ["model.loader._target_=no_such_module.load"], "cannot import 'no_such_module.load'"),
        ("ar", ["model.loader._target_=toy_talker.TAPS"], "'toy_talker.TAPS' cannot be called"),
        ("ar", [TOY, "+model.loader.volum=1"], "unexpected keyword argument 'volum'"),
        ("ar", [f"model.loader._target_={__name__}.load_nothing"], "returned dict"),
        ("ar", [TOY, "runner.drafter.max_tokens=2"], "drafter works only with text models"),
        ("ar", [variant({})[0], "+model.loader.delayed=true"], r"Run it with \+runner=ar_mtp"),
        ("ar_mtp", [variant({})[0], "+model.loader.delayed=true"], "no weights for an MTP head"),
        ("ar_mtp", [f"model.loader._target_={__name__}.load_too_few_channels", variant({})[1]], "blank_row"),
    ],
)
def test_a_wrong_loader_or_runner_is_explained(toy, runner, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(runner, toy, *settings)


def test_the_manuals_text_model_matches_transformers(make_text_model, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "contributing.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    llama, folder = make_text_model()
    expected = llama.generate(torch.tensor([[1, 2, 3]]), do_sample=False, max_new_tokens=64)[0, 3:].tolist()

    mine = "model.loader._target_=mine.load"
    requests = Request(token_ids=[1, 2, 3], temperature=0), Request(token_ids=[300]), Request(text="Hi")
    result, *refused = load("ar", folder, mine).generate(requests)
    assert result.token_ids == expected
    assert [result.error_kind for result in refused] == ["request", "request"]
    with pytest.raises(ConfigError, match=r"is a text model. Run it with \+runner=ar,"):
        load("ar_mtp", folder, mine)
