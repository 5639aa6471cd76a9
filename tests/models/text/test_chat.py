"""Chats in Python: their prompts against transformers', their tool calls, and their limits."""

import functools
import json
import re
import tracemalloc

import jsonschema
import pytest
import transformers

from omnirun import Request, read_results
from omnirun.cli.main import main
from omnirun.request.result import join, pack, unpack
from tests.helpers.support import arguments, build, copy_checkpoint, edit_json, load, submit
from tests.helpers.tiny_chat import (
    CLOCK,
    DICTATION,
    KINDS,
    PLAIN,
    QWEN,
    TOOLS,
    WEATHER,
    TinyChat,
    bare,
    in_xml,
    listed,
    tagged,
)

OSLO = '{"city": "Oslo"}'
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain in Köln?"}]
WITH_TOOLS = [kind for kind in KINDS if kind != "plain"]


@pytest.fixture(scope="module")
def chats(make_text_model):
    """Gives each kind's checkpoint and engine."""

    @functools.cache
    def make(kind):
        chat = TinyChat(make_text_model, kind)
        return chat, load("ar", chat.folder, DICTATION, mode="kernels")

    return make


def prompt_ids(engine, **fields):
    [result] = engine.generate([Request(**fields, max_tokens=0, export=["token_ids"])])
    assert result.error is None
    return result.tensors["token_ids"].tolist()


def reference_ids(tokenizer, messages, **options):
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return tokenizer.encode(text, add_special_tokens=False)


def round_trip(given_arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": given_arguments}}
    answer = {"role": "tool", "tool_call_id": "1", "content": "Wet."}
    return [*ASKED, {"role": "assistant", "content": None, "tool_calls": [call]}, answer]


def calls_of(result):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in result.tool_calls or ()]


@pytest.mark.parametrize("kind", ["qwen", "llama"])
def test_prompts_are_those_of_transformers(chats, kind):
    chat, engine = chats(kind)
    expected = functools.partial(reference_ids, chat.tokenizer)
    ours = prompt_ids(engine, messages=round_trip('{"city":"Köln"}'), tools=TOOLS)
    assert ours == expected(round_trip({"city": "Köln"}), tools=TOOLS)
    assert prompt_ids(engine, messages=ASKED, tools=TOOLS, tool_choice="none") == expected(ASKED)
    assert prompt_ids(engine, messages=[{**ASKED[1], "tool_calls": []}], tools=[]) == expected(ASKED[1:])
    variables = {"enable_thinking": False, "bos_token": "!"}
    ours = prompt_ids(engine, messages=ASKED, chat_template_kwargs=variables)
    assert ours == expected(ASKED, **variables) != expected(ASKED)
    for begun in "Yes, and", " Yes, \n", "", "Rain in Köln?":
        messages = [*ASKED, {"role": "assistant", "content": begun}]
        ours = prompt_ids(engine, messages=messages, continue_final_message=True)
        assert ours == expected(messages, continue_final_message=True)


