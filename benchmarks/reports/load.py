"""Loads a speech server on loopback, in turns with the same clients on an engine in their own process."""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import omnirun
from benchmarks.helpers.paths import SENTENCES_FILE
from benchmarks.helpers.server import running_server
from benchmarks.helpers.tables import print_table

SENTENCES = SENTENCES_FILE.read_text().splitlines()
RATE, AUDIBLE, LEAD_S = 24_000, 0.01, 0.15
Speak = Callable[[str, int], AsyncIterator[np.ndarray]]  # a text and a seed, to pieces of audio


@dataclass
class Listener:
    """A player that starts LEAD_S after its first audio, and stalls whenever it runs dry."""

    asked: float
    samples: int = 0
    audible_s: float | None = None
    stalled_s: float = 0.0
    dry_at: float = 0.0

    def hear(self, audio: np.ndarray) -> None:
        now = time.perf_counter()
        if self.audible_s is None and np.abs(audio).max() > AUDIBLE:
            self.audible_s = now - self.asked
        self.dry_at = self.dry_at or now + LEAD_S
        self.stalled_s += max(now - self.dry_at, 0)
        self.dry_at = max(now, self.dry_at) + len(audio) / RATE
        self.samples += len(audio)


@contextlib.contextmanager
def server(overrides: list[str]) -> Iterator[tuple[Speak, Callable[[], int]]]:
    """A client of a new server, and a function that gives the server's resident megabytes."""
    with running_server("ar_mtp", overrides) as (port, process):

        async def speak(text: str, seed: int) -> AsyncIterator[np.ndarray]:
            """By hand, since an HTTP library's work would come out of the server's cores."""
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                body = json.dumps({"input": text, "seed": seed, "response_format": "pcm"}).encode()
                writer.write(
                    b"POST /v1/audio/speech HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
                    % (len(body), body)
                )
                head = await reader.readuntil(b"\r\n\r\n")
                assert head.startswith(b"HTTP/1.1 200"), head
                while size := int(await reader.readline(), 16):
                    yield np.frombuffer((await reader.readexactly(size + 2))[:-2], "<i2") / np.float32(32767)

        yield speak, lambda: int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) >> 8


async def listen(speak: Speak, number: int, leave_after_s: float | None = None) -> Listener:
    listener = Listener(time.perf_counter())
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(leave_after_s), contextlib.aclosing(speak(sentence(number), number)) as pieces:
            async for audio in pieces:
                if len(audio):
                    listener.hear(audio)
    return listener


def sentence(number: int) -> str:
    return SENTENCES[number % len(SENTENCES)]


async def crowd(speak: Speak, clients: int, each: int) -> tuple[float, list[Listener]]:
    """Audio seconds a second. A client sends its next request when the last has come."""

    async def client(first: int) -> list[Listener]:
        return [await listen(speak, number) for number in range(first, first + each)]

    started = time.perf_counter()
    listeners = [*itertools.chain(*await asyncio.gather(*(client(n * each) for n in range(clients))))]
    return sum(x.samples for x in listeners) / RATE / (time.perf_counter() - started), listeners


HEADINGS = "clients", "audio s/s", "of in-process", "first audible audio, ms: p50 (p95)", "streams that stall"


def compare(args: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    own_overrides = [override for override in args.overrides if not override.startswith("ray.")]
    with omnirun.load("ar_mtp", *own_overrides) as engine, server(args.overrides) as (served, _):

        async def direct(text: str, seed: int) -> AsyncIterator[np.ndarray]:
            async for chunk in engine.astream(omnirun.Request(text=text, seed=seed)):
                yield chunk.audio

        for speak in direct, served:
            asyncio.run(crowd(speak, 1, 1))
        for clients in args.clients:
            runs = {direct: [], served: []}
            for number in range(args.rounds):
                for speak in reversed(runs) if number % 2 else runs:
                    runs[speak].append(asyncio.run(crowd(speak, clients, max(args.requests // clients, 1))))
            share = statistics.median(a[0] / b[0] for a, b in zip(runs[served], runs[direct], strict=True))
            listeners = [listener for _, own in runs[served] for listener in own]
            waits = np.percentile([1e3 * x.audible_s for x in listeners if x.audible_s] or [np.nan], [50, 95])
            yield (
                f"{clients}, through Ray" if own_overrides != args.overrides else str(clients),
                f"{statistics.median(rate for rate, _ in runs[served]):.1f}",
                f"{share:.0%}",
                f"{waits[0]:,.0f} ({waits[1]:,.0f})",
                f"{np.mean([x.stalled_s > 0 for x in listeners]):.0%}",
            )


async def soak(args: argparse.Namespace) -> None:
    """For the demo voice, which says n bytes in n + 8 frames. One request in ten hangs up within 5 seconds."""
    rng, numbers, counts = random.Random(0), itertools.count(), {"whole": 0, "wrong": 0, "left": 0}
    with server(args.overrides) as (speak, resident_mb):
        end = time.monotonic() + 60 * args.soak

        async def client() -> None:
            while time.monotonic() < end:
                number = next(numbers)
                listener = await listen(speak, number, rng.uniform(0, 5) if number % 10 == 0 else None)
                whole = listener.samples == 1920 * (len(sentence(number).encode()) + 8)
                counts["whole" if whole else "wrong" if number % 10 else "left"] += 1

        clients = asyncio.gather(*(client() for _ in range(max(args.clients))))
        while not clients.done():
            await asyncio.wait([clients], timeout=60)
            print(counts, f"{resident_mb()} MB", flush=True)
        await clients


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--requests", type=int, default=16, help="in a round, or one for each client if that is more")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=float, metavar="MINUTES", help="instead, count lost requests and watch memory")
    args = parser.parse_intermixed_args()
    if args.soak:
        asyncio.run(soak(args))
    else:
        print_table(HEADINGS, compare(args))
