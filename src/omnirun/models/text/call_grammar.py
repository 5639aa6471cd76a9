"""Writes the grammar of an answer that calls tools, in llguidance's Lark syntax."""

import json
from collections.abc import Mapping

from omnirun.request.tools import ToolUse


def call_grammar(
    tools: ToolUse, arguments: Mapping[str, str], answer: str | None, added_tokens: Mapping[str, int]
) -> str:
    """Join the grammars of each tool's `arguments`. An `answer`, by its own grammar, may come in place of calls."""
    call_format = tools.format

    def mark(text: str) -> str:
        # To llguidance an added token is not text, so a literal would have the model spell it in pieces.
        return f"<[{added_tokens[text]}]>" if text in added_tokens else _literal(text)

    parts = {}  # Each stays a grammar of its own, so that a schema's references keep their root.
    bodies = []
    for number, (name, grammar) in enumerate(arguments.items()):
        parts[f"arguments_{number}"] = grammar
        head = f'{{"name": {_literal(name)}, "{call_format.arguments_key}": '
        bodies.append(f'{_literal(head)} @arguments_{number} "}}"')

    opener = mark(call_format.opener)
    if call_format.is_list:
        calls = 'body (", " body)*' if tools.parallel else "body"
        start = f'{opener} " "? "[" {calls} "]"'
    elif call_format.closer:
        call = rf'{opener} "\n" body "\n" {mark(call_format.closer)}'
        start = rf'{call} ("\n" {call})*' if tools.parallel else call
    elif answer:  # only the opener tells a call from an answer in JSON
        start = f"{opener} body"
    else:  # there is one call, since the templates of this format cannot show more in a message
        start = f"{opener}? body" if call_format.opener in added_tokens else "body"
    if answer:
        parts["answer"] = answer
        start += " | @answer"

    grammars = [{"lark_grammar": f"start: {start}\nbody: {' | '.join(bodies)}"}]
    grammars += [{**json.loads(grammar)["grammars"][0], "name": name} for name, grammar in parts.items()]
    return json.dumps({"grammars": grammars})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
