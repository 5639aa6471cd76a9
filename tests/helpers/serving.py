"""Real server processes on loopback, and clients for them."""

import contextlib
import io
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import httpx2
import numpy as np
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from tests.helpers.support import arguments


class Served:
    def __init__(self, process, port, log, key):
        self.process, self.port, self.log, self.url = process, port, log, f"http://127.0.0.1:{port}"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx2.Limits(keepalive_expiry=1)  # never reuse a connection just as a short idle timeout drops it
        self.http = httpx2.Client(base_url=self.url, headers=self.headers, timeout=120, limits=limits, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "unused", max_retries=0)

    def speak(self, **fields):
        return self.http.post(
            "/v1/audio/speech", json={"input": "Hello.", "response_format": "pcm", "seed": 1, **fields}
        )

    def socket(self, query="", **options):
        options = {"additional_headers": self.headers, "proxy": None, **options}
        return connect(f"ws://127.0.0.1:{self.port}/v1/audio/speech/stream{query}", **options)

    def raw(self, body, length=None):
        """A connection that has asked for speech and read nothing."""
        content, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", self.port))
        head = {"Host": "127.0.0.1", "Content-Length": length or len(content), **self.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in head.items())
        connection.sendall(f"POST /v1/audio/speech HTTP/1.1\r\n{lines}\r\n".encode() + content)
        return connection

    def metric(self, name, **labels):
        samples = (
            x for family in text_string_to_metric_families(self.http.get("/metrics").text) for x in family.samples
        )
        return sum(x.value for x in samples if x.name == f"omnirun_{name}" and labels.items() <= x.labels.items())

    def wait_until_idle(self):
        until(lambda: not any(map(self.metric, ("connections", "running", "waiting", "kv_cache_usage_ratio"))))


@contextlib.contextmanager
def serve(runner, path, *extra, key=None, launcher=()):
    command = [
        sys.executable,
        "-m",
        *launcher,
        "omnirun",
        f"+runner={runner}",
        *arguments(runner, path, mode="kernels"),
        "task=serve",
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **({"OMNIRUN_API_KEY": key} if key else {})}
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name).read_text
        process = subprocess.Popen([*command, "server.port=0", *extra], env=environment, stderr=file)
        try:
            until(lambda: "Serving on" in log() or process.poll() is not None, 600)
            ready = re.search(r"Serving on http://127\.0\.0\.1:(\d+)", log())
            assert ready, log()
            served = Served(process, int(ready[1]), log, key)
            with served.http, served.openai:
                yield served
        finally:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.wait()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def samples(pcm):
    return np.frombuffer(pcm, "<i2") / 32767


def decode(content):
    """Any file's samples at 24 kHz, and its codec's name."""
    with av.open(io.BytesIO(content)) as file:
        resampler = av.AudioResampler("flt", "mono", 24_000)
        frames = [x for frame in (*file.decode(audio=0), None) for x in resampler.resample(frame)]
        return np.concatenate([frame.to_ndarray()[0] for frame in frames]), file.streams[0].codec_context.name


def sse_events(reply):
    """The data of a speech stream's events, each of which must be named by its type."""
    events = []
    for block in reply.text.split("\n\n")[:-1]:
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def send(websocket, kind, **fields):
    websocket.send(json.dumps({"type": kind, **fields}))


def read_until(websocket, kind):
    """The events up to one of this type, and the audio between them."""
    events, audio = [], b""
    while not events or events[-1]["type"] != kind:
        if isinstance(message := websocket.recv(120), bytes):
            audio += message
        else:
            events.append(json.loads(message))
    return events, audio
