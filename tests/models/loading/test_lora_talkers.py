"""Talkers with adapters, against their reference models under PEFT."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from omnirun import ConfigError, Request
from tests.helpers.adapters import adapted_copy, save_adapter
from tests.helpers.omni_requests import FRAMES, GREEDY, TOKENS, user
from tests.helpers.support import TINY_TTS, load
from tests.helpers.tiny_talkers import TinyCsm, TinyOrpheus

MESSAGES = [user("Why?")]


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


def with_own_model(tiny):
    """A copy whose model PEFT may wrap in place."""
    tiny = copy.copy(tiny)
    tiny.model = copy.deepcopy(tiny.model)
    return tiny


@torch.no_grad()
def test_qwen3_tts(adapter):
    """Its backbone is a Qwen3, which is fed the embeddings that the talker made."""
    talker = json.loads((TINY_TTS / "config.json").read_text())["talker_config"]
    sizes = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
    config = {key: talker[key] for key in [*sizes.split(), "rope_theta", "rms_norm_eps", "vocab_size"]}
    model = transformers.Qwen3Model(transformers.Qwen3Config(**config))
    tensors = load_file(TINY_TTS / "model.safetensors")
    names = [name for name in model.state_dict() if name != "embed_tokens.weight"]
    model.load_state_dict({name: tensors[f"talker.model.{name}"] for name in names}, strict=False)
    reference = save_adapter(model, adapter, target_modules="all-linear")

    request = Request(text="Hello.", max_tokens=6, temperature=0, export=["hidden", "hidden.0"])
    [result] = load("ar_mtp", TINY_TTS, f"model.adapter={adapter}").generate([request])
    expected = reference(inputs_embeds=result.tensors["hidden.0"][None]).last_hidden_state[0]
    torch.testing.assert_close(result.tensors["hidden"], expected, atol=1e-4, rtol=0)


def test_orpheus(tmp_path, adapter):
    orpheus = TinyOrpheus(tmp_path)
    save_adapter(orpheus.model, adapter, target_modules=["q_proj", "up_proj", "lm_head"])
    (adapter / "omnirun.json").write_text('{"voices": ["mine"]}')
    engine = load("ar_mtp", orpheus.folder, orpheus.codec_key, f"model.adapter={adapter}")
    [result] = engine.generate([Request(text="Hello.", max_tokens=28, temperature=0, repetition_penalty=1)])
    assert result.token_ids == orpheus.generate("Hello.", 28, voice="mine")
    np.testing.assert_allclose(result.audio, orpheus.decode(result.token_ids), atol=1e-4, rtol=0)

    with pytest.raises(ConfigError, match=r"model\.codec_path .* a codec takes none"):
        load("ar_mtp", orpheus.folder, f"model.codec_path={adapter}")


@pytest.fixture(scope="module")
def csm(tmp_path_factory):
    return TinyCsm(tmp_path_factory.mktemp("csm"), codebooks=4, codebook_size=64)


@pytest.mark.parametrize(
    ("part", "targets"),
    [("", ["q_proj", "v_proj", "embed_audio_tokens"]), ("depth_decoder", ["q_proj", "embed_tokens"])],
)
def test_csm(csm, adapter, part, targets):
    """On the whole model, q_proj names layers of the codec too. Either adapter unties the two code tables."""
    csm = with_own_model(csm)
    save_adapter(csm.model.get_submodule(part), adapter, target_modules=targets, untrained="codec_model")
    engine = load("ar_mtp", csm.folder, f"model.adapter={adapter}")
    [result] = engine.generate([Request(text="Hello.", max_tokens=6, export=["codes"])])
    codes, audio = csm.generate("Hello.", 6)
    assert result.tensors["codes"].tolist() == codes.tolist()
    np.testing.assert_allclose(result.audio, audio, atol=1e-4, rtol=0)


def test_a_change_to_the_codec_is_refused(csm, adapter):
    adapted_copy(csm.model, adapter)
    with pytest.raises(ConfigError, match=r"changes codec_model\..*a codec takes no adapter"):
        load("ar_mtp", csm.folder, f"model.adapter={adapter}")


def assert_omni_matches(omni, path, *settings):
    [result] = load("omni", path, *settings).generate([Request(messages=MESSAGES, voice="Ethan", **GREEDY)])
    answer = omni.answer(*omni.prompt(MESSAGES), TOKENS, FRAMES)
    assert result.token_ids == answer.token_ids
    assert result.tensors["codes"].tolist() == answer.codes.tolist()
    np.testing.assert_allclose(result.audio, answer.waveform, atol=1e-5, rtol=0)


def test_omnis_talker_has_the_thinkers_adapter(tiny_omni, adapter):
    omni = with_own_model(tiny_omni)
    omni.model.name_or_path = str(omni.folder)
    targets = ["q_proj", "v_proj", "embed_tokens"]
    save_adapter(omni.model, adapter, target_modules=targets, untrained="code2wav", save_embedding_layers=False)
    assert_omni_matches(omni, omni.folder, f"stages.thinker.model.adapter={adapter}")
    assert_omni_matches(omni, adapter)

    with pytest.raises(ConfigError, match="changes embed_tokens, which the talker reads too"):
        load("omni", omni.folder, f"stages.thinker.model.adapter={adapter}", "stages.talker.model.adapter=other")


def test_omni_with_an_adapter_for_each_stage(tiny_omni, tmp_path):
    omni = with_own_model(tiny_omni)
    for stage in "thinker", "talker":
        save_adapter(omni.model.get_submodule(stage), tmp_path / stage)
    settings = [f"stages.{stage}.model.adapter={tmp_path / stage}" for stage in ("thinker", "talker")]
    assert_omni_matches(omni, omni.folder, *settings)


def test_an_adapter_that_fits_two_parts_is_refused(tiny_omni, adapter):
    adapted_copy(tiny_omni.model.talker.code_predictor, adapter)
    with pytest.raises(ConfigError, match=r"ambiguous which: it fits talker and talker\.code_predictor"):
        load("ar_mtp", tiny_omni.folder, f"model.adapter={adapter}")
