"""Tools, reasoning and OpenAI's other fields on a real server process, through OpenAI's client."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnirun.serve.text.reasoning import ReasoningSplitter
from tests.helpers.serving import serve
from tests.helpers.tiny_chat import DICTATION, TOOLS, TinyChat, bare, tagged

OSLO = '{"city": "Oslo"}'


@pytest.fixture(scope="module", params=["qwen", "llama"])
def chat(request, make_text_model):
    """Only the server of the first kind splits reasoning."""
    chat = TinyChat(make_text_model, request.param)
    chat.is_qwen = request.param == "qwen"
    settings = ["server.split_reasoning=true"] if chat.is_qwen else []
    with serve("ar", chat.folder, DICTATION, "runner.steering.layers=[1]", *settings) as served:
        chat.client = served.openai
        yield chat
        assert "Traceback" not in served.log()


def ask(chat, messages, stream, **fields):
    """The choice and the usage, which the client gathers from the chunks of a stream."""
    if stream:
        options = {"stream_options": {"include_usage": True}}
        with chat.client.chat.completions.stream(model="m", messages=messages, **fields, **options) as events:
            *_, completion = [event.snapshot for event in events if event.type == "chunk"]
    else:
        completion = chat.client.chat.completions.create(model="m", messages=messages, **fields)
    return completion.choices[0], completion.usage


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_calls_round_trip(chat, stream):
    calls = [("weather", OSLO), ("clock", "{}")] if chat.is_qwen else [("weather", OSLO)]
    answer = "\n".join((tagged if chat.is_qwen else bare)(*call) for call in calls)
    question = chat.saying(answer)
    choice, _ = ask(chat, [question], stream, tools=TOOLS, logprobs=True)
    message = choice.message
    assert (choice.finish_reason, message.content) == ("tool_calls", "" if stream else None)
    assert [(x.type, x.function.name, x.function.arguments) for x in message.tool_calls] == [
        ("function", *call) for call in calls
    ]
    assert "".join(entry.token for entry in choice.logprobs.content) == answer

    replies = [{**chat.saying("Wet.", "tool"), "tool_call_id": call.id} for call in message.tool_calls]
    choice, usage = ask(chat, [question, message, *replies], stream, tools=TOOLS)
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "Wet.", None)
    as_objects = [{"function": {"name": name, "arguments": json.loads(given)}} for name, given in calls]
    whole = [question, {"role": "assistant", "tool_calls": as_objects}, *replies]
    text = chat.tokenizer.apply_chat_template(whole, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert usage.prompt_tokens == len(chat.tokenizer.encode(text))


def test_a_named_call_is_enforced_and_one_that_is_cut_short_stays_text(chat):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "clock"}}}
    choice, _ = ask(chat, [chat.saying("No.")], False, **fields)
    assert [(x.function.name, x.function.arguments) for x in choice.message.tool_calls] == [("clock", "{}")]
    choice, _ = ask(chat, [chat.saying("No.")], False, **fields, max_tokens=12)
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert '{"name": "' in choice.message.content


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_split_only_if_the_server_is_told_to(chat, stream):
    def parts(answer, *later, **fields):
        message = ask(chat, [chat.saying(answer), *later], stream, extra_body=fields)[0].message
        return message.to_dict().get("reasoning_content"), message.content

    thought = "<think>\nHm. <\n</think>\n\nYes."
    if not chat.is_qwen:
        assert parts(thought) == (None, thought)
        return
    assert parts(thought) == ("Hm. <", "Yes.")
    assert parts("Write <think>.") == (None, "Write <think>.")
    opened = {"chat_template_kwargs": {"opens_thinking": True}}
    assert parts("Hm.\n</think>\n\nYes.", **opened) == ("Hm.", "Yes.")
    assert parts("Hm.", **opened, regex="Yes") == (None, "Yes")
    assert parts("Yes.", chat_template_kwargs={"enable_thinking": False}) == (None, "Yes.")
    begun = {"role": "assistant", "content": "<think>So"}
    assert parts("me.</think>Yes.", begun, continue_final_message=True, add_generation_prompt=False) == ("me.", "Yes.")
    call = tagged("clock", "{}")
    assert parts(f"{call}</think>\n{call}", **opened, tools=TOOLS) == (call, "" if stream else None)


def test_messages_mean_over_http_what_they_mean_in_python(chat):
    answer = {"role": "assistant", "content": "So.", "reasoning": "Hm, hm.", "tool_calls": None}
    question = {"role": "user", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]}
    _, usage = ask(chat, [{"role": "developer", "content": "Hush."}, question, answer, question], False, max_tokens=1)
    joined = {"role": "user", "content": "A\nB"}
    meant = [{"role": "system", "content": "Hush."}, joined, answer, joined]
    text = chat.tokenizer.apply_chat_template(meant, add_generation_prompt=True, tokenize=False)
    assert usage.prompt_tokens == len(chat.tokenizer.encode(text))


def test_errors_have_the_codes_that_clients_match_on(chat):
    for fields, code in [
        ({"messages": [{"role": "user", "content": "a" * 5000}]}, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "a" * 50_000}]}, "context_length_exceeded"),
        ({"messages": None}, "missing_required_parameter"),
        ({"temprature": 1}, "unknown_parameter"),
        ({"temperature": "hot"}, "invalid_type"),
        ({"temperature": -1}, "invalid_value"),
    ]:
        with pytest.raises(openai.BadRequestError) as raised:
            ask(chat, [chat.saying("Hi")], False, extra_body=fields)
        assert raised.value.code == code


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "think>", "</", "\n", " ", "a"])), st.booleans())
def test_reasoning_is_split_alike_however_it_arrives(pieces, in_reasoning):
    text = "".join(pieces)
    splitter = ReasoningSplitter(in_reasoning=in_reasoning)
    parts = [*(splitter.feed(letter, last=False) for letter in text), splitter.feed("", last=True)]
    whole = ReasoningSplitter(in_reasoning=in_reasoning).feed(text, last=True)
    assert tuple(map("".join, zip(*parts, strict=True))) == whole


def test_a_hint_that_the_template_does_not_read_gets_a_warning(chat):
    choice, _ = ask(chat, [chat.saying("Hi")], False, reasoning_effort="low", verbosity="low")
    ignored = [warning.partition(" was ignored")[0] for warning in choice.warnings]
    assert ignored == (["verbosity"] if chat.is_qwen else ["reasoning_effort", "verbosity"])


def test_harmless_fields_change_nothing_and_our_own_take_effect(chat):
    def answer(**fields):
        choice, _ = ask(chat, [{"role": "user", "content": "Hi"}], False, max_tokens=8, extra_body=fields)
        return choice.message.content

    harmless = {"metadata": {"a": "b"}, "service_tier": "auto", "parallel_tool_calls": False, "store": True}
    harmless |= {"prompt_cache_key": "k", "safety_identifier": "s", "reasoning_effort": "low", "priority": 3}
    assert answer(**harmless) == answer()
    assert answer(allowed_token_ids=[97, 98], bad_words=["a"]) == "b" * 8
    assert answer(json_schema={"const": 7}) == "7"
    assert answer(steer=[{"layer": 1, "vector": [1.0, -1.0] * 24, "scale": 50}]) != answer()
    for fields, cause in [
        ({"priority": -1}, "priority"),
        ({"add_generation_prompt": False}, "opposite"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"steer": [{"layer": 1, "vector": "a/path"}]}, "not a tensor"),
        ({"tools": TOOLS * 300, "tool_choice": "required"}, "65,536 bytes"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            answer(**fields)
