"""What a talker makes of its text and its voice."""

import json

import pytest
from tokenizers.decoders import ByteLevel

import omnirun
from omnirun import Request
from omnirun.config.schema import ModelConfig
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.loading.checkpoint import find_checkpoint
from tests.helpers.support import TINY_TTS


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


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "Hi", "ref_audio": "nowhere.mp3"}, "cannot clone a voice. Remove ref_audio"),
        ({"text": "Hi", "instructions": "Shout."}, "cannot honour instructions"),
        ({"token_ids": [5], "lexicon": {"a": "b"}}, "lexicon has no effect on token_ids"),
        ({"prompt_embeds": [[0.0]], "language": "English"}, "language has no effect on prompt_embeds"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused(speech_engine, fields, cause):
    assert cause in speech_engine.generate([Request(**fields)])[0].error