@pytest.mark.parametrize("kept_in", ["files", "config"])
def test_the_template_named_tool_use_is_for_chats_with_tools(chats, tmp_path, kept_in):
    folder = copy_checkpoint(chats("qwen")[0].folder, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": PLAIN, "tool_use": QWEN}
    if kept_in == "files":
        tokenizer.save_pretrained(folder)
    else:
        (folder / "chat_template.jinja").unlink()
        named = [{"name": name, "template": source} for name, source in tokenizer.chat_template.items()]
        edit_json(folder / "tokenizer_config.json", chat_template=named)
    engine = load("ar", folder, "request.chat_template_kwargs={enable_thinking:false}", mode="kernels")
    for tools in None, TOOLS:
        ours = prompt_ids(engine, messages=ASKED, tools=tools, chat_template_kwargs={"other": 1})
        assert ours == reference_ids(tokenizer, ASKED, tools=tools, enable_thinking=False)


_INSIDE = '{"city": "</tool_call> \\" 雨"}'
_TAGGED = [
    (tagged("weather", OSLO), "", [("weather", OSLO)]),
    (f"See.\n{tagged('weather', _INSIDE)}\n{tagged('clock', '{}')}\n", "See.", [("weather", _INSIDE), ("clock", "{}")]),
    ('<tool_call>{"name": "clock"}</tool_call> Done. ', " Done. ", [("clock", "{}")]),
    (tagged("clock", "{}").removesuffix("</tool_call>"), "", [("clock", "{}")]),
    (f"<think>{tagged('clock', '{}')}</think>\n\n{tagged('weather', OSLO)}", ..., [("weather", OSLO)]),
    (f"<tool_call>oops</tool_call>\n{tagged('clock', '{}')}", "<tool_call>oops</tool_call>", [("clock", "{}")]),
    *((x, x, []) for x in (tagged("other", "{}"), tagged("clock", "[1]"), tagged("clock", '{"a": NaN}'))),
    *((x, x, []) for x in ('Hm <tool_call>\n{"name": "clo', " a < b <tool \n", bare("clock", "{}"), "<thi")),
]
_BARE = [
    (bare("weather", OSLO), "", [("weather", OSLO)]),
    (f"<|python_tag|>{bare('weather', OSLO)}; {bare('clock', '{}')}", "", [("weather", OSLO), ("clock", "{}")]),
    (f"Wait. <|python_tag|>{bare('clock', '{}')}", "Wait.", [("clock", "{}")]),
    ("<|python_tag|>print(1)", "print(1)", []),
    *((x, x, []) for x in (bare("Alice", "{}"), f"Like {bare('clock', '{}')}", ' {"name": "clock", ', "; {}")),
]
_XML = [
    (f"See.\n\n{in_xml('weather', city='Oslo')}\n{in_xml('clock')}", "See.", [("weather", OSLO), ("clock", "{}")]),
    ("<tool_call><function=weather><parameter=city>Oslo</parameter></function>", "", [("weather", OSLO)]),
    ("<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>", "", [("weather", OSLO)]),
    *((x, x, []) for x in (in_xml("other"), in_xml("weather", city="Oslo")[:-30], "<tool_call>clock")),
    *((x, x, []) for x in [in_xml("weather", a="1", b="2").replace("</parameter>", "", 1)]),
]
_LISTED = [
    (listed(("weather", OSLO), ("clock", "{}")), "", [("weather", OSLO), ("clock", "{}")]),
    ('Wait.[TOOL_CALLS][{"name": "clock", "arguments": {}, "id": "a"}]', "Wait.", [("clock", "{}")]),
    (listed(("other", "{}")), ' [{"name": "other", "arguments": {}}]', []),
    (bare("clock", "{}"), bare("clock", "{}"), []),
]


@pytest.mark.parametrize("kind", WITH_TOOLS)
def test_calls_leave_the_text_and_all_else_stays(chats, kind):
    chat, engine = chats(kind)
    for answer, text, calls in {"llama": _BARE, "coder": _XML, "mistral": _LISTED}.get(kind, _TAGGED):
        request = Request(messages=[chat.saying(answer)], tools=TOOLS, seed=1)
        [whole] = engine.generate([request])
        streamed = join(list(engine.stream(request)))
        expected = answer.partition("\n\n")[0] if text is ... else text
        assert (whole.text, calls_of(whole), whole.finish_reason) == (expected, calls, "stop"), answer
        assert (streamed.text, streamed.tool_calls) == (whole.text, whole.tool_calls)
        assert len({call["id"] for call in whole.tool_calls or ()}) == len(calls)


def test_arguments_in_tags_get_the_types_of_their_schema(chats):
    chat, engine = chats("coder")
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    cases = {
        "zip": ({"type": "string"}, "1234", "1234"),
        "code": ({"type": "string"}, '  "a" </parameter> b\n', '  "a" </parameter> b\n'),
        "days": ({"type": "integer"}, "3", 3),
        "wet": ({"type": "boolean"}, "True", True),
        "hours": ({"type": "array"}, "['a', None]", ["a", None]),
        "place": ({"type": "object"}, '{"at": true}', {"at": True}),
        "note": (optional, "7", "7"),
        "none": (optional, "null", None),
        "floor": ({"$ref": "#/$defs/floor"}, "2", "2"),
        "cycle": ({"$ref": "#/properties/cycle"}, "2", 2),
        "wrong": ({"type": "number"}, "1e999", "1e999"),
    }
    properties = {name: schema for name, (schema, _, _) in cases.items()}
    parameters = {"properties": properties, "$defs": {"floor": {"enum": ["1", "2"]}}}
    answer = in_xml("f", **{name: text for name, (_, text, _) in cases.items()})
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    [result] = engine.generate([Request(messages=[chat.saying(answer)], tools=tools)])
    [(_, given)] = calls_of(result)
    assert given == json.dumps({name: value for name, (_, _, value) in cases.items()})


def test_our_call_ids_go_back_to_a_template_that_takes_only_nine_characters(chats):
    chat, engine = chats("mistral")
    question = chat.saying(listed(("weather", OSLO), ("clock", "{}")))
    fields = {"messages": [question], "tools": TOOLS}
    both, one = engine.generate([Request(**fields), Request(**fields, parallel_tool_calls=False)])
    assert calls_of(one) == [("weather", OSLO)]
    replies = [{"role": "tool", "tool_call_id": call["id"], "content": "Wet."} for call in reversed(both.tool_calls)]
    messages = [question, {"role": "assistant", "tool_calls": both.tool_calls}, *replies]
    prompt = chat.tokenizer.decode(prompt_ids(engine, messages=messages, tools=TOOLS))
    first, second, *answered = re.findall(r"#([a-zA-Z0-9]{9})", prompt.partition("[TOOL_CALLS]")[2])
    assert first != second
    assert answered == [second, first]


def test_text_and_calls_are_streamed_as_they_come(chats):
    chat, engine = chats("qwen")
    answer = f"Hi {tagged('clock', '{}')} and {tagged('weather', OSLO)}"
    chunks = engine.stream(Request(messages=[chat.saying(answer)], tools=TOOLS))
    seen = [chunk.text or calls_of(chunk)[0][0] for chunk in chunks if chunk.text or chunk.tool_calls]
    assert seen == ["H", "i", "clock", " a", "n", "d", "weather"]


def test_without_parallel_calls_the_first_ends_the_answer(chats):
    chat, engine = chats("qwen")
    first = tagged("clock", "{}")
    message = chat.saying(f"{first}\n{tagged('weather', OSLO)}")
    for choice in "auto", "required":
        fields = {"messages": [message], "tools": TOOLS, "tool_choice": choice}
        both, one = engine.generate([Request(**fields), Request(**fields, parallel_tool_calls=False)])
        assert calls_of(both) == [("clock", "{}"), ("weather", OSLO)]
        assert (calls_of(one), one.text, one.token_ids) == ([("clock", "{}")], "", chat.tokenizer.encode(first))


@pytest.mark.parametrize("kind", KINDS)
def test_a_required_call_comes_from_a_model_that_writes_noise(chats, kind):
    _, engine = chats(kind)
    named = {"type": "function", "function": {"name": "weather"}}
    for choice, names in ("required", {"weather", "clock"}), (named, {"weather"}):
        fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "temperature": 5}
        results = engine.generate(Request(messages=ASKED, **fields, seed=seed) for seed in range(8))
        assert {(result.text, result.finish_reason, len(calls_of(result))) for result in results} == {("", "stop", 1)}
        calls = [calls_of(result)[0] for result in results]
        assert {name for name, _ in calls} == names
        for name, given in calls:
            schema = WEATHER["function"]["parameters"] if name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(given), schema)


