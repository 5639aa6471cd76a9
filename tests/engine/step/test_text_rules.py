"""The request fields that need a real tokenizer: stop strings, bad words, grammars and chat turns."""

import json
import re

import attrs
import llguidance
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from omnirun import Request
from omnirun.models.text.detokenizer import Detokenizer
from tests.helpers.support import SMOLLM2, build, download, joined, load

SKY = Request(text="Why is the sky blue?", max_tokens=24)
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer", "maximum": 120}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["scheduler.overlap=true", "runner.drafter.max_tokens=4"])
def engine(request):
    with load("ar", download(SMOLLM2), request.param, mode="kernels") as engine:
        yield engine


@pytest.fixture(scope="module")
def vocabulary():
    return build("ar", download(SMOLLM2), mode="kernels").loop.runner.context.model.vocabulary


@given(text=st.text("ab é天🙂", max_size=12), stops=st.lists(st.text("ab é天", min_size=1, max_size=3), max_size=3))
def test_streamed_text_ends_before_the_first_stop_string(text, stops):
    stream, shown = Detokenizer(lambda ids: bytes(ids).decode(errors="replace"), stops), ""
    for byte in text.encode():
        if stream.add(byte, may_stop=True):
            break
        shown += stream.take(last=False)
    end = next((n for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)), None)
    expected = text if end is None else text[: min(text[:end].find(s) for s in stops if s in text[:end])]
    assert shown + stream.take(last=True) == expected


def test_a_stop_string_across_tokens(engine):
    [whole] = engine.generate([SKY])
    stop = whole.text[30:39]
    request = attrs.evolve(SKY, stop=["never said", stop], export=["token_ids"], export_positions="output")
    cut, late = engine.generate([request, attrs.evolve(request, min_tokens=20)])
    assert (cut.text, cut.finish_reason) == (whole.text[:30], "stop")
    assert cut.tensors["token_ids"].tolist() == cut.token_ids[:-1] == whole.token_ids[: len(cut.token_ids) - 1]
    assert joined(list(engine.stream(request))).text == cut.text
    assert late.text == whole.text


def test_bad_words_as_text(engine):
    [plain] = engine.generate([SKY])
    phrase = " ".join(plain.text.split()[1:3])
    [result] = engine.generate([attrs.evolve(SKY, bad_words=[phrase, "blue"])])
    assert " blue" in plain.text
    assert not re.search(rf"\b({phrase}|blue)\b", result.text)
    assert result.token_ids[:2] == plain.token_ids[:2]


@pytest.mark.parametrize(("word", "pieces"), [("Paris", ["P", "ar", "is"]), ("é", ["Ã", "©"])], ids=["word", "bytes"])
def test_a_bad_word_cannot_be_spelled_with_other_tokens(engine, word, pieces):
    allowed = transformers.AutoTokenizer.from_pretrained(download(SMOLLM2)).convert_tokens_to_ids(pieces)
    free = [attrs.evolve(SKY, temperature=50.0, seed=seed, allowed_token_ids=allowed) for seed in range(4)]
    results = engine.generate([*free, *(attrs.evolve(request, bad_words=[word]) for request in free)])
    assert [result.finish_reason for result in results] == ["length"] * 8
    assert any(word in result.text for result in results[:4])
    assert not any(word in result.text for result in results[4:])


@pytest.mark.parametrize("regex", ["[a-z ]{30}", r"[a-zA-Z ,]{5,40}\.", r"[\w\s]+\d", "[a-y ]+z", '[^"]{25}'])
def test_the_slices_of_words_change_no_mask(vocabulary, regex):
    ours = vocabulary.grammar_tokenizer()
    tokenizers = ours, ours.with_slices([])
    sliced, plain = (llguidance.LLMatcher(x, llguidance.LLMatcher.grammar_from_regex(regex)) for x in tokenizers)
    for token_id in ours.tokenize_str("the very old man and me"):
        assert sliced.compute_bitmask() == plain.compute_bitmask()
        assert sliced.consume_token(token_id)
        assert plain.consume_token(token_id)


