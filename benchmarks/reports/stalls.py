"""A healthy stream's longest gap while another client does its worst, over its longest gap when it is alone.

Each runner gets a real server on loopback. The healthy client streams one request after another, and a gap is the time
between two of its chunks. Every payload is made before the timing starts.
"""

import argparse
import base64
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from benchmarks.helpers.server import running_server

TEXT_STREAM = "/v1/completions", {"prompt": "Once", "max_tokens": 400, "ignore_eos": True, "stream": True}
SPEECH_STREAM = "/v1/audio/speech", {"input": "The rain fell all day long. " * 4, "response_format": "pcm", "seed": 1}
FLOOD_S = 1.5  # a flood is read at the server's pace, so its client leaves after this long
Case = Callable[[int], str]  # from the server's port to what the client got


def post(path: str, body: dict) -> bytes:
    content = json.dumps(body, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(content)}\r\n\r\n"
    return head.encode() + content


def ask(request: bytes, port: int) -> str:
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(request)
        return connection.makefile("rb").read()[9:12].decode()


def frame(opcode: int, payload: bytes = b"") -> bytes:
    """A short WebSocket frame, under a mask of zeros."""
    return bytes([0x80 | opcode, 0x80 | len(payload), 0, 0, 0, 0]) + payload


def flood(frames: bytes, port: int) -> str:
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(
            b"GET /v1/audio/speech/stream HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: %s\r\n\r\n" % base64.b64encode(os.urandom(16))
        )
        status = connection.recv(4096)[9:12].decode()
        deadline = time.perf_counter() + FLOOD_S
        connection.settimeout(FLOOD_S)
        with contextlib.suppress(TimeoutError):
            connection.sendall(frames)
        time.sleep(max(deadline - time.perf_counter(), 0))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")  # drops what is unsent
    return status


def text_cases() -> dict[str, Case]:
    def completion(**fields: object) -> Case:
        return partial(ask, post("/v1/completions", {"prompt": "Hi", "max_tokens": 3, **fields}))

    def schema(**fields: object) -> Case:
        return completion(response_format={"type": "json_schema", "json_schema": {"schema": fields}})

    messages = [{"role": "user", "content": ""}] * 50_000
    return {
        "an ordinary request": completion(),
        "regex `((a{1000}){1000}){1000}`, n=4": completion(regex="((a{1000}){1000}){1000}", n=4),
        "regex `a{1000000}`": completion(regex="a{1000000}"),
        "regex `[ab]c{1000000}`, slow at its second token, n=4": completion(regex="[ab]c{1000000}", n=4),
        "schema pattern `^(-{1000}){1000}$`": schema(type="string", pattern="^(-{1000}){1000}$"),
        "schema `multipleOf` 999983": schema(type="integer", multipleOf=999_983),
        "`logit_bias` of 1 million": completion(logit_bias=dict.fromkeys(range(10**6), 1)),
        "`logit_bias` of 49,000, n=4": completion(logit_bias=dict.fromkeys(range(49_000), 1), n=4),
        "`stop_token_ids` of 5 million, n=16": completion(stop_token_ids=[1] * 5_000_000, n=16),
        "`stop_token_ids` of 290,000, n=4": completion(stop_token_ids=[1] * 290_000, n=4),
        "a prompt of 15 MB": completion(prompt="word " * 3_000_000),
        "50,000 messages": partial(ask, post("/v1/chat/completions", {"messages": messages})),
    }


def speech_cases() -> dict[str, Case]:
    def speech(**fields: object) -> Case:
        return partial(ask, post("/v1/audio/speech", {"input": "Hi.", "response_format": "pcm", **fields}))

    return {
        "an ordinary request": speech(),
        "a `voice` of 15 MB": speech(voice="abc" * 5_000_000),
        "`ref_audio` of 15 MB, with spaces": speech(ref_audio="ab " * 5_000_000),
        "100,000 empty `input.text`": partial(flood, frame(1, b'{"type":"input.text","text":""}') * 100_000),
        "100,000 `session.config`": partial(flood, frame(1, b'{"type":"session.config"}') * 100_000),
        "100,000 WebSocket pings": partial(flood, frame(9) * 100_000),
    }


class HealthyClient:
    def __init__(self, port: int, path: str, body: dict) -> None:
        self._gaps: list[tuple[float, float]] = []  # when each began and ended
        self._stopping = False
        self._thread = threading.Thread(target=self._stream, args=(port, post(path, body)), daemon=True)
        self._thread.start()

    def longest_gap_s(self, start: float, end: float) -> float:
        """Among those that overlap this time."""
        while not self._gaps or self._gaps[-1][1] < end:
            if not self._thread.is_alive():
                sys.exit("the healthy stream failed")
            time.sleep(0.01)
        return max(last - first for first, last in self._gaps if first < end and last > start)

    def stop(self) -> None:
        self._stopping = True
        self._thread.join(10)

    def _stream(self, port: int, request: bytes) -> None:
        """The wait for a request's first chunk counts as a gap too, so that a stall cannot hide there."""
        last = time.perf_counter()
        while not self._stopping:
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(request)
                assert connection.recv(2**20).startswith(b"HTTP/1.1 200")
                while not self._stopping and connection.recv(2**20):
                    now = time.perf_counter()
                    self._gaps.append((last, now))
                    last = now


def measure(
    runner: str, overrides: list[str], stream: tuple[str, dict], cases: dict[str, Case], quiet_s: float
) -> None:
    with running_server(runner, overrides) as (port, _):
        healthy = HealthyClient(port, *stream)
        try:
            time.sleep(1)
            start = time.perf_counter()
            usual_s = healthy.longest_gap_s(start, start + quiet_s)
            print(f"\n| beside a stream of `{runner}` | status | its time | longest gap | over the usual |")
            print(f"|---|---|---|---|---|\n| nothing | | {quiet_s:.1f} s | {usual_s * 1e3:.0f} ms | 1 |")
            for name, case in cases.items():
                start = time.perf_counter()
                status = case(port)
                took_s = time.perf_counter() - start
                gap_s = healthy.longest_gap_s(start, start + took_s + 0.3)  # freeing a request takes time too
                print(
                    f"| {name} | {status} | {took_s:.1f} s | {gap_s * 1e3:.0f} ms | {gap_s / usual_s:.1f} |", flush=True
                )
        finally:
            healthy.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both servers")
    parser.add_argument("--quiet", type=float, default=4, help="seconds in which the usual gap is measured")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped too
    measure("ar", args.overrides, TEXT_STREAM, text_cases(), args.quiet)
    measure("ar_mtp", args.overrides, SPEECH_STREAM, speech_cases(), args.quiet)


if __name__ == "__main__":
    main()
