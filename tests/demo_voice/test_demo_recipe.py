"""The demo voice's recipe after its teacher step, on stand-in recordings, against omnirun and the bundled voice."""

import json
import string
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import omnirun
from demo_voice.acoustic import load_acoustic
from demo_voice.bands import BANDS, STEPS
from demo_voice.batches import Batches
from demo_voice.codec import CODEBOOK, GROUPS, Codec
from demo_voice.decoder_layout import HOP, codebook_name
from demo_voice.export import export
from demo_voice.fit import fit, realign
from demo_voice.lexicon import Entry, Lexicon, load_words, save_words
from demo_voice.recordings import Recordings
from demo_voice.script import SILENCE, spell
from demo_voice.talker import load_talker
from demo_voice.train import TrainConfig, train
from demo_voice.vocoder import FAINT, LOUDNESS, decoder_weights
from tests.helpers.support import load

pytestmark = pytest.mark.extended

BUNDLED = Path(omnirun.__file__).parent / "voices" / "demo"


def record(work, words):
    """A teacher for which each letter is a phone, with a spectrum of its own."""
    rng, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    spellings = ["".join(rng.choice(letters, rng.integers(2, 8))) for _ in range(200)]
    entries = [Entry(spelling, list(spelling), 1.0) for spelling in spellings]
    spectra = {letter: rng.random(BANDS, np.float32) ** 4 / 20 for letter in letters}
    spectra[SILENCE] = np.zeros(BANDS, np.float32)
    _, phones = spell(Lexicon(entries, rng).sample(words, {",": 0.1}))
    save_words(work, entries)
    Recordings(phones, np.stack([spectra[phone] for phone in phones])).save(work)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("recipe")


@pytest.fixture(scope="module")
def history(work):
    record(work, words=150)
    with torch.random.fork_rng(devices=[]):
        fit(work, updates=20)
        return train(work, TrainConfig(stop_at=12, positions=256, lengths={64: 1.0}, compile=False))


@pytest.fixture(scope="module")
def checkpoint(work, history):
    export(work, work / "voice")
    return work / "voice"


def test_losses_fall(history):
    assert len(history) == 12
    for name in history[0]:
        early, late = (np.mean([losses[name] for losses in part]) for part in (history[:4], history[-4:]))
        assert late < 0.99 * early, name


def test_export_has_the_files_configs_and_tensors_of_the_bundled_voice(checkpoint):
    def described(path):
        if path.suffix == ".safetensors":
            return {name: (tensor.shape, tensor.dtype) for name, tensor in load_file(path).items()}
        return json.loads(path.read_bytes()) if path.suffix == ".json" else path.read_bytes()

    made, bundled = ({p.relative_to(root): described(p) for p in root.rglob("*.*")} for root in (checkpoint, BUNDLED))
    assert made == bundled


@pytest.mark.parametrize(("seed", "language"), [(1, "auto"), (0, "english")])
def test_omnirun_computes_what_the_trainer_does(work, checkpoint, seed, language):
    acoustic, codec = load_acoustic(work)
    talker = load_talker(work, codec, len(acoustic.index))
    batch = Batches(load_words(work), acoustic, codec, np.random.default_rng(seed)).draw(1, 48)
    symbols = dict(enumerate(string.ascii_lowercase + "' ,."))
    text = "".join(symbols.get(i, "") for i in batch.text[0, 3:].tolist()).upper().replace(".", "!")
    frames = batch.codes.shape[1]
    fields = {"temperature": 0, "min_tokens": frames, "max_tokens": frames, "export": ["hidden", "codes"]}
    with load("ar_mtp", checkpoint) as engine:
        (result,) = engine.generate([omnirun.Request(text=text, language=language, **fields)])
    assert len(result.audio) == frames * STEPS * HOP

    codes = result.tensors["codes"].long()  # [frames, 16]
    points = codec.codebooks()[torch.arange(len(GROUPS)), codes].sum(1)
    (hidden,) = talker(batch.text, batch.controls, points[None, :-1])
    assert_close(result.tensors["hidden"][-frames:], hidden, atol=0.04, rtol=0)  # the export rounds to bfloat16
    first = hidden @ talker.first_head()[:CODEBOOK].T
    logits = torch.cat([first[None], talker.other_logits(hidden, codes)])  # [16, frames, CODEBOOK]
    shortfall = logits.amax(2) - logits.gather(2, codes.T[..., None])[..., 0]
    assert (shortfall / logits.std(2)).max() < 0.05  # greedy codes are the trainer's best, but for near ties


def test_the_bundled_decoder_follows_from_its_codebooks():
    tensors = load_file(BUNDLED / "speech_tokenizer" / "model.safetensors")
    bundled = {name.removeprefix("decoder."): tensor for name, tensor in tensors.items()}
    codec = Codec(
        mean=bundled["pre_conv.conv.bias"][: STEPS * BANDS] / FAINT,
        axes=bundled["quantizer.rvq_first.output_proj.weight"][..., 0],
        centres=[bundled[f"{codebook_name(g)}.embedding_sum"].split(GROUPS, 1)[g] for g in range(len(GROUPS))],
    )
    gain = bundled["decoder.0.conv.weight"][..., -1].diag() / LOUDNESS
    assert_close(decoder_weights(codec, gain), bundled)


def test_realignment_undoes_a_delay():
    levels = torch.rand(500, STEPS * BANDS, generator=torch.Generator().manual_seed(0))
    assert_close(realign(levels.roll(2 * BANDS), levels), levels)


@pytest.mark.parametrize(("words", "updates", "advice"), [(20, 20, "Record more"), (150, 5, "at least 10")])
def test_too_little_to_fit_is_refused(tmp_path, words, updates, advice):
    record(tmp_path, words)
    with torch.random.fork_rng(devices=[]), pytest.raises(ValueError, match=advice):
        fit(tmp_path, updates)
