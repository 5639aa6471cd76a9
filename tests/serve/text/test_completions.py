"""The text routes of a real server process, through OpenAI's client, against transformers."""

import asyncio
import base64
import json

import openai
import pydantic
import pytest
import torch
import transformers

from tests.helpers.serving import serve
from tests.helpers.support import SMOLLM2, download
from tests.helpers.text_reference import greedy_reference
from tests.helpers.tiny_chat import WEATHER

CHAT = [{"role": "user", "content": "Say hello in Chinese."}]


@pytest.fixture(scope="module")
def folder():
    return download(SMOLLM2)


@pytest.fixture(scope="module")
def client(folder):
    with serve("ar", folder, "model.max_len=256") as served:
        yield served.openai
        assert "Traceback" not in served.log()


@pytest.fixture(scope="module")
def greedy(folder):
    """A prompt's length, then transformers' text, log-probabilities and hidden states."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def run(prompt, count):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        ids = tokenizer.encode(prompt)
        tokens, hidden_states, logits = greedy_reference(model, ids, count)
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        return len(ids), text, logits[len(ids) - 1 :].log_softmax(1), hidden_states[-1]

    return run


def tensor(payload):
    return torch.frombuffer(bytearray(base64.b64decode(payload["data"])), dtype=torch.float32).view(payload["shape"])


def test_a_chat_whole_and_streamed(client, greedy):
    length, text, logprobs, hidden = greedy(CHAT, 12)
    fields = {"model": "gpt-4o", "messages": CHAT, "max_completion_tokens": 12, "temperature": 0, "logprobs": True}
    fields |= {"top_logprobs": 2, "extra_body": {"export": ["hidden"]}}
    whole = client.chat.completions.create(**fields)
    opening, *chunks, last = client.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    [choice], pieces = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert choice.message.content == "".join(piece.delta.content for piece in pieces) == text
    assert (choice.message.role, opening.choices[0].delta.role) == ("assistant", "assistant")
    assert 1 < len(pieces) <= len(logprobs)  # A chunk is one step, which has several tokens if drafts were accepted.
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
    assert whole.usage == last.usage
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (length, len(logprobs))
    for steps in choice.logprobs.content, [step for piece in pieces for step in piece.logprobs.content]:
        assert bytes(byte for step in steps for byte in step.bytes).decode(errors="replace") == text
        best = torch.tensor([[step.logprob, *(x.logprob for x in step.top_logprobs)] for step in steps])
        torch.testing.assert_close(best, logprobs.topk(2).values[: len(steps), [0, 0, 1]], atol=1e-3, rtol=0)
    for rows in tensor(choice.tensors["hidden"]), torch.cat([tensor(piece.tensors["hidden"]) for piece in pieces]):
        torch.testing.assert_close(rows, hidden, atol=1e-3, rtol=1e-3)


def test_completions_of_several_prompts(client, greedy):
    prompts = ["One, two, three,", "你好，我"]
    fields = {
        "model": "gpt-3.5-turbo-instruct",
        "prompt": prompts,
        "n": 2,
        "temperature": 0,
        "max_tokens": 5,
        "logprobs": 1,
    }
    whole, expected = client.completions.create(**fields), [greedy(prompt, 5) for prompt in prompts]
    pieces = [chunk.choices[0] for chunk in client.completions.create(**fields, stream=True)]
    assert (whole.usage.prompt_tokens, len(whole.choices)) == (sum(x[0] for x in expected), 4)
    for index, choice in enumerate(whole.choices):
        _, text, logprobs, _ = expected[index // 2]
        assert choice.text == "".join(piece.text for piece in pieces if piece.index == index) == text
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs.amax(1).tolist(), abs=1e-3)
    first = whole.choices[0]
    assert [
        first.text[at:].startswith(x) for at, x in zip(first.logprobs.text_offset, first.logprobs.tokens, strict=True)
    ] == [True] * 5
    [stopped] = client.completions.create(model="m", prompt=prompts[0], temperature=0, stop=",").choices
    assert (stopped.text, stopped.finish_reason) == (first.text.partition(",")[0], "stop")


def test_the_async_clients_helpers_gather_several_choices(client, greedy):
    class Answer(pydantic.BaseModel):
        blue: bool

    async def ask():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="unused") as own:
            fields = {"model": "m", "messages": CHAT, "tools": [], "store": False, "temperature": 1, "top_p": 0}
            async with own.chat.completions.stream(**fields, n=2, max_tokens=6, logprobs=True) as stream:
                *_, choices = [event.snapshot.choices async for event in stream if event.type == "chunk"]
            return choices, await own.chat.completions.parse(model="m", messages=CHAT, response_format=Answer)

    choices, parsed = asyncio.run(ask())
    assert [(x.message.content, len(x.logprobs.content)) for x in choices] == [(greedy(CHAT, 6)[1], 6)] * 2
    assert isinstance(parsed.choices[0].message.parsed, Answer)


def test_a_grammar_that_cannot_be_finished_is_the_clients_fault(client):
    with pytest.raises(openai.BadRequestError, match="grammar"):
        client.completions.create(model="m", prompt="Hi", extra_body={"regex": "a[^\\s\\S]"})


def test_a_json_schema(client):
    schema = {
        "type": "object",
        "properties": {"blue": {"type": "boolean"}},
        "required": ["blue"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Sky?"}]},
    ]
    [choice] = client.chat.completions.create(model="m", messages=messages, response_format=wanted).choices
    assert (choice.finish_reason, json.loads(choice.message.content)) in [("stop", {"blue": x}) for x in (True, False)]


def test_a_model_whose_template_has_no_tools_refuses_them_unless_it_must_call(client):
    fields = {"model": "m", "tools": [WEATHER], "temperature": 0}
    with pytest.raises(openai.BadRequestError, match="has no tools"):
        client.chat.completions.create(**fields, messages=CHAT, max_tokens=4)
    [choice] = client.chat.completions.create(**fields, messages=CHAT, tool_choice="required").choices
    [call] = choice.message.tool_calls
    assert (call.function.name, list(json.loads(call.function.arguments))) == ("weather", ["city"])
    messages = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Wet."}]
    assert (
        client.chat.completions.create(model="m", messages=messages, max_tokens=4, temperature=0)
        .choices[0]
        .message.content
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "function"}], "tool_choice": "required"}, "missing required field `function`"),
        ({"messages": [{"role": "user", "content": "word " * 3_000_000}]}, "has 15000005 characters"),
        ({"messages": [{"role": "user", "content": ""}] * 50_000}, "has 299999 characters"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "word " * 300}]}, "too long"),
        ({"messages": []}, "empty"),
        ({"n": 17}, "from 1 to 16"),
        ({"regex": "a" * 70_000}, "65,536 bytes"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "grammar"),
        ({"export": ["hidden.99"]}, "no hidden.99"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_refused_before_any_output(client, fields, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model="m", messages=CHAT, stream=stream, extra_body=fields)
