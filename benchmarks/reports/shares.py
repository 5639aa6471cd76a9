"""How long a request that is not streamed takes beside streaming clients, and what it costs their playback.

Each model gets a real server on loopback. Every streaming client sends its next request as soon as the last has ended.
"""

import argparse
import contextlib
import http.client
import json
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.helpers.server import running_server
from benchmarks.helpers.tables import print_table
from benchmarks.reports.playback import CONFIGS, Player

BYTES_PER_S = 2 * 24_000
STAGGER_S = 0.3  # between the clients' first requests


class Ask(NamedTuple):
    """A request to the server."""

    path: str
    body: dict


class Case(NamedTuple):
    """A server, what its clients stream, and the request that is timed beside them."""

    runner: str
    overrides: list[str]
    clients: list[int]
    stream: Ask
    label: str
    timed: Ask


def speech(text: str, *, stream: bool, **fields: object) -> Ask:
    return Ask("/v1/audio/speech", {"input": text, "response_format": "pcm", "seed": 1, "stream": stream, **fields})


CASES = {
    "demo": Case(
        runner="ar_mtp",
        overrides=[],
        clients=[6],
        stream=speech("The rain fell all day long.", stream=True),
        label="a sentence",
        timed=speech("The baker opened his shop before the sun came up.", stream=False),
    ),
    "half-int4": Case(
        runner="ar_mtp",
        overrides=[*CONFIGS["half-int4"], "request.ignore_eos=true"],
        clients=[1, 2, 6],
        stream=speech("The rain fell all day long.", stream=True, max_new_tokens=25),
        label="a sentence",
        timed=speech("The baker opened his shop early.", stream=False, max_new_tokens=30),
    ),
    "SmolLM2-135M": Case(
        runner="ar",
        overrides=["scheduler.max_batch=4"],
        clients=[6],
        stream=Ask("/v1/completions", {"prompt": "Once", "max_tokens": 20, "ignore_eos": True, "stream": True}),
        label="17 embeddings",
        timed=Ask("/v1/embeddings", {"input": [f"Line {n} says that the rain fell all day long." for n in range(17)]}),
    ),
}


def play(port: int, ask: Ask) -> Player:
    """Reads a response to its end, as if it were audio."""
    player = Player()
    started = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", ask.path, json.dumps(ask.body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(response.read().decode())
        while piece := response.read1(2**20):
            player.take(time.perf_counter() - started, len(piece) / BYTES_PER_S)
    return player


@contextlib.contextmanager
def streaming(port: int, ask: Ask, num_clients: int) -> Iterator[list[Player]]:
    """Clients stream until the block ends. The list gets each of their responses that has ended since it began."""
    players: list[Player] = []
    stopping = threading.Event()

    def client() -> None:
        while not stopping.is_set():
            players.append(play(port, ask))

    with ThreadPoolExecutor(num_clients) as pool:
        try:
            clients = []
            for _ in range(num_clients):
                clients.append(pool.submit(client))
                time.sleep(STAGGER_S)
            players.clear()
            yield players
        finally:
            stopping.set()
    for finished in clients:
        finished.result()


def median_time_s(port: int, ask: Ask, least_s: float) -> float:
    """Repeats the request until `least_s` have passed."""
    times: list[float] = []
    while sum(times) < least_s:
        times.append(play(port, ask).last_audio_s)
    return statistics.median(times)


def underruns(players: list[Player]) -> str:
    return f"{sum(player.underruns > 0 for player in players)} of {len(players)}"


def measure(name: str, overrides: list[str], least_s: float) -> Iterator[tuple[object, ...]]:
    case = CASES[name]
    with running_server(case.runner, [*case.overrides, "cache.prefix=false", *overrides]) as (port, _):
        play(port, case.stream)
        alone_s = median_time_s(port, case.timed, least_s / 2)
        for num_clients in case.clients:
            with streaming(port, case.stream, num_clients) as beside:
                beside_s = median_time_s(port, case.timed, least_s)
            playback = "", "", ""
            if case.runner == "ar_mtp":
                with streaming(port, case.stream, num_clients) as undisturbed:
                    time.sleep(least_s)
                rtf = statistics.median(player.rtf for player in undisturbed)
                playback = f"{rtf:.2f}", underruns(undisturbed), underruns(beside)
            times = f"{alone_s:.2f} s", f"{beside_s:.2f} s", f"{beside_s / alone_s:.1f}"
            yield name, num_clients, case.label, *times, *playback


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every server")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=5, help="the least time for each measurement")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped too
    headings = "model", "streams", "request", "alone", "beside them", "ratio", "streams' RTF", "underruns", "with it"
    print_table(headings, (row for name in args.only for row in measure(name, args.overrides, args.seconds)))


if __name__ == "__main__":
    main()
