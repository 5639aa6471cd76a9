"""The part of a choice in which a chat and a text completion differ. Each object follows one choice's chunks."""

from typing import Any

from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result
from omnirun.serve.service import Service
from omnirun.serve.text.echo import echo_of
from omnirun.serve.text.logprobs import LogprobsWriter
from omnirun.serve.text.reasoning import ReasoningSplitter

Json = dict[str, Any]


class ChatChoice:
    """Writes a choice's `message`, or the `delta` of each of its chunks."""

    def __init__(self, request: PreparedRequest, service: Service, *, streams: bool) -> None:
        self._streams = streams
        self._num_calls = 0
        self._logprobs = None
        if request.sampling.logprobs is not None:
            self._logprobs = LogprobsWriter(request, service.model.vocabulary)
        self._splitter = None
        if service.config.split_reasoning:
            self._splitter = ReasoningSplitter(in_reasoning=request.starts_in_reasoning)

    def fields(self, chunk: Result, audio: Json) -> Json:
        content = chunk.text or ""
        reasoning = ""
        if self._splitter:
            reasoning, content = self._splitter.feed(content, last=bool(chunk.finish_reason))
        message: Json = {"content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if audio:
            message["audio"] = {**audio, "transcript": content}

        fields: Json = {"logprobs": self._logprobs.for_chat(chunk) if self._logprobs else None}
        calls = chunk.tool_calls or []
        if self._streams:
            if calls:
                message["tool_calls"] = [{"index": n, **call} for n, call in enumerate(calls, self._num_calls)]
            fields["delta"] = message
        else:
            if calls:
                message |= {"content": content or None, "tool_calls": calls}
            fields["message"] = {"role": "assistant", **message}
        self._num_calls += len(calls)
        if self._num_calls and chunk.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields


class CompletionChoice:
    """Writes a choice's `text`, which begins with the prompt if it `echoes`."""

    def __init__(self, request: PreparedRequest, prompt_text: str | None, service: Service, *, echoes: bool) -> None:
        self._prompt = request.prompt
        self._prompt_text = prompt_text
        self._vocabulary = service.model.vocabulary
        self._owes_echo = echoes
        self._logprobs = None
        if request.sampling.logprobs is not None:
            self._logprobs = LogprobsWriter(request, self._vocabulary, echoes=echoes)

    def fields(self, chunk: Result, audio: Json) -> Json:
        text = chunk.text or ""
        echo = None
        if self._owes_echo:
            self._owes_echo = False
            echo = echo_of(self._prompt.rows[:, 0].tolist(), self._prompt_text, self._vocabulary)
            text = echo.text + text
        return {"text": text, "logprobs": self._logprobs.for_completion(chunk, echo) if self._logprobs else None}
