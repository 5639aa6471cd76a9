"""What /metrics reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from omnirun.engine.startup.assemble import Assembly
from omnirun.request.result import Result

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300


class Metrics(Collector):
    def __init__(self, assembly: Assembly, admitted: Callable[[], int]) -> None:
        self._assembly, self._admitted = assembly, admitted
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"omnirun_{name}_seconds", meaning, registry=registry, buckets=_SECONDS)

        self.responses = Counter("omnirun_responses", "499: the client left", ["route", "status"], registry=registry)
        self._finished = Counter("omnirun_requests", "Finished requests", ["finish_reason"], registry=registry)
        self._tokens = Counter("omnirun_output_tokens", "Tokens, or a talker's frames", registry=registry)
        self._audio = Counter("omnirun_audio_seconds", "Audio made", registry=registry)
        self._first_output = histogram("first_output", "From submission to the first token or audio")
        self._total = histogram("request", "From submission to the end")
        ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, chunk: Result) -> None:
        self._tokens.inc(len(chunk.token_ids))
        if chunk.audio is not None and chunk.sample_rate:
            self._audio.inc(len(chunk.audio) / chunk.sample_rate)
        if chunk.finish_reason:
            self._finished.labels(chunk.finish_reason).inc()
            for histogram, ms in (self._first_output, chunk.first_output_ms), (self._total, chunk.total_ms):
                if ms is not None:
                    histogram.observe(ms / 1e3)

    def collect(self) -> Iterator[Metric]:
        loops = [stage.loop for stage in self._assembly.stages]
        running, pools = sum(loop.scheduler.num_running for loop in loops), [loop.scheduler.pool for loop in loops]
        for name, meaning, value in (
            ("connections", "Admitted requests and open sockets", self._admitted()),
            ("running", "Requests that hold a slot", running),
            (
                "waiting",
                "Requests in the engine that hold none",
                max(sum(len(loop.requests) for loop in loops) - running, 0),
            ),
            (
                "kv_cache_usage_ratio",
                "The share of blocks that requests hold",
                max(1 - x.num_free / x.size for x in pools),
            ),
        ):
            yield GaugeMetricFamily(f"omnirun_{name}", meaning, value)
        for name, count in self._assembly.counts().items():
            yield CounterMetricFamily(f"omnirun_{name}", "As in metrics.json", count)
