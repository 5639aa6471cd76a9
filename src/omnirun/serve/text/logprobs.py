"""Logprobs in OpenAI's chat and completion formats. The reported tokens spell exactly the text that the client gets."""

import re
from typing import Any

import attrs

from omnirun.models.text.detokenizer import Detokenizer, prompt_context
from omnirun.models.text.vocabulary import Vocabulary
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result, TokenLogprob
from omnirun.serve.text.echo import Echo

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@attrs.define
class _Token:
    """A sampled token, and its place in the output text."""

    logprobs: list[TokenLogprob]  # the sampled token's entry, then those of the most likely; none for a prompt's first
    offset: int  # where its text starts, in characters
    text: str  # the characters that it completes: empty for a control token, or for the first bytes of a character
    token_bytes: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.text)

    @property
    def partial_character(self) -> bytes:
        """The token's last bytes if they begin a character that a later token completes, or else no bytes."""
        last = re.search(rb"[\xc0-\xff][\x80-\xbf]*\Z", self.token_bytes)
        if last and not last[0].decode(errors="ignore"):
            return last[0]
        return b""


class LogprobsWriter:
    """Formats the logprobs of one choice, a chunk at a time.

    A token is reported once its text has been sent. Text that a stop string cuts off is never reported. From the
    first tool call on, every token is reported, since the text that is sent no longer holds all of theirs.
    """

    def __init__(self, request: PreparedRequest, vocabulary: Vocabulary | None, *, echoes: bool = False) -> None:
        """A choice that `echoes` reports its stop token too, because scorers count its tokens from the end."""
        self._vocabulary = vocabulary
        self._stop_token_ids = request.sampling.stop_token_ids
        self._echoes = echoes
        self._echoed = 0  # how many characters of the prompt come before the output
        self._has_calls = False
        self._detokenizer = None
        if vocabulary:
            self._detokenizer = Detokenizer(vocabulary.decode, (), prompt_context(request, vocabulary.decode))
        self._waiting: list[_Token] = []  # sampled, but not yet reported
        self._decoded = 0  # how many characters the tokens so far decode to
        self._sent = 0  # how many characters the client has been sent

    def for_chat(self, chunk: Result) -> Json:
        content = []
        for token in self._take_ready(chunk):
            sampled, *top = self._entries(token)
            content.append({**sampled, "top_logprobs": top})
        return {"content": content}

    def for_completion(self, chunk: Result, echo: Echo | None = None) -> Json:
        """With an `echo`, the chunk is the first, and the prompt's tokens come before its own."""
        tokens = self._prompt_tokens(chunk, echo) if echo else []
        for token in self._take_ready(chunk):
            token.offset += self._echoed
            tokens.append(token)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [_finite(token.logprobs[0]) if token.logprobs else None for token in tokens],
            "top_logprobs": [self._logprobs_by_text(token) if token.logprobs else None for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _prompt_tokens(self, chunk: Result, echo: Echo) -> list[_Token]:
        self._echoed = len(echo.text)
        tokens = []
        offset = 0
        for logprobs, text in zip(chunk.prompt_logprobs or (), echo.pieces, strict=True):
            tokens.append(_Token(logprobs or [], min(offset, self._echoed), text, b""))
            offset += len(text)
        return tokens

    def _logprobs_by_text(self, token: _Token) -> dict[str, float]:
        # Insert in ascending order, so that of several tokens with the same text the most likely one wins.
        ascending = sorted(self._entries(token), key=lambda entry: entry["logprob"])
        by_text = {entry["token"]: entry["logprob"] for entry in ascending}
        return dict(reversed(by_text.items()))

    def _take_ready(self, chunk: Result) -> list[_Token]:
        """Adds the chunk's tokens to the waiting ones, then removes and returns those that can be reported."""
        for logprobs in chunk.logprobs or ():
            if logprobs[0]["token_id"] not in self._stop_token_ids:
                self._add(logprobs)
            elif self._echoes:
                self._waiting.append(_Token(logprobs, self._decoded, "", b""))
        self._has_calls |= bool(chunk.tool_calls)
        if chunk.text is None or self._has_calls:  # without a tokenizer there is no text to wait for
            self._sent = self._decoded
        else:
            self._sent += len(chunk.text)
        if chunk.finish_reason:
            return self._finish()
        count = 0
        for number, token in enumerate(self._waiting, start=1):
            if token.text and token.end <= self._sent and not token.partial_character:
                count = number
        ready = self._waiting[:count]
        del self._waiting[:count]
        return ready

    def _add(self, logprobs: list[TokenLogprob]) -> None:
        token_id = logprobs[0]["token_id"]
        token_bytes = self._token_bytes(token_id)
        if self._detokenizer is None or self._vocabulary is None:
            text = token_bytes.decode()
        else:
            self._detokenizer.add(token_id, may_stop=False)
            text = self._detokenizer.take(last=False)
            if not text and not self._vocabulary.decode([token_id]):  # a control token
                token_bytes = b""
            elif not self._decoded and not text.startswith(" "):  # some tokenizers drop the text's first space
                token_bytes = token_bytes.removeprefix(b" ")
        self._waiting.append(_Token(logprobs, self._decoded, text, token_bytes))
        self._decoded += len(text)

    def _finish(self) -> list[_Token]:
        """Removes and returns all the waiting tokens, trimmed to the text that was sent."""
        tokens = self._waiting
        self._waiting = []
        if self._detokenizer and tokens:  # the output may end inside a character
            rest = self._detokenizer.take(last=True)
            tokens[-1].text += rest
            self._decoded += len(rest)
        if self._sent >= self._decoded:
            return tokens
        kept = [token for token in tokens if token.offset < self._sent]
        if kept:
            last = kept[-1]
            cut = last.text[self._sent - last.offset :]
            last.text = last.text.removesuffix(cut)
            last.token_bytes = last.token_bytes.removesuffix(last.partial_character).removesuffix(cut.encode())
        return kept

    def _entries(self, token: _Token) -> list[Json]:
        """Returns `token.logprobs` in OpenAI's format, in the same order."""
        sampled_id = token.logprobs[0]["token_id"]
        entries = []
        for entry in token.logprobs:
            if entry["token_id"] == sampled_id:
                token_bytes = token.token_bytes
                text = token.text
            else:
                token_bytes = self._token_bytes(entry["token_id"])
                text = token_bytes.decode(errors="backslashreplace")
            entries.append({"token": text, "logprob": _finite(entry), "bytes": list(token_bytes)})
        return entries

    def _token_bytes(self, token_id: int) -> bytes:
        return self._vocabulary.token_bytes(token_id) if self._vocabulary else b"token_id:%d" % token_id


def _finite(entry: TokenLogprob) -> float:
    return max(entry["logprob"], _LEAST_LOGPROB)