def test_grammars_beside_a_free_request(engine):
    [alone] = engine.generate([SKY])
    sampled = {"text": "Invent a person.", "temperature": 1.5, "max_tokens": 80}
    free, *results = engine.generate(
        [
            SKY,
            *(Request(**sampled, seed=n, json_schema=schema) for n, schema in enumerate([PERSON, json.dumps(PERSON)])),
            *(Request(**sampled, seed=n, regex=r"(yes|no), \d{3} 天", logprobs=-1) for n in range(2)),
        ]
    )
    assert free.token_ids == alone.token_ids
    assert [result.finish_reason for result in results] == ["stop"] * 4
    for person in (json.loads(result.text) for result in results[:2]):
        assert list(person) == ["name", "age"]
        assert len(person["name"]) <= 12
        assert person["age"] <= 120
    for result in results[2:]:
        assert re.fullmatch(r"(yes|no), \d{3} 天", result.text)
        assert len(result.logprobs[0]) < 20  # logprobs are taken after the mask


def test_a_grammar_that_could_go_on_ends_at_eos(engine):
    [result] = engine.generate([Request(text="What is 2 + 2?", regex=r"\d+", logit_bias={2: 50}, max_tokens=9)])
    assert (len(result.text), result.token_ids[1:], result.finish_reason) == (1, [2], "stop")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "(a"}, "regex cannot be used as a grammar"),
        ({"json_schema": "{"}, "json_schema cannot be used as a grammar"),
        ({"json_schema": {"type": "cat"}}, "json_schema cannot be used as a grammar"),
        ({"regex": r"Answer: [^\s\S]"}, "grammar"),
        ({"json_schema": {"$ref": "#"}}, "grammar"),
        ({"regex": "x(.{0,20}[a-m]){50}Z", "temperature": 1, "seed": 0}, "too complex"),
        ({"logprobs": -1, "max_tokens": 512}, "at most 4,000,000"),
        ({"regex": "a", "json_schema": PERSON}, "Keep one"),
        ({"regex": "[0-9]", "allowed_token_ids": [4000]}, "every one was ruled out"),
    ],
)
def test_a_bad_grammar_fails_alone(engine, fields, cause):
    good, bad = engine.generate([attrs.evolve(SKY, max_tokens=3), attrs.evolve(SKY, **fields)])
    assert (good.finish_reason, bad.finish_reason) == ("length", "error")
    assert cause in bad.error


@pytest.mark.parametrize("max_tokens", [40, 1], ids=["ended", "cut short"])
def test_fed_text_is_the_next_turn_of_the_chat(engine, max_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(SMOLLM2))
    live = engine.open(Request(text="Say only: hello", max_tokens=max_tokens, export=["token_ids"]))
    live.feed(Request(text="Now in French.", max_tokens=6))
    live.end()
    chunks = list(live)
    turn, _ = [number + 1 for number, chunk in enumerate(chunks) if chunk.segment_end]
    assert chunks[turn - 1].segment_end == ("stop" if max_tokens == 40 else "length")
    first, second = ("".join(chunk.text for chunk in some) for some in (chunks[:turn], chunks[turn:]))
    messages = [
        {"role": role, "content": text}
        for role, text in (("user", "Say only: hello"), ("assistant", first), ("user", "Now in French."))
    ]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(joined(chunks).tensors["token_ids"]).startswith(chat)
    assert second == engine.generate([Request(messages=messages, max_tokens=6)])[0].text


def test_an_update_replaces_the_grammar(engine):
    live = engine.open(Request(text="Is it?", json_schema={"const": True}, export=["token_ids"]))
    live.feed(Request(text="How many?", regex="[5-7]", priority=0))
    live.end()
    chunks = list(live)
    assert re.fullmatch("true[5-7]", joined(chunks).text)
    assert "assistant\ntrue<|im_end|>" in engine.detokenize(joined(chunks).tensors["token_ids"])
    assert [chunk.segment_end for chunk in chunks if chunk.segment_end] == ["stop", "stop"]
