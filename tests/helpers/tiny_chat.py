"""Tiny chat models with a template for each format of tool calls, and a way to dictate their answers."""

import json
import re

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

QWEN = """\
{%- if tools %}{{ '<|im_start|>system\\nCall these in <tool_call> tags:' }}
    {%- for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}{{ '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {{- '<|im_start|>user\\n<tool_response>' + message.content + '</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + message.role + '\\n' }}
        {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is false or reasoning_effort == 'none' %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
    {%- if opens_thinking %}{{ '<think>\\n' }}{% endif %}
{%- endif %}
"""
LLAMA = """\
{{- bos_token }}
{%- if tools is not none %}
    {{- '<|im_start|>system\\nTo call, say {"name": ..., "parameters": ...}. ' + tools | tojson + eos_token }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + ('ipython' if message.role == 'tool' else message.role) + '\\n\\n' }}
    {%- if 'tool_calls' in message %}
        {%- set call = message.tool_calls[0].function %}
        {{- '{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}' }}
    {%- else %}
        {{- message.content | trim }}
    {%- endif %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n\\n' }}{% endif %}
"""
CODER = """\
{%- if tools %}{{ '<|im_start|>system\\n' + tools | tojson + eos_token }}{% endif %}
{%- for message in messages if message.role in ['system', 'user', 'assistant', 'tool'] %}
    {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
        {%- for name, value in call.function.arguments | items %}
            {{- '<parameter=' + name + '>\\n' + value | string + '\\n</parameter>\\n' }}
        {%- endfor %}
        {{- '</function>\\n</tool_call>' }}
    {%- endfor %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""
MISTRAL = """\
{%- macro checked(id) %}{{ id if id | length == 9 else raise_exception('an id has nine characters') }}{% endmacro %}
{%- if tools %}{{ '[AVAILABLE_TOOLS]' + tools | tojson }}{% endif %}
{%- for message in messages if message.role != 'system' %}
    {%- if message.tool_calls is defined %}
        {{- '[TOOL_CALLS]' + message.tool_calls | map(attribute='function') | list | tojson }}
        {%- for call in message.tool_calls %}{{ '#' + checked(call.id) }}{% endfor %}
    {%- elif message.role == 'tool' %}
        {{- '[TOOL_RESULTS]#' + checked(message.tool_call_id) + message.content }}
    {%- elif message.role == 'user' and loop.last and messages[0].role == 'system' %}
        {{- 'user:' + messages[0].content + '\\n\\n' + message.content }}
    {%- else %}
        {{- message.role + ':' + message.content }}
    {%- endif %}
{%- endfor %}
"""
PLAIN = "{% for m in messages %}{{ '<|im_start|>' + m.role + ':' + m.content + eos_token }}{% endfor %}assistant:"

_TAGS = "<tool_call>", "</tool_call>", "<think>", "</think>"
# Each kind's template, its added tokens that are text, and its other special tokens.
KINDS = {
    "qwen": (QWEN, _TAGS, ()),
    "qwen with special tags": (QWEN, (), _TAGS[:2]),
    "qwen with spelled tags": (QWEN, (), ()),
    "llama": (LLAMA, (), ("<|python_tag|>",)),
    "coder": (CODER, _TAGS, ()),
    "mistral": (MISTRAL, (), ("[TOOL_CALLS]",)),
    "plain": (PLAIN, (), ()),
}
DICTATION = f"+runner.logits_processors.own._target_={__name__}.Dictation"

_CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": _CITY | {"$defs": {"city": {"enum": ["Oslo", "Köln"]}}}},
}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "The time."}}
TOOLS = [WEATHER, CLOCK]


class Dictation:
    """A logits processor under which the answer is the last list of ids in the prompt, if there is one."""

    def __call__(self, logits, token_ids, request):
        length = request.prompt.length
        prompt = "".join(map(chr, request.prompt.rows[:length, 0]))
        for script in re.findall(r"say:(\[[\d,]+\])", prompt)[-1:]:
            for token_id in json.loads(script)[len(token_ids) - length :][:1]:
                logits[token_id] += 1e4
        return logits


class TinyChat:
    """A random model whose tokenizer gives each byte its own value as an id."""

    def __init__(self, make_text_model, kind):
        template, added, special = KINDS[kind]
        tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|im_end|>", "<|im_start|>", "<|begin|>", *special])
        tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in added])
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token="<|im_end|>", bos_token="<|begin|>", chat_template=template
        )
        self.model, self.folder = make_text_model(
            vocab_size=len(self.tokenizer), eos_token_id=256, max_position_embeddings=4096
        )
        self.tokenizer.save_pretrained(self.folder)

    def saying(self, answer, role="user"):
        """A message to which the model gives this answer."""
        token_ids = self.tokenizer.encode(answer + "<|im_end|>", add_special_tokens=False)
        return {"role": role, "content": f"say:[{','.join(map(str, token_ids))}]"}


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def listed(*calls):
    return "[TOOL_CALLS] [" + ", ".join(f'{{"name": "{name}", "arguments": {given}}}' for name, given in calls) + "]"


def in_xml(name, **arguments):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def bare(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'