@pytest.mark.parametrize("kind", ["qwen", "llama"])
def test_beside_a_schema_the_answer_is_a_call_or_matches(chats, kind):
    chat, engine = chats(kind)
    call = tagged("weather", OSLO) if kind == "qwen" else "<|python_tag|>" + bare("weather", OSLO)
    fields = {"tools": TOOLS, "json_schema": {"const": {"n": 1}}}
    called, answered = engine.generate(Request(messages=[chat.saying(x)], **fields) for x in (call, "{No"))
    assert (called.text, calls_of(called)) == ("", [("weather", OSLO)])
    assert (answered.text, answered.tool_calls) == ('{"n": 1}', None)


def test_a_template_without_tools_refuses_them(chats):
    chat, _ = chats("plain")
    large = {"type": "function", "function": {"name": "large", "description": "word " * 9000}}
    engine = load("ar", chat.folder, DICTATION, mode="kernels")
    [result] = engine.generate([Request(messages=[chat.saying(bare("clock", "{}"))], tools=[CLOCK, large])])
    assert "chat template has no tools" in result.error


def test_calls_in_an_unknown_format_are_refused_unless_they_are_forced(chats, tmp_path):
    chat, _ = chats("qwen")
    folder = copy_checkpoint(chat.folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(QWEN.replace("tool_call>", "invoke>"))
    engine = load("ar", folder, DICTATION, mode="kernels")
    fields = {"messages": [chat.saying("<f>")], "tools": [CLOCK]}
    free, forced = engine.generate([Request(**fields), Request(**fields, tool_choice="required")])
    assert "a format that omnirun cannot read" in free.error
    assert (calls_of(forced), forced.warnings) == ([("clock", "{}")], [])
    shown = engine.tokenize(Request(**fields, tool_choice="required"))
    assert engine.generate([Request(token_ids=shown)])[0].text == "<f>"


def test_a_talker_refuses_tools(speech_engine):
    [result] = speech_engine.generate([Request(text="Hi.", max_tokens=1, tools=TOOLS, tool_choice="required")])
    assert "cannot honour tools" in result.error


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "cannot set add_generation_prompt"),
        ({"tools": [{"name": "flat"}]}, "missing required field `function`"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "whether"}}}, "Did you mean 'weather'"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "x"}}}], "tool_choice": "required"}, "grammar"),
        ({"tools": [{"function": {"name": "f", "description": "word " * 9000}}]}, "characters, and the limit"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}]}, "images and video"),
        ({"messages": [{"role": "user", "content": ["Hi"]}]}, "a part of a message"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "must be a list"),
        ({"messages": [{"role": "assistant", "content": None}]}, "a role and a content"),
    ],
)
def test_a_bad_chat_fails_alone(chats, fields, cause):
    chat, engine = chats("qwen")
    bad, good = engine.generate([Request(**{"messages": ASKED} | fields), Request(messages=[chat.saying("Hi")])])
    assert (bad.error_kind, good.text) == ("request", "Hi")
    assert cause in bad.error


