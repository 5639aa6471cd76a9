"""What a call leaves behind when it is dropped, aborted or overtaken by `close`."""

import asyncio
import gc
import threading
import weakref

import pytest

from omnirun import Request
from omnirun.api.engine import new_call
from omnirun.request.result import join
from tests.helpers.support import TINY_TTS, build, load, stepped, wait_for_steps


class Interrupting:
    """A field's value that calls a function while its request is being checked. It reads as "auto"."""

    def __init__(self, function):
        self.function = function

    def __fspath__(self):
        self.function()
        return "auto"


def test_an_abort_starts_no_request_of_a_call_that_is_cancelled_while_it_prepares(text_assembly):
    engine, step = stepped(text_assembly.loop)
    is_preparing, may_go_on = threading.Event(), threading.Event()

    def pause():
        is_preparing.set()
        may_go_on.wait()

    async def cancel():
        requests = [Request(id=name, token_ids=[5]) for name in "ab"]
        last = Request(token_ids=[5], stop=Interrupting(pause))
        task = asyncio.create_task(engine.agenerate([*requests, last]))
        await asyncio.to_thread(is_preparing.wait)
        engine.abort("a")
        task.cancel()
        may_go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    assert not step()


def test_an_open_request_that_has_been_read_does_not_keep_the_model(tiny_llama):
    assembly = build("ar", tiny_llama)
    loop = weakref.ref(assembly.loop)
    live = assembly.engine.open(Request(token_ids=[5], max_tokens=2))
    live.end()
    assert join(list(live)).finish_reason
    wait_for_steps()
    del assembly
    gc.collect()
    assert loop() is None
    assert list(live) == []


def test_a_text_that_is_opened_while_the_engine_closes_is_aborted():
    engine = load("ar_mtp", TINY_TTS)
    call = new_call(engine, streams=True)
    call.open(Request(split="sentence", language=Interrupting(engine.close)))
    assert call.poll().finish_reason == "abort"


def test_a_request_is_aborted_if_the_engine_closes_just_after_it_was_found_open(tiny_llama, monkeypatch):
    engine = load("ar", tiny_llama)
    call = new_call(engine, streams=False)

    def close():
        engine.close()
        gc.collect()

    monkeypatch.setattr(call.driver, "check_open", close)
    call.add(0, Request(token_ids=[5]))
    assert call.poll().finish_reason == "abort"


def test_an_abort_changes_nothing_once_a_whole_text_has_been_spoken(speech_assembly):
    engine, step = stepped(speech_assembly.loop)
    call = new_call(engine, streams=False)
    call.add(0, Request(id="text", text="One. Two.", split="sentence", temperature=0, max_tokens=2))
    assert call.poll() is None
    while step():
        pass
    engine.abort("text")
    result = call.poll()
    assert (result.finish_reason, len(result.segments)) == ("length", 2)
