"""Takes the tool calls out of an answer, as it is written."""

import hashlib
import re

from omnirun.models.text.call_syntax import Parsed, parse_json, parse_tags
from omnirun.request.marks import THINK_END, THINK_START, decided_length
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import ToolCall
from omnirun.request.tools import ToolUse

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;]*")  # between two calls


class ToolCallReader:
    """Divides one turn's text into calls and other text. The white space that leads up to a call belongs to it.

    From a call's opener on, text is held back until the call is whole. If it never is, the last piece releases it.
    Calls are not looked for in the reasoning with which an answer begins.
    """

    def __init__(self, request: PreparedRequest, tools: ToolUse) -> None:
        self.num_calls = 0
        self._request = request
        self._tools = tools
        self._in_reasoning = request.starts_in_reasoning
        self._at_start = True  # no text has come since the answer's start, its reasoning or its latest call
        self._held = ""
        self._text = ""
        self._calls: list[ToolCall] = []

    @property
    def is_full(self) -> bool:
        """Whether the answer has the one call that it may have."""
        return self.num_calls > 0 and not self._tools.parallel

    def feed(self, piece: str, *, last: bool) -> None:
        self._held += piece
        while self._pass_reasoning(last) if self._in_reasoning else self._pass_answer(last):
            pass

    def take(self) -> tuple[str, list[ToolCall]]:
        """The text and the calls that are new since they were last taken."""
        taken = self._text, self._calls
        self._text = ""
        self._calls = []
        return taken

    def _pass_reasoning(self, last: bool) -> bool:
        """Returns whether the reasoning has ended."""
        end = self._held.find(THINK_END)
        if end < 0:
            self._release(len(self._held) if last else decided_length(self._held, THINK_END))
            return False
        self._release(end + len(THINK_END))
        self._in_reasoning = False
        self._at_start = True
        return True

    def _pass_answer(self, last: bool) -> bool:
        """Read up to the end of the next mark or call. Returns whether there was one."""
        held = self._held
        call_format = self._tools.format
        if self._at_start:
            first = _skip(_SEPARATOR if self.num_calls else _SPACE, held, 0)
            rest = held[first:]
            if rest.startswith(THINK_START):
                self._in_reasoning = True
                return True
            if rest.startswith(call_format.opener):
                return self._pass_call(first, call_format.opener, last)
            if rest.startswith("{") and call_format.is_bare:
                return self._pass_call(first, "", last)
            may_be_mark = not last and (THINK_START.startswith(rest) or call_format.opener.startswith(rest))
            if may_be_mark or (self.num_calls and not rest):
                return False
            self._at_start = False

        start = held.find(call_format.opener)
        if start < 0:
            self._release(len(held) if last else decided_length(held, call_format.opener))
            return False
        text_length = len(held[:start].rstrip())
        self._release(text_length)
        return self._pass_call(start - text_length, call_format.opener, last)

    def _pass_call(self, start: int, opener: str, last: bool) -> bool:
        """Read the call whose opener is at `start`. Returns False if that needs more text."""
        body = start + len(opener)
        if parsed := self._parse(body, last):
            functions, end = parsed
            for function in functions if self._tools.parallel else functions[:1]:
                self._calls.append({"id": self._next_id(), "type": "function", "function": function})
                self.num_calls += 1
            self._held = self._held[end:]
            self._at_start = True
            return True
        if not last:
            return False
        self._at_start = False
        if not self._tools.format.closer:  # its opener is a control token, which is no part of any text
            self._held = self._held[:start] + self._held[body:]
        else:
            self._release(body)
        return True

    def _parse(self, body: int, last: bool) -> Parsed | None:
        """The call or the list of calls that follows `body` in the held text. None unless it is a whole one."""
        held = self._held
        tools = self._tools
        start = _skip(_SPACE, held, body)
        closer = tools.format.closer
        if not closer or held.startswith("{", start):
            parsed = parse_json(held, start, is_list=tools.format.is_list)
        elif last or closer in held:  # tags are slow to parse, and this runs for each token
            parsed = parse_tags(held, start, tools.schemas)
        else:
            return None
        if not parsed or self.is_full:
            return None
        functions, end = parsed
        if any(function["name"] not in tools.schemas for function in functions):
            return None
        if closer:
            end = _skip(_SPACE, held, end)
            rest = held[end:]
            if not (rest.startswith(closer) or (last and closer.startswith(rest))):
                return None
            end += len(closer)
        return functions, end

    def _next_id(self) -> str:
        """It follows from the request, like the rest of its output, and differs in each turn of a conversation."""
        source = b"%d %d %b" % (self._request.sampling.seed, self.num_calls, self._request.prompt.rows.tobytes())
        return f"call_{hashlib.blake2b(source, digest_size=12).hexdigest()}"

    def _release(self, length: int) -> None:
        self._text += self._held[:length]
        self._held = self._held[length:]


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
