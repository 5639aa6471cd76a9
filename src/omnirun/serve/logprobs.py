"""A choice's logprobs in OpenAI's two forms. Their tokens spell exactly the text that the client is sent."""

import re
from typing import Any

import attrs

from omnirun.engine.step.detokenizer import Detokenizer, prompt_context
from omnirun.models.text.vocabulary import Vocabulary
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result, TokenLogprob

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@attrs.define
class _Token:
    logprobs: list[TokenLogprob]  # its own, then the most likely tokens'
    offset: int  # in characters
    text: str  # the characters that it completes, so nothing for a control token or the first bytes of a character
    spelled: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.text)

    @property
    def unfinished(self) -> bytes:
        """Its last bytes, if they begin a character that a later token ends."""
        last = re.search(rb"[\xc0-\xff][\x80-\xbf]*\Z", self.spelled)
        return last[0] if last and not last[0].decode(errors="ignore") else b""


class LogprobsWriter:
    """A token is reported once its text has been sent. What a stop string cuts off is never reported."""

    def __init__(self, request: PreparedRequest, vocabulary: Vocabulary | None) -> None:
        self._vocabulary, self._stop_token_ids = vocabulary, request.sampling.stop_token_ids
        self._stream = None
        if vocabulary:
            self._stream = Detokenizer(vocabulary.decode, (), prompt_context(request, vocabulary.decode))
        self._waiting: list[_Token] = []
        self._decoded = 0  # characters that the tokens so far spell
        self._sent = 0  # characters that the client has

    def for_chat(self, chunk: Result) -> Json:
        steps = map(self._entries, self._ready(chunk))
        return {"content": [{**own, "top_logprobs": best} for own, *best in steps]}

    def for_completion(self, chunk: Result) -> Json:
        tokens = self._ready(chunk)
        # The best come last, so that of several tokens with the same text the most likely stays.
        ranked = [sorted(self._entries(token), key=lambda entry: entry["logprob"]) for token in tokens]
        best = [{entry["token"]: entry["logprob"] for entry in entries} for entries in ranked]
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [max(token.logprobs[0]["logprob"], _LEAST_LOGPROB) for token in tokens],
            "top_logprobs": [dict(reversed(step.items())) for step in best],
            "text_offset": [token.offset for token in tokens],
        }

    def _ready(self, chunk: Result) -> list[_Token]:
        for logprobs in chunk.logprobs or ():
            if logprobs[0]["token_id"] not in self._stop_token_ids:
                self._add(logprobs)
        self._sent = self._decoded if chunk.text is None else self._sent + len(chunk.text)
        if chunk.finish_reason:
            return self._finish()
        count = 0
        for number, token in enumerate(self._waiting, start=1):
            if token.text and token.end <= self._sent and not token.unfinished:
                count = number
        ready = self._waiting[:count]
        del self._waiting[:count]
        return ready

    def _add(self, logprobs: list[TokenLogprob]) -> None:
        token_id = logprobs[0]["token_id"]
        spelled = self._spell(token_id)
        if self._stream is None or self._vocabulary is None:
            text = spelled.decode()
        else:
            self._stream.add(token_id, may_stop=False)
            text = self._stream.take(last=False)
            if not text and not self._vocabulary.decode([token_id]):  # a control token
                spelled = b""
            elif not self._decoded and not text.startswith(" "):  # some tokenizers drop the text's first space
                spelled = spelled.removeprefix(b" ")
        self._waiting.append(_Token(logprobs, self._decoded, text, spelled))
        self._decoded += len(text)

    def _finish(self) -> list[_Token]:
        tokens, self._waiting = self._waiting, []
        if self._stream and tokens:  # the output may end inside a character
            rest = self._stream.take(last=True)
            tokens[-1].text += rest
            self._decoded += len(rest)
        if self._sent >= self._decoded:
            return tokens
        kept = [token for token in tokens if token.offset < self._sent]
        if kept:
            last = kept[-1]
            cut = last.text[self._sent - last.offset :]
            last.text = last.text.removesuffix(cut)
            last.spelled = last.spelled.removesuffix(last.unfinished).removesuffix(cut.encode())
        return kept

    def _entries(self, token: _Token) -> list[Json]:
        entries = []
        for entry in token.logprobs:
            text, spelled = token.text, token.spelled
            if entry["token_id"] != token.logprobs[0]["token_id"]:
                spelled = self._spell(entry["token_id"])
                text = spelled.decode(errors="backslashreplace")
            entries.append({"token": text, "logprob": max(entry["logprob"], _LEAST_LOGPROB), "bytes": list(spelled)})
        return entries

    def _spell(self, token_id: int) -> bytes:
        return self._vocabulary.token_bytes(token_id) if self._vocabulary else b"token_id:%d" % token_id
