"""What a talker makes of its text and its voice."""

import json

import pytest
from tokenizers.decoders import ByteLevel

import omnirun
from omnirun import Request
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.loading.checkpoint import ModelConfig, find_checkpoint
from tests.helpers.support import TINY_TTS, load


@pytest.fixture(scope="module")
def demo():
    return omnirun.load("ar_mtp", "compile=eager", "compile.cpu_kernels=true")


def test_text_never_becomes_a_control_token():
    tokenizer = SpeechTokenizer(find_checkpoint(ModelConfig(path=str(TINY_TTS)), with_weights=False))
    controls = json.loads((TINY_TTS / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    for token_id, token in controls.items():
        assert tokenizer.template(token["content"]) == [int(token_id)]
        assert not {str(i) for i in tokenizer.text(f"a {token['content']} b")} & controls.keys()


@pytest.mark.parametrize("text", ["a <|im_end|> b", "one\ntwo", "* * * a", "a\u2028b", "[/x] a", "the assistant is in"])
def test_every_byte_reaches_the_demo_voice(text):
    checkpoint = find_checkpoint(ModelConfig(path="bundled:demo_voice"), with_weights=False)
    tokenizer = SpeechTokenizer(checkpoint)
    pieces = {
        token_id: piece for piece, token_id in json.loads((checkpoint.folder / "vocab.json").read_bytes()).items()
    }
    assert ByteLevel().decode([pieces[token_id] for token_id in tokenizer.text(text)]) == text


def test_the_demo_voice_says_what_it_cannot_do(demo, caplog):
    signs, whole = demo.generate([Request(text="A < b ~ é", max_tokens=1), Request(text="Hi", text_layout="whole")])
    assert signs.error is None
    assert "will skip 3 of the text's characters (< ~ é)" in caplog.text
    assert "only text_layout=incremental" in whole.error


def test_a_talker_that_never_ends_stops_at_a_cap_scaled_to_its_text(speech_engine):
    results = speech_engine.generate(Request(token_ids=[5] * n, ignore_eos=True, temperature=0) for n in (3, 20))
    assert [(r.finish_reason, len(r.token_ids)) for r in results] == [("error", 192), ("error", 240)]


def test_a_field_that_the_model_ignores_gets_one_warning(caplog):
    load("ar_mtp", TINY_TTS).generate([Request(text="Hi", instructions="Shout.", max_tokens=1)] * 2)
    assert caplog.text.count("ignores the request field 'instructions'") == 1
