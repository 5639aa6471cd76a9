"""Prompt ids, output text and the server's logprobs, against what tokenizer.json gives."""

import json

import attrs
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from omnirun import Request, Result
from omnirun.models.text.detokenizer import Detokenizer, prompt_context
from omnirun.serve.text.echo import echo_of
from omnirun.serve.text.logprobs import LogprobsWriter
from tests.helpers.support import build, copy_checkpoint, joined, prepared

PROCESSORS = {}  # by engine
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
CONTROLS = ["<unk>", "<s>", "</s>", "<|im_end|>"]
TEXTS = st.text("ab !=.'é世🙂", max_size=10)


def llama2_style():
    """A space is a mark on the next token, the text's first is dropped, and unknown characters are single bytes."""
    merges = [("▁", "b"), ("▁", "p"), ("a", "n"), ("▁", "!")]
    pieces = [*CONTROLS, *(f"<0x{n:02X}>" for n in range(256)), *"▁abpickln!=.", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({x: n for n, x in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer


def byte_level():
    merges = [("Ġ", "b"), ("Ġ", "!"), ("Ġ", "ð"), ("a", "b"), ("ĸ", "a")]  # two of them cross a character's border
    pieces = [*CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({x: n for n, x in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture(scope="module", params=[llama2_style, byte_level])
def both(request, tiny_llama, tmp_path_factory):
    """An engine whose tokenizer_config.json is as misleading as published ones, and the reference."""
    tokenizer = request.param()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    folder = copy_checkpoint(tiny_llama, tmp_path_factory.mktemp("tokenizer") / "model")
    saved = Tokenizer.from_str(tokenizer.to_str())
    saved.enable_truncation(3)
    saved.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizerFast", "clean_up_tokenization_spaces": True, "chat_template": TEMPLATE}
    config |= {"bos_token": {"content": "<s>"}, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assembly = build("ar", folder)
    PROCESSORS[assembly.engine] = assembly.loop.input_processor
    return assembly.engine, tokenizer


def plan(engine, **fields):
    return prepared(PROCESSORS[engine], Request(**fields))


def prompt_ids(engine, **fields):
    return plan(engine, **fields).prompt.rows[:, 0].tolist()


def test_prompt_ids_are_the_files_own_with_one_bos(both):
    engine, tokenizer = both
    text = "Hello there, a != b 世界"
    assert prompt_ids(engine, text=text, raw=True) == tokenizer.encode(text).ids
    chat = tokenizer.encode(f"<s>{text}<|im_end|>", add_special_tokens=False).ids
    assert prompt_ids(engine, text=text) == prompt_ids(engine, text=f"<s>{text}<|im_end|>", raw=True) == chat
    assert prompt_ids(engine, text="<s><s>a", raw=True).count(1) == 2


def test_an_echos_tokens_spell_the_prompt_without_an_added_bos(both):
    engine, _ = both
    vocabulary = PROCESSORS[engine].model.vocabulary
    for text in "a b 世界!", "a" + "\N{REPLACEMENT CHARACTER}" * 44:
        token_ids = vocabulary.encode(text)
        echo = echo_of(token_ids, text, vocabulary)
        assert (echo.text, echo.pieces[0], len(echo.pieces)) == (text, "", len(token_ids))
        assert "".join(echo.pieces).rstrip("\N{REPLACEMENT CHARACTER}") == text.rstrip("\N{REPLACEMENT CHARACTER}")
    assert any(echo.pieces[3:-1])  # a run of broken characters is given up on, since it gets ever slower to decode
    assert echo_of(token_ids, None, vocabulary).text.startswith("<s>")


def test_a_continuation_keeps_its_first_space(both):
    engine, tokenizer = both
    space_b = tokenizer.token_to_id("▁b") or tokenizer.token_to_id("Ġb")
    request = Request(text="pick plan", raw=True, allowed_token_ids=[space_b], max_tokens=2)
    by_ids = attrs.evolve(request, text=None, token_ids=tokenizer.encode("pick plan</s>").ids)
    answer, stopped = attrs.evolve(request, raw=None), attrs.evolve(request, stop=" b")
    texts = [result.text for result in engine.generate([request, by_ids, answer, stopped])]
    assert texts == [" b b", " b b", tokenizer.decode([space_b] * 2), ""]
    assert joined(list(engine.stream(request))).text == " b b"


@pytest.mark.parametrize("token", ["</s>", "<|im_end|>"])
def test_the_eos_of_the_configs_and_that_of_the_tokenizer_both_stop(both, token):
    engine, tokenizer = both
    [result] = engine.generate([Request(text="a", allowed_token_ids=[tokenizer.token_to_id(token)], max_tokens=5)])
    assert (result.finish_reason, len(result.token_ids), result.text) == ("stop", 1, "")


@example(text="='é", cut=6)
@example(text="==é'", cut=6)
@given(text=TEXTS.filter(bool), cut=st.integers(1, 40))
def test_prompt_and_output_make_the_text_wherever_they_meet(both, text, cut):
    engine, tokenizer = both
    token_ids, decode = (
        tokenizer.encode(f"a{text} != b").ids,
        PROCESSORS[engine].model.vocabulary.decode,
    )
    stream, shown = Detokenizer(decode, (), prompt_context(plan(engine, token_ids=token_ids[:cut]), decode)), ""
    for token_id in token_ids[cut:]:
        stream.add(token_id, may_stop=True)
        shown += stream.take(last=False)
    # A character that the prompt only begins belongs to the output.
    prefixes = (tokenizer.decode(token_ids[:end]) for end in range(cut, 0, -1))
    said = next(prefix for prefix in prefixes if "\ufffd" not in prefix)
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        said = tokenizer.decode(token_ids[:cut]).rstrip("\ufffd")
    assert said + shown + stream.take(last=True) == f"a{text} != b"


def logprobs_of(engine, token_ids, form, stop=None):
    """The text, and each field of the logprobs, that a client gathers if the model writes these tokens."""
    request, vocabulary = plan(engine, text="a", stop=stop), PROCESSORS[engine].model.vocabulary
    stream, writer = Detokenizer(vocabulary.decode, request.sampling.stop), LogprobsWriter(request, vocabulary)
    text, fields = "", {}
    for number, token_id in enumerate(token_ids, start=1):
        last = stream.add(token_id, may_stop=True) or number == len(token_ids)
        step = [{"token_id": token_id, "logprob": -1.0, "rank": 1}] * 2
        chunk = Result(id="", text=stream.take(last=last), logprobs=[step], finish_reason="stop" if last else None)
        text += chunk.text
        for name, values in getattr(writer, form)(chunk).items():
            fields.setdefault(name, []).extend(values)
        assert text.startswith("".join(fields.get("tokens", ())))  # logprobs never run ahead of the text
        if last:
            break
    return text, fields


def test_offsets_count_characters(both):
    engine, tokenizer = both
    text, fields = logprobs_of(engine, tokenizer.encode("Hi 🙂 世界 b", add_special_tokens=False).ids, "for_completion")
    assert (text, fields["tokens"][-1], fields["text_offset"][-1]) == ("Hi 🙂 世界 b", " b", 7)


@example(first="", second=" 🙂", stop="🙂")
@given(first=TEXTS, second=TEXTS, stop=st.none() | st.text("ab 世🙂", min_size=1, max_size=2))
def test_logprobs_spell_exactly_the_text(both, first, second, stop):
    engine, tokenizer = both
    token_ids = tokenizer.encode(f"{first}<s>{second}", add_special_tokens=False).ids
    text, fields = logprobs_of(engine, token_ids, "for_completion", stop)
    whole = tokenizer.decode(token_ids)
    assert text == (whole.partition(stop)[0] if stop else whole) == "".join(fields["tokens"])
    assert all(text.startswith(x, at) for x, at in zip(fields["tokens"], fields["text_offset"], strict=True))
    assert [list(best) for best in fields["top_logprobs"]] == [[token] for token in fields["tokens"]]
    _, fields = logprobs_of(engine, token_ids, "for_chat", stop)
    assert bytes(byte for step in fields["content"] for byte in step["bytes"]).decode() == text
