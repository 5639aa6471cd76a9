"""Chat templates, against transformers' own rendering."""

import contextlib
import json

import pytest
import transformers
from jinja2.exceptions import TemplateError
from tokenizers import Tokenizer, models

from omnirun.config.schema import ModelConfig
from omnirun.errors import RequestError
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.models.text.chat_template import ChatTemplate
from omnirun.models.text.vocabulary import load_vocabulary
from tests.helpers.support import SMOLLM2, download
from tests.helpers.tiny_chat import CLOCK, CODER, LLAMA, MISTRAL, PLAIN, QWEN, bare

CHAT = [{"role": "system", "content": "Sé <brief> & 简单"}, {"role": "user", "content": "{{ 1 + 1 }}\n"}]
TEMPLATE = """\
{{ bos_token }}{% if tools is not none %}tools{% endif %}{{ strftime_now("%Y") | length }}
{% for message in messages %}
    {% if loop.index > 5 %}{% break %}{% endif %}
    {% if message.role == "tool" %}{{ raise_exception("no tools here") }}{% endif %}
    {% generation %}{{ message | tojson }} {{ message | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
"""


@pytest.mark.parametrize("kept_in", ["its own", "jinja", "config", "named"])
def test_a_template_renders_as_in_transformers(tmp_path, kept_in):
    for name in "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json":
        (tmp_path / name).write_bytes((download(SMOLLM2) / name).read_bytes())
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    if kept_in == "jinja":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    elif kept_in != "its own":
        named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": TEMPLATE}]
        config["chat_template"] = named if kept_in == "named" else TEMPLATE
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    checkpoint = find_checkpoint(ModelConfig(path=str(tmp_path)), with_weights=False)
    render = load_vocabulary(checkpoint, 49152, frozenset({2})).render_chat
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert render(CHAT) == reference.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    if kept_in != "its own":
        with pytest.raises(RequestError, match="no tools here"):
            render([{"role": "tool", "content": ""}])


ECHO = "{{ messages | tojson }}"
THREE_ROLES = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}{{ m.role }}:{{ m.content }};{% endfor %}"
)
FOUR_ROLES = THREE_ROLES.replace("'system'", "'system', 'developer'")
PARTS = "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}"
EITHER = "{% for m in messages %}{{ m.content if m.content is string else m.content | join('+', 'text') }};{% endfor %}"


def ours(source, messages, **options):
    return ChatTemplate(source, {"eos_token": "$", "bos_token": "^"})(messages, **options)


def theirs(source, messages, **options):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), eos_token="$", bos_token="^", chat_template=source
    )
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=not options, **options)


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(arguments, call_id="abcDEF123"):
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [said("user", "Rain?"), said("assistant", "", tool_calls=[call]), said("tool", "No.", tool_call_id=call_id)]


@pytest.mark.parametrize(("source", "role"), [(THREE_ROLES, "system"), (PLAIN, "system"), (FOUR_ROLES, "developer")])
def test_a_developer_message_is_a_system_message_unless_the_template_knows_its_role(source, role):
    question = said("user", "Why?")
    assert ours(source, [said("developer", "Hush."), question]) == theirs(source, [said(role, "Hush."), question])


@pytest.mark.parametrize(
    ("source", "messages", "role"),
    [
        (THREE_ROLES, [said("user", "Why?"), said("tool", "Why?")], "tool"),
        (THREE_ROLES, [said("User", "user")], "User"),
        ("{{ messages[0].content }}", [said("user", "Why?"), said("developer", "Hush.")], "system"),
        ("{{ messages[0].content }}{# tool_calls #}{{ messages[2].content }}", calling("{}"), "assistant"),
    ],
)
def test_a_message_that_the_template_drops_is_an_error(source, messages, role):
    with pytest.raises(RequestError, match=f"leaves out a message whose role is '{role}'"):
        ours(source, messages)


def test_a_system_prompt_that_the_template_drops_after_a_call_stays_in_the_last_question():
    earlier = [said("user", "Hi."), said("assistant", "Hello.")]
    question, *round_trip = calling({"city": "Oslo"})
    asked = [said("system", "Hush."), *earlier, question]
    assert "Hush." not in theirs(MISTRAL, asked + round_trip)
    answered = ours(MISTRAL, asked + round_trip)
    assert answered == theirs(MISTRAL, [*earlier, said("user", "Hush.\n\nRain?"), *round_trip])
    assert answered.startswith(theirs(MISTRAL, asked))


