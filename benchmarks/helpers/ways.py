"""The same requests through Python, the command line and the server. Each way returns the seconds that it took."""

import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import omnirun

Fields = dict[str, Any]  # of a request, or of its body on the server


def random_model(**config: object) -> list[str]:
    """The overrides for a text model with random weights, whose config differs from SmolLM2's in these keys."""
    return ["model.weights=random", *(f"++model.dims.config.{key}={value}" for key, value in config.items())]


# So small that the engine's own work is most of the time.
TINY_MODEL = random_model(
    vocab_size=300,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
)


def in_python(engine: omnirun.Engine, requests: Sequence[Fields]) -> float:
    started = time.perf_counter()
    results = engine.generate(omnirun.Request(**fields) for fields in requests)
    seconds = time.perf_counter() - started
    if failed := next((result for result in results if result.error), None):
        raise RuntimeError(failed.error)
    return seconds


def as_streams(engine: omnirun.Engine, requests: Sequence[Fields]) -> float:
    """Each in a thread of its own."""

    def read(fields: Fields) -> None:
        for chunk in engine.stream(omnirun.Request(**fields)):
            if chunk.error:
                raise RuntimeError(chunk.error)

    started = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(read, requests))
    return time.perf_counter() - started


def run_job(folder: Path, *overrides: str) -> dict[str, Any]:
    """Returns the job's metrics."""
    command = [sys.executable, "-m", "omnirun", *overrides, f"output={folder}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads((folder / "metrics.json").read_text())


def as_job(overrides: Sequence[str], requests: Sequence[Fields]) -> float:
    """From a JSON Lines file into a result folder. Start-up does not count, since it has a report of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "in.jsonl")
        path.write_text("\n".join(map(json.dumps, requests)))
        return run_job(Path(scratch, "out"), *overrides, f"input={path}")["wall_s"]


def over_http(port: int, route: str, bodies: Sequence[Fields], clients: int = 32) -> float:
    """The answers are read but not parsed, since the clients' work comes out of the server's cores."""

    def client(own: Sequence[bytes]) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for body in own:
            connection.request("POST", route, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            content = response.read()
            if response.status != 200:
                raise RuntimeError(content)
        connection.close()

    encoded = [json.dumps(body).encode() for body in bodies]
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, [encoded[first::clients] for first in range(min(clients, len(bodies)))]))
    return time.perf_counter() - started
