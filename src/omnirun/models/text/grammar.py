"""JSON schemas, regexes and tool calls, as masks over a text model's tokens.

A few characters of grammar can cost llguidance seconds, either to build or for one mask. It lets go of the GIL for
both, so they run in other threads than the steps, and a slow grammar delays only its own request.
"""

import concurrent.futures
import contextlib
import functools
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from omnirun.errors import RequestError
from omnirun.models.text.call_grammar import call_grammar
from omnirun.request.tools import ToolUse
from omnirun.system.threads import side_work

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MAX_CHARACTERS = 1_000_000
_MAX_FORCED_BYTES = 20_000  # llguidance walks through all of a fixed text at once, and tokenizes it for every mask
_MAX_MULTIPLE = 200_000  # llguidance visits every remainder of a multipleOf, and none of its own limits counts them
_MAX_BUILDS = 4  # the most grammars that are built at once, since each build can take hundreds of megabytes
# Given a free choice of white space, small models fill their whole output with it.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KEPT_GRAMMARS = 8  # how many built grammars are cached, so that requests with the same grammar share the work
_SLOW_S = 0.03  # a usual mask takes under a millisecond, and a usual build a few milliseconds
# A slow job's thread gets this niceness, which gives it a tenth of a core that the steps also want. At 19, a second's
# work would take a minute.
_NICENESS = 10


class Worker:
    """One thread, which starts with its first job and ends when this object is dropped.

    job: The latest one.
    is_demoted: Whether the thread's priority has been lowered, which cannot be undone.
    """

    def __init__(self) -> None:
        self.job: Future[object] = _finished(None)
        self.is_demoted = False
        self._thread_ids: list[int] = []
        self._executor = ThreadPoolExecutor(
            max_workers=1, thread_name_prefix="omnirun-grammar", initializer=_note_thread, initargs=(self._thread_ids,)
        )
        self._submitted_at = 0.0

    def submit(self, job: Callable[[], object]) -> None:
        self._submitted_at = time.monotonic()
        try:
            self.job = self._executor.submit(side_work()(job))
        except RuntimeError:  # executors take no work once the main thread has ended, though other threads may go on
            self.job = _finished(job())

    def demote_if_slow(self) -> None:
        """Lower the thread's priority if its job is slow, to leave the cores to the steps. Only Linux can do that."""
        if self._thread_ids and time.monotonic() - self._submitted_at >= _SLOW_S and sys.platform == "linux":
            self.is_demoted = True
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._thread_ids.pop(), _NICENESS)


class _Start(NamedTuple):
    """A built grammar before its first token, and its first mask. Requests share it, so each copies the matcher."""

    matcher: "LLMatcher"
    mask: bytes


class Matcher:
    """Follows one request's output through its grammar.

    mask: A bitmask of the tokens that may come next, or None until `compute_mask` has returned. While it is None, no
        other method may be called.
    """

    def __init__(self, start: Callable[[], _Start]) -> None:
        self.mask: bytes | None = None
        self._start = start
        self._matcher: LLMatcher | None = None

    def compute_mask(self) -> None:
        """It may take seconds, so give it to a Worker."""
        if self._matcher:
            self.mask = self._matcher.compute_bitmask()
        else:
            start = self._start()
            self._matcher = start.matcher.deep_copy()
            self.mask = start.mask

    def has_matched(self) -> bool:
        """Whether the output so far is a whole match."""
        assert self._matcher
        return not self._matcher.is_error() and self._matcher.is_accepting()

    def consume(self, token_id: int) -> bool:
        """Take the sampled token. Returns whether more can follow."""
        assert self._matcher
        if not self._matcher.consume_token(token_id) or self._matcher.is_stopped():
            return False
        self.mask = None
        return True


