"""The Prometheus metrics that /metrics reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from omnirun.api.assemble import Assembly
from omnirun.request.result import Result

_BUCKETS_S = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300


class Metrics(Collector):
    """One server's metrics. `observe` counts each output chunk, and `collect` reads the engine's state at a scrape."""

    def __init__(self, assembly: Assembly, admitted: Callable[[], int]) -> None:
        self._assembly = assembly
        self._admitted = admitted
        registry = CollectorRegistry()
        self.registry = registry

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"omnirun_{name}_seconds", meaning, registry=registry, buckets=_BUCKETS_S)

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
            if chunk.first_output_ms is not None:
                self._first_output.observe(chunk.first_output_ms / 1e3)
            if chunk.total_ms is not None:
                self._total.observe(chunk.total_ms / 1e3)

    def collect(self) -> Iterator[Metric]:
        admitted = self._admitted()
        now = self._assembly.occupancy()
        yield GaugeMetricFamily("omnirun_connections", "Admitted requests and open sockets", admitted)
        yield GaugeMetricFamily("omnirun_running", "Requests that hold a slot", now.running)
        yield GaugeMetricFamily("omnirun_waiting", "Requests in the engine that hold none", now.waiting)
        yield GaugeMetricFamily("omnirun_kv_cache_usage_ratio", "The share of blocks that requests hold", now.kv_usage)
        for name, count in self._assembly.counts().items():
            yield CounterMetricFamily(f"omnirun_{name}", "As in metrics.json", count)
