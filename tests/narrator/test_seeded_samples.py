"""Seeded long texts, open texts and spoken answers sound as they did at the commit that tests/data/README.md names."""

import json
import zlib

import attrs
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from omnirun import Request
from omnirun.request.result import join
from tests.helpers.support import DATA, TINY_BASE, TINY_TTS, load
from tests.helpers.tiny_chat import Dictation, TinyChat
from tests.helpers.tiny_talkers import TinyCsm

STORED = DATA / "seeded_samples.safetensors"
STRIDE = 101
TEXT = "A cat sat. It left!\n\nThen rain."
CUT = {"split": "sentence", "paragraph_pause_s": 0.1, "seed": 3, "export": ["codes"]}
FILTERS = {"speed": 1.5, "sample_rate": 16_000, "lexicon": {"cat": "kitten"}}
CLONE = {"ref_audio": (np.sin(np.arange(12_000, dtype=np.float32) ** 1.2), 24_000), "ref_text": "Hi"}
# Speech that reaches its limit cannot set the voice, so this ends when it draws one of these ids.
ENDING = {"temperature": 0.9, "max_tokens": 40, "min_tokens": 3, "stop_token_ids": list(range(32))}


def whole(engine, request):
    return engine.generate([request])[0]


def streamed(engine, request):
    return join(list(engine.stream(request)))


def fed(engine, request):
    with engine.open(attrs.evolve(request, text=None)) as live:
        for start in range(0, len(request.text), 5):
            live.feed(request.text[start : start + 5])
        live.end()
        return join(list(live))


CASES = {
    "whole": ("tts", whole, {"text": TEXT, "max_tokens": 4}),
    "tags": ("tts", streamed, {"text": "One. [pause:0.2s] Two.", "markup": "tags", "max_tokens": 4}),
    "open": ("tts", fed, {"text": "# Cats\n\nA **cat** sat. Go.", "markup": "markdown", "max_tokens": 4, **FILTERS}),
    "cloned": ("base", streamed, {"text": TEXT, "max_tokens": 4, **CLONE}),
    "kept voice": ("csm", whole, {"text": TEXT, **ENDING}),
    "kept voice, open": ("csm", fed, {"text": TEXT, **ENDING}),
    "answer": ("omni tts", streamed, {"talker": {"max_tokens": 4}, **FILTERS}),
    "answer, kept voice": ("omni csm", whole, {"talker": ENDING}),
}


def save_csm(folder):
    """Each weight is drawn from its name, so it does not depend on the order in which transformers makes them."""
    TinyCsm(folder, codebooks=4, codebook_size=64, tied=False)
    path = folder / "model.safetensors"
    weights = load_file(path)
    for name, weight in weights.items():
        if not name.endswith(("cluster_usage", "initialized")):
            mean = 1.0 if name.endswith("norm.weight") else 0.0
            generator = np.random.RandomState(zlib.crc32(name.encode()))
            weights[name] = generator.normal(mean, 0.08, weight.shape).astype(np.float32)
    save_file(weights, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def speak(make_text_model, tmp_path_factory):
    """A function that gives a case's result."""
    chat = TinyChat(make_text_model, "plain")
    talkers = {"tts": TINY_TTS, "base": TINY_BASE, "csm": save_csm(tmp_path_factory.mktemp("csm"))}
    engines = {name: load("ar_mtp", path, mode="kernels") for name, path in talkers.items()}
    dictation = f"+stages.thinker.runner.logits_processors.own._target_={Dictation.__module__}.Dictation"
    for name in "tts", "csm":
        talker = f"stages.talker.model.path={talkers[name]}"
        engines[f"omni {name}"] = load("omni", chat.folder, talker, dictation, mode="kernels")

    def run(case):
        engine, ask, fields = CASES[case]
        prompt = {} if "text" in fields else {"messages": [chat.saying(TEXT)]}
        return ask(engines[engine], Request(**CUT, **prompt, **fields))

    return run


@pytest.mark.parametrize("case", CASES)
def test_a_seed_gives_the_samples_that_it_gave(speak, case):
    result = speak(case)
    assert result.error is None
    with safe_open(STORED, "numpy") as stored:
        assert result.tensors["codes"].tolist() == stored.get_tensor(f"{case}.codes").tolist()
        assert result.segments == [pytest.approx(segment) for segment in json.loads(stored.metadata()[case])]
        samples = stored.get_tensor(f"{case}.samples")
    np.testing.assert_allclose(result.audio[::STRIDE], samples, rtol=0, atol=1e-5, strict=True)