@pytest.mark.parametrize("source", [PLAIN, PLAIN + "{{ messages[0].tools }}", PARTS])
def test_a_template_that_shows_no_tools_gets_them_in_the_first_message(source):
    listed = f"You can call these tools:\n{json.dumps(CLOCK)}\n\nWhen?"
    assert ours(source, [said("user", "When?")], tools=[CLOCK]) == ours(source, [said("user", listed)])
    with pytest.raises(RequestError, match="has no tools"):
        ChatTemplate(source, {"eos_token": "$"}).refuse_unforced_calls()


@pytest.mark.parametrize(
    ("written", "is_read"),
    [
        ("<tool_call>{{ f | tojson }}</tool_call>", True),
        ("<tool_call>{{ f.name }}<arg_key>a</arg_key><arg_value>b</arg_value></tool_call>", True),
        ('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} }', True),
        ("<call:{{ f.name }}>{{ f.arguments | tojson }}", False),
        ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", False),
        ("<tool_call>{{ f.name }}({{ f.arguments | tojson }})</tool_call>", False),
        ('<act>[{"tool": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} }]', False),
    ],
)
def test_a_model_chooses_its_calls_only_if_they_can_be_read(written, is_read):
    calls = "{% for f in m.tool_calls | map(attribute='function') %}" + written + "{% endfor %}"
    template = ChatTemplate("{{ tools }}{% for m in messages %}{{ m.content }}" + calls + ";{% endfor %}", {})
    with contextlib.nullcontext() if is_read else pytest.raises(RequestError, match=r"cannot read.*tool_choice"):
        template.refuse_unforced_calls()


def test_a_template_may_change_a_text_and_leave_out_what_is_empty_or_past_reasoning():
    source = "{% for m in messages if m.role != 'system' %}{{ m.content.split('</think>')[-1] | upper }}{% endfor %}"
    messages = [
        said("system", " "),
        said("user", "Why?"),
        said("assistant", "<think>Hm.</think>So."),
        said("user", "Oh"),
    ]
    assert ours(source, messages) == theirs(source, messages)


def test_content_takes_the_form_that_the_template_reads():
    system = said("system", parts("Hush."))
    assert ours(PARTS, [said("system", "Hush."), said("user", "Why?")]) == "system:Hush.;user:Why?;"
    for source in PARTS, EITHER:
        messages = [system, said("user", parts("A", "B"))]
        assert ours(source, messages) == theirs(source, messages)
    for source in THREE_ROLES, PLAIN:
        assert ours(source, [said("user", parts("A", "B"))]) == theirs(source, [said("user", "A\nB")])
    begun = ours(PARTS, [said("user", "Why?"), said("assistant", "So ")], continue_final_message=True)
    in_parts = [said("user", parts("Why?")), said("assistant", parts("So "))]
    assert begun == theirs(PARTS, in_parts, continue_final_message=True)


@pytest.mark.parametrize("key", ["reasoning", "thinking", "reasoning_content"])
def test_null_keys_and_reasoning_reach_a_template_as_in_transformers(key):
    messages = [said("user", "Why?", name=None), said("assistant", "So.", tool_calls=None, **{key: "Hm."})]
    assert ours(ECHO, messages) == theirs(ECHO, messages)


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]"])
def test_a_chat_goes_on_after_a_call_whose_arguments_are_no_object(arguments):
    for source in QWEN, LLAMA, MISTRAL:
        assert ours(source, calling(arguments)) == theirs(source, calling(arguments))
    with pytest.raises(TypeError):
        theirs(CODER, calling(arguments))
    assert ours(CODER, calling(arguments)) == theirs(CODER, calling({"arguments": arguments}))


def test_a_template_that_knows_no_calls_gets_them_as_text():
    question, _, reply = calling("{}")
    meant = [question, said("assistant", bare("weather", '{"city": "Köln"}')), reply]
    assert ours(PLAIN, calling('{"city":"Köln"}')) == theirs(PLAIN, meant)


def test_the_sandbox_allows_and_refuses_what_that_of_transformers_does():
    messages = [said("user", "")]
    source = (
        "{% set ns = namespace({'a': 1}, self=2) %}{% set ns.a = dict(b=ns.self) %}{{ ns.a }}{{ dict.fromkeys('c') }}"
    )
    assert ours(source, messages) == theirs(source, messages)
    for source in "{{ namespace(_a=1) }}", "{% set ns = namespace() %}{% set ns._a = 1 %}", "{{ dict.update({}) }}":
        with pytest.raises(TemplateError):
            theirs(source, messages)
        with pytest.raises(RequestError, match="refused"):
            ours(source, messages)
