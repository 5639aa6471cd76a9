"""A thinker's tool calls and scores reach the caller, and its talker speaks only the text."""

import attrs
import numpy as np
import pytest

from omnirun import Request
from omnirun.request.result import join
from tests.helpers.support import build, copy_checkpoint, edit_json, load, prepared
from tests.helpers.tiny_chat import QWEN, TOOLS, tagged

CALL = tagged("clock", "{}")


class Dictation:
    """A logits processor under which the thinker writes the ids in `additional_information`."""

    def __call__(self, logits, token_ids, request):
        logits[request.additional_information["ids"][len(token_ids) - request.prompt.length]] += 1e4
        return logits


@pytest.fixture(scope="module")
def folder(tiny_omni, tmp_path_factory):
    folder = copy_checkpoint(tiny_omni.folder, tmp_path_factory.mktemp("tools") / "model")
    edit_json(folder / "chat_template.json", chat_template=QWEN)
    return folder


@pytest.mark.parametrize("talker", [[], ["stages.talker.model.path=bundled:demo_voice"]], ids=["its own", "another"])
def test_calls_and_stop_strings_are_not_spoken(tiny_omni, folder, talker):
    processor = f"+stages.thinker.runner.logits_processors.own._target_={__name__}.Dictation"
    engine = load("omni", folder, processor, *talker, mode="kernels")

    def saying(text):
        ids = [*tiny_omni.tokenizer.encode(text), tiny_omni.ids["im_end"]]
        fields = {"tools": TOOLS[1:], "seed": 3, "talker": {"max_tokens": 30}, "prompt_logprobs": 0}
        return Request(text="?", **fields, additional_information={"ids": ids})

    answers = "A cat. Yes.", f"A cat.\n{CALL} Yes.", f"A cat. Yes.{CALL[:-20]}", CALL
    plain, called, broken, silent = engine.generate(map(saying, answers))
    streamed = join(list(engine.stream(saying(answers[1]))))
    assert (called.text, broken.text, silent.text) == (answers[0], answers[2], "")
    assert [len(x.tool_calls or ()) for x in (plain, called, broken, silent)] == [0, 1, 0, 1]
    assert streamed.tool_calls == called.tool_calls
    assert (len(plain.audio) > 0, len(silent.audio), silent.finish_reason) == (True, 0, "stop")
    [stopped] = engine.generate([attrs.evolve(saying(f"{answers[0]} No more."), tools=None, stop=" No m")])
    for result in called, broken, streamed, stopped:
        np.testing.assert_allclose(result.audio, plain.audio, atol=1e-5, rtol=0, strict=True)

    [scored] = engine.generate([attrs.evolve(saying(""), max_tokens=0)])
    text = tiny_omni.tokenizer.apply_chat_template(
        [{"role": "user", "content": "?"}], TOOLS[1:], chat_template=QWEN, add_generation_prompt=True, tokenize=False
    )
    for result in scored, called, streamed:
        assert [entry[0]["token_id"] for entry in result.prompt_logprobs[1:]] == tiny_omni.tokenizer.encode(text)[1:]


def test_an_answer_that_is_spoken_in_one_piece_keeps_its_usual_limit(folder, tmp_path):
    folder = copy_checkpoint(folder, tmp_path / "model")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"max_position_embeddings": 512', '"max_position_embeddings": 999'))
    processor = build("omni", folder).root.input_processor
    spoken, written = (prepared(processor, Request(text="?", talker=x)) for x in (None, {"max_tokens": 0}))
    assert (spoken.max_tokens, written.max_tokens) == (512, 999 - written.prompt.length)