def turn(live, more):
    live.feed(more)
    chunks = [next(live)]
    while not (chunks[-1].segment_end or chunks[-1].finish_reason):
        chunks.append(next(live))
    return join(chunks)


@pytest.mark.parametrize("kind", ["qwen", "llama"])
@pytest.mark.parametrize("parallel", [True, False])
def test_an_open_request_reads_what_the_whole_chat_would_be(chats, kind, parallel):
    chat, engine = chats(kind)
    question = chat.saying((tagged if kind == "qwen" else bare)("weather", OSLO))
    reply = chat.saying("Wet.", "tool")
    with engine.open(Request(tools=TOOLS, parallel_tool_calls=parallel, export=["token_ids"])) as live:
        first = turn(live, Request(messages=[question]))
        second = turn(live, Request(messages=[reply]))
        assert "tools cannot change" in turn(live, Request(text="And?", tools=[CLOCK])).error
    assert (calls_of(first), second.text, second.tool_calls) == ([("weather", OSLO)], "Wet.", None)
    whole = [question, round_trip({"city": "Oslo"})[2], reply]
    fed = first.tensors["token_ids"].tolist() + second.tensors["token_ids"].tolist()
    assert fed == reference_ids(chat.tokenizer, whole, tools=TOOLS) + second.token_ids[:-1]


def test_a_chat_fills_the_room_and_other_prompts_stop_at_512(chats):
    chat, _ = chats("plain")
    engine = load(
        "ar", chat.folder, "model.max_len=1200", "cache.num_blocks=70", "request.ignore_eos=true", mode="kernels"
    )
    long, raw = engine.generate([Request(text="Hi"), Request(text="Hi", raw=True)])
    assert len(prompt_ids(engine, text="Hi")) + len(long.token_ids) == 70 * 16 + 1
    assert (len(raw.token_ids), long.finish_reason) == (512, "length")
    with engine.open() as live:
        assert [len(turn(live, "Hi").token_ids) for _ in range(2)] == [512, 512]


def test_chats_without_a_limit_fit_the_logprobs_limit_and_queue_in_little_memory(chats, tmp_path):
    folder = copy_checkpoint(chats("plain")[0].folder, tmp_path / "model")
    edit_json(folder / "config.json", max_position_embeddings=65_536)
    loop = build("ar", folder, "model.max_len=65536", "scheduler.max_batch=1", "cache.num_blocks=4096").loop
    state, _ = submit(loop, Request(text="Hi", logprobs=100))
    assert state.request.max_tokens == 40_000
    tracemalloc.start()
    states = [submit(loop, Request(text="Hi"))[0] for _ in range(200)]
    loop.step()
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert states[-1].request.max_tokens > 65_000
    assert used < 200 * 20_000  # each request's rows would take 262,144 bytes


def test_calls_are_kept_in_a_result_folder(chats, tmp_path):
    chat, engine = chats("qwen")
    fields = {"messages": [chat.saying(tagged("weather", OSLO))], "tools": TOOLS, "seed": 1}
    (tmp_path / "in.jsonl").write_text(json.dumps(fields))
    files = f"input={tmp_path / 'in.jsonl'}", f"output={tmp_path / 'out'}"
    assert main(["+runner=ar", *arguments("ar", chat.folder, DICTATION, *files, mode="kernels")]) == 0
    [result] = engine.generate([Request(**fields)])
    assert calls_of(result) == [("weather", OSLO)]
    assert read_results(tmp_path / "out")[0].tool_calls == unpack(pack(result)).tool_calls == result.tool_calls
