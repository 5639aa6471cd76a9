"""A real server process among clients that leave, stall or crowd it, and with an engine that breaks."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx2
import numpy as np
import pytest
import uvicorn
from uvicorn.server import ServerState
from websockets.protocol import State
from websockets.server import ServerProtocol

from omnirun.cli.main import main
from omnirun.config.schema import ServerConfig
from omnirun.parts import GumbelSampler
from omnirun.serve.speech.socket import stream_speech
from omnirun.serve.speech.socket_protocol import SocketProtocol
from tests.helpers.serving import read_until, samples, send, serve, until
from tests.helpers.support import TINY_TTS

ENDLESS = {"input": "On.", "response_format": "pcm", "max_new_tokens": 2000}
BIG = ENDLESS | {"max_new_tokens": 300, "stream": False, "speed": 0.25, "sample_rate": 48_000}
BIG_BYTES = 9_000_000  # at least; more than a socket's buffers hold
LIMITS = "scheduler.max_batch=3", "server.max_queue=9", "server.max_body_mb=1", "server.idle_timeout_s=2"
COMMON = "request.ignore_eos=true", "request.max_tokens=12"


class Breakable(GumbelSampler):
    """It fails while the file that $BROKEN names exists."""

    def __call__(self, *inputs):
        if os.path.exists(os.environ["BROKEN"]):
            raise RuntimeError("the device is gone")
        return super().__call__(*inputs)


@pytest.fixture(scope="module")
def tight():
    with serve("ar_mtp", TINY_TTS, *LIMITS, *COMMON, "scheduler.max_step_tokens=8") as served:
        yield served
        assert "Traceback" not in served.log()


def read_all(connection):
    content = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(2**16):
            content += piece
    return content


def assert_same(reply, expected):
    np.testing.assert_allclose(samples(reply.content), samples(expected.content), atol=1.1 / 32767)


def test_a_seed_gives_the_same_audio_among_strangers_and_bad_requests(tight):
    alone = tight.speak(seed=7)
    with ThreadPoolExecutor(8) as pool:
        fields = [{"seed": n, "input": "Hi. " * n} for n in range(1, 6)] + [{"voice": "x"}, {"seed": 7}]
        *others, bad, among = pool.map(lambda own: tight.speak(**own), fields)
    assert [reply.status_code for reply in (*others, bad)] == [200] * 5 + [400]
    assert_same(among, alone)


def test_500_disconnects_leave_nothing_behind(tight):
    expected, left = tight.speak(), tight.metric("responses_total", status="499")
    for round_ in range(100):
        bodies = ENDLESS, ENDLESS | {"input": "A long prompt. " * 20}, ENDLESS | {"stream": False}, ENDLESS, ENDLESS
        connections = [tight.raw(body) for body in bodies]
        if round_ % 2:
            until(lambda: tight.metric("running") + tight.metric("waiting") == 5)
        for connection in connections:
            connection.close()
        until(lambda count=left + 5 * (round_ + 1): tight.metric("responses_total", status="499") == count)
    tight.wait_until_idle()
    assert_same(tight.speak(), expected)


def test_a_full_server_and_a_large_body_are_refused_at_once(tight):
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(tight.raw(ENDLESS | {"stream": False}))
        until(lambda: tight.metric("connections") == 12)
        reply = tight.speak()
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        with pytest.raises(Exception, match="HTTP 429"):
            tight.socket()
        assert tight.http.get("/health").status_code == 200
    tight.wait_until_idle()
    for length, status in (2**20 + 1, b"413"), (1000, b"408"):  # neither body is ever sent
        with tight.raw({}, length) as connection:
            assert connection.recv(12)[9:] == status
    assert tight.http.post("/v1/audio/speech", content=(b" " * 2**16 for _ in range(17))).status_code == 413
    assert "a GET request takes no body" in tight.http.request("GET", "/v1/models", content=b" " * 2000).text


def test_starved_and_unread_streams_stall_nobody_and_time_out(tight):
    expected, left = tight.speak(), tight.metric("responses_total", status="499")
    with contextlib.ExitStack() as stack:
        starved = [stack.enter_context(tight.socket()) for _ in range(3)]
        for websocket in starved:
            send(websocket, "input.text", text="A few words and then ")
        until(lambda: tight.metric("running") == 3)
        stack.enter_context(tight.raw(ENDLESS | {"speed": 0.25, "sample_rate": 48_000}))
        assert_same(tight.speak(), expected)
        for websocket in starved:
            assert "nothing came for 2 s" in read_until(websocket, "error")[0][-1]["message"]
        tight.wait_until_idle()
        assert tight.metric("responses_total", status="499") == left + 1


@pytest.mark.extended
def test_a_silent_connection_and_an_unread_whole_response_are_dropped(tight):
    finished = tight.metric("responses_total", route="/v1/audio/speech", status="200")
    with socket.create_connection(("127.0.0.1", tight.port), 60) as silent, tight.raw(BIG) as unread:
        silent.sendall(b"POST /v1/audio/speech HTTP/1.1\r\n")
        assert len(read_all(silent)) == 0
        until(lambda: tight.metric("responses_total", route="/v1/audio/speech", status="200") > finished)
        time.sleep(4)
        assert len(read_all(unread)) < BIG_BYTES


def test_leaving_after_session_close_frees_the_request(tight):
    finished = tight.metric("requests_total")
    with tight.socket() as websocket:
        send(websocket, "session.config", max_new_tokens=2000, stream_audio=False)
        for kind, fields in ("input.text", {"text": "On."}), ("input.done", {}), ("session.close", {}):
            send(websocket, kind, **fields)
        until(lambda: tight.metric("running"))
    tight.wait_until_idle()
    assert tight.metric("requests_total") == finished


def test_pings_keep_a_socket_open(tight):
    with tight.socket() as websocket:
        for _ in range(15):
            websocket.ping().wait(120)
            time.sleep(0.25)
        send(websocket, "ping")
        assert json.loads(websocket.recv(120))["type"] == "pong"


def test_a_flood_of_messages_is_read_to_its_end_in_order(tight):
    def utterance(padding):
        with tight.socket() as websocket:
            send(websocket, "session.config", seed=1, stream_audio=True)
            for piece in "Hel", "lo.":
                for _ in range(padding):
                    send(websocket, "input.text", text="")
                    websocket.pong()
                websocket.send(json.dumps({"type": "input.text", "text": piece}) + " " * 300 * padding)
            send(websocket, "input.done")
            return samples(read_until(websocket, "session.done")[1])

    np.testing.assert_allclose(utterance(500), expected := utterance(0), atol=1.1 / 32767)
    assert len(expected) == 12 * 1920


def test_frames_past_the_rate_wait_unparsed(monkeypatch):
    now, loop, transport = 1.0, mock.Mock(), mock.Mock(**{"is_closing.return_value": False})
    monkeypatch.setattr(time, "monotonic", lambda: now)
    protocol = SocketProtocol(uvicorn.Config(mock.Mock(), log_config=None), ServerState(), {}, loop)
    protocol.transport, protocol.scope, protocol.conn = transport, {"state": {}}, ServerProtocol(state=State.OPEN)
    written = bytearray()
    transport.write = written.extend
    protocol.data_received(bytes([0x89, 0x80, 0, 0, 0, 0]) * 20_000)  # pings, each answered by two bytes
    assert 0 < len(written) < 2 * 300
    while len(written) < 2 * 20_000:
        transport.resume_reading.assert_not_called()
        delay, parse = loop.call_later.call_args.args
        assert delay >= 0.05  # the steps have that long to themselves
        now += delay
        parse()
    assert 20_000 / (now - 1) == pytest.approx(2000, rel=0.02)  # by the made-up clock
    transport.resume_reading.assert_called_once()


@pytest.mark.parametrize(
    ("message", "per_s"), [({"type": "input.text", "text": ""}, 2000), ({"type": "input.cancel"}, 100), ({}, 100)]
)
def test_a_flood_is_handled_in_bursts_with_long_rests(monkeypatch, message, per_s):
    rests = []
    inbox = [{"type": "websocket.disconnect"}] + [{"type": "websocket.receive", "text": json.dumps(message)}] * per_s

    async def receive():
        return inbox.pop()

    async def sleep(seconds):
        rests.append(seconds)

    client = mock.AsyncMock(receive=receive)
    client.app.state.service = mock.Mock(config=ServerConfig(), busy=0, draining=False)
    monkeypatch.setattr(time, "monotonic", lambda: 1 + sum(rests))
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(stream_speech(client))
    assert min(rests) >= 0.05
    assert sum(rests) == pytest.approx(1, abs=0.06)


def test_json_of_too_many_values_is_refused_unparsed(tight):
    for values in "1," * 300_001, "[[]]," * 100_001:
        content = '{"input": [' + values  # it is not even whole
        assert "limit of 300,000 values" in tight.http.post("/v1/audio/speech", content=content).text
        with tight.socket() as websocket:
            websocket.send(content)
            assert "limit of 300,000 values" in read_until(websocket, "error")[0][-1]["message"]
    assert "length <= 1000" in tight.speak(voice="abc" * 300_000).text


def test_a_new_request_outranks_the_segments_of_a_long_text(tight):
    preemptions, finished = tight.metric("preemptions_total"), tight.metric("requests_total")
    with tight.raw(ENDLESS | {"input": "Some words. " * 300}):
        until(lambda: tight.metric("running") == 3 and tight.metric("waiting"))
        assert tight.speak().status_code == 200
        assert (tight.metric("preemptions_total"), tight.metric("requests_total")) == (preemptions + 1, finished + 1)
    tight.wait_until_idle()


@pytest.mark.extended
def test_a_broken_engine_says_so_and_a_signal_drains(tmp_path, monkeypatch):
    monkeypatch.setenv("BROKEN", str(broken := tmp_path / "broken"))
    with serve("ar_mtp", TINY_TTS, *COMMON, f"runner.sampler._target_={__name__}.Breakable") as served:
        with (
            served.http.stream("POST", "/v1/audio/speech", json=ENDLESS) as plain,
            served.http.stream("POST", "/v1/audio/speech", json=ENDLESS | {"stream": True}) as events,
        ):
            broken.touch()
            with pytest.raises(httpx2.RemoteProtocolError):
                plain.read()
            assert b'"speech.audio.error"' in events.read().splitlines()[-2]
        for reply in served.http.get("/health"), served.speak():
            assert (reply.status_code, "RuntimeError" in reply.json()["error"]["message"]) == (503, True)
        broken.unlink()
        until(lambda: served.http.get("/health").status_code == 200)

        body = ENDLESS | {"max_new_tokens": 100}
        unread = served.raw(BIG)
        unread.recv(1, socket.MSG_PEEK)
        with served.http.stream("POST", "/v1/audio/speech", json=body) as reply, served.socket() as websocket:
            send(websocket, "input.text", text="Still here and ")
            read_until(websocket, "audio.start")
            served.process.send_signal(signal.SIGTERM)
            until(lambda: served.http.get("/health").status_code == 503)
            assert (served.speak().status_code, len(reply.read())) == (503, 100 * 3840)
            send(websocket, "input.done")
            assert len(read_until(websocket, "session.done")[1]) == 44 + 12 * 3840
        with unread:
            time.sleep(2)
            assert len(read_all(unread)) > BIG_BYTES
        assert served.process.wait(120) == 0


def test_a_port_in_use_is_refused_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["+runner=ar", "model.path=absent", "task=serve", f"server.port={taken.getsockname()[1]}"]) == 2
    assert "Change server.host or server.port" in capsys.readouterr().err