class Grammars:
    """Builds the grammars of one vocabulary."""

    def __init__(self, tokenizer: "Callable[[], LLTokenizer] | None", added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        build = functools.partial(_build, tokenizer, threading.Semaphore(_MAX_BUILDS))
        self._start = functools.lru_cache(_KEPT_GRAMMARS)(build)

    def compile(self, json_schema: dict[str, Any] | str | None, regex: str | None, tools: ToolUse | None = None) -> str:
        """Check the schema or the regex, and return it in llguidance's form. Raises RequestError.

        With `tools`, the grammar allows their calls as well, or nothing else if a call is required.
        """
        name = "json_schema" if regex is None else "regex"
        if tools:
            name = "the tools' parameters" if tools.required else f"{name} or the tools' parameters"
        try:
            grammar = self._with_calls(json_schema, regex, tools) if tools else _translate(json_schema, regex)
            worker = Worker()
            worker.submit(functools.partial(self._start, grammar))
            while not concurrent.futures.wait([worker.job], _SLOW_S).done:
                worker.demote_if_slow()
            worker.job.result()
        except (ValueError, RecursionError) as error:
            lines = str(error).strip().splitlines()
            error_line = next((line for line in lines if line.startswith("error:")), lines[0])
            gist = error_line.removeprefix("error: ")
            raise RequestError(f"{name} cannot be used as a grammar: {gist[:200]}") from None
        return grammar

    def matcher(self, grammar: str) -> Matcher:
        """A new matcher for a grammar that `compile` returned. It does no work until its first mask is asked for."""
        return Matcher(functools.partial(self._start, grammar))

    def _with_calls(self, json_schema: dict[str, Any] | str | None, regex: str | None, tools: ToolUse) -> str:
        _check_size(json.dumps(tools.schemas))
        arguments = {name: _translate(schema, None) for name, schema in tools.schemas.items()}
        answer = None if tools.required else _translate(json_schema, regex)
        return call_grammar(tools, arguments, answer, self._added_tokens)


def _check_size(text: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {_MAX_CHARACTERS:,}.")


def _translate(json_schema: dict[str, Any] | str | None, regex: str | None) -> str:
    from llguidance import LLMatcher

    source = json_schema if regex is None else regex
    text = source if isinstance(source, str) else json.dumps(source)
    _check_size(text)
    if regex is not None:
        return LLMatcher.grammar_from_regex(regex)
    _check_multiples(text)
    return LLMatcher.grammar_from_json_schema(json.loads(text), defaults=_JSON_STYLE)


def _check_multiples(schema: str) -> None:
    """Raise ValueError if the schema's multipleOf values would take llguidance too long.

    The cost of a value is its digits without the decimal point, except that a power of ten costs nothing. If the schema
    can apply several values to one number, their least common multiple counts.
    """
    multiples = [1]
    combines = False

    def note(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal combines
        value = fields.get("multipleOf")
        if isinstance(value, int | float) and 0 < value < math.inf:
            number = Decimal(str(value))
            exponent = int(number.normalize().as_tuple().exponent)
            decimal_places = max(-exponent, 0)
            multiples.append(int(number.scaleb(decimal_places)))
        constraints = fields.keys() & {"multipleOf", "properties", "items", "$ref", "anyOf", "oneOf"}
        # A subschema under one of these keys applies to the same value as the constraints beside it.
        subschemas = constraints & {"$ref", "anyOf", "oneOf"}
        if "allOf" in fields or (subschemas and len(constraints) > 1):
            combines = True
        return fields

    json.loads(schema, object_hook=note)
    common = 1
    for multiple in sorted(multiples):
        common = math.lcm(common, multiple) if combines else multiple
        if common > _MAX_MULTIPLE and str(common).rstrip("0") != "1":
            raise ValueError(
                f"the least common multiple of its multipleOf values, without their points, is over {_MAX_MULTIPLE:,}."
            )


def _build(tokenizer: "Callable[[], LLTokenizer] | None", builds: threading.Semaphore, grammar: str) -> _Start:
    """Build a grammar and its first mask. Raises ValueError if it is invalid or over a limit."""
    from llguidance import LLMatcher, LLParserLimits

    if tokenizer is None:
        raise ValueError("it needs the checkpoint's own tokenizer and an EOS token")
    # The default limits bound the lexer's states and the parser's work. A verbose error would print all those states.
    limits = LLParserLimits(verbose_errors=False)
    with builds:
        if _forced_bytes(tokenizer(), grammar) > _MAX_FORCED_BYTES:
            raise ValueError(f"it starts with a fixed text that is over the limit of {_MAX_FORCED_BYTES:,} bytes.")
        matcher = LLMatcher(tokenizer(), grammar, log_level=0, limits=limits)
        mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return _Start(matcher, mask)


def _forced_bytes(tokenizer: "LLTokenizer", grammar: str) -> int:
    """The length of the text that the grammar must start with, counted only to somewhere past the limit."""
    from llguidance import LLMatcher, LLParserLimits

    # Only the lexer's fuel can stop llguidance's walk through a fixed text, which uses up to four units a byte. With
    # `precompute_large_lexemes` off, nothing would stop it.
    limits = LLParserLimits(initial_lexer_fuel=5 * _MAX_FORCED_BYTES, verbose_errors=False)
    trial = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    trial.compute_bitmask()  # called first because it does the walk without holding the GIL
    return len(trial.compute_ff_bytes())


def _note_thread(thread_ids: list[int]) -> None:
    thread_ids.append(threading.get_native_id())


def _finished(result: object) -> Future[object]:
    future: Future[object] = Future()
    future.set_result(result)
    return future
