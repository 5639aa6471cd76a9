"""The contents of metrics.json."""

import contextlib
import importlib.metadata
import os
import platform
import time
from array import array
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import soundfile
import torch

from omnirun.api.assemble import Assembly
from omnirun.audio.filters import QUIET
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.stored import Record
from omnirun.narrator.takes import SpokenSegment
from omnirun.request.result import Result
from omnirun.system import machine, resources
from omnirun.version import __version__


class Meter:
    """Accumulates the counts and latencies of a run's results. Its clock starts when it is constructed."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._last = self._started
        self.requests = 0
        self.errors = 0
        self.capped = 0  # Requests that reached their max_tokens, apart from those that asked for no tokens.
        self.output_tokens = 0
        self.audio_s = 0.0
        self.reused_segments = 0
        self._segments = 0
        self._first_output_ms = array("f")
        self._leading_silence_ms = array("f")

    @property
    def wall_s(self) -> float:
        return self._last - self._started

    def status(self) -> str:
        """The words beside a progress bar."""
        return f"Made {timedelta(seconds=round(self.audio_s))} of audio"

    def summary(self, capped_earlier: int = 0) -> str:
        """The words for the end of a job. `capped_earlier` counts the kept results that reached their max_tokens."""
        if self.audio_s or self.reused_segments:
            work = f"Made {self.audio_s:.1f} s of audio"
        elif self.output_tokens:
            work = f"Made {self.output_tokens} {'token' if self.output_tokens == 1 else 'tokens'}"
        else:  # The job only exported or scored its prompts.
            work = f"Ran {self.requests} {'request' if self.requests == 1 else 'requests'}"
        summary = f"{work} in {self.wall_s:.1f} s"
        if self.reused_segments:
            summary += f"; kept {self.reused_segments} of {self._segments} segments from an earlier run"
        summary += capped_words(self.capped + capped_earlier)
        if self.errors:
            summary += f"; {self.errors} of {self.requests} requests failed"
        return summary

    def add(self, result: Result, segment: SpokenSegment | None = None, *, is_first: bool = True) -> None:
        """Count a result, or the chunk of a `segment`. Only a text's first segment counts towards the latencies."""
        self._last = time.perf_counter()
        if result.finish_reason:
            self.requests += 1
        if result.finish_reason == "error":
            self.errors += 1
        if result.finish_reason == "length" and (result.token_ids or segment):
            self.capped += 1
        if segment:
            self._segments += 1
        if segment and segment.is_reused:  # An earlier run did this work.
            self.reused_segments += 1
            return
        self.output_tokens += len(result.token_ids)
        if is_first and result.first_output_ms is not None:
            self._first_output_ms.append(result.first_output_ms)
        if result.audio is not None and result.sample_rate:
            self.audio_s += len(result.audio) / result.sample_rate
            if is_first:
                audible = np.abs(result.audio) > QUIET
                if audible.any():
                    self._leading_silence_ms.append(1e3 * int(audible.argmax()) / result.sample_rate)

    def timings(self) -> dict[str, Any]:
        """The figures that differ between two runs of the same work."""
        return {
            "wall_s": self.wall_s,
            "tokens_per_s": self.output_tokens / self.wall_s if self.wall_s else None,
            "rtf": self.wall_s / self.audio_s if self.audio_s else None,
            "first_output_ms": _percentiles(self._first_output_ms),
        }

    def report(self, facts: dict[str, Any], startup_s: float) -> dict[str, Any]:
        """The contents of metrics.json. `facts` comes from `engine_facts`."""
        return {
            "requests": self.requests,
            "errors": self.errors,
            "capped": self.capped,
            "startup_s": startup_s,
            "output_tokens": self.output_tokens,
            "audio_s": self.audio_s,
            "reused_segments": self.reused_segments,
            **self.timings(),
            "leading_silence_ms": _percentiles(self._leading_silence_ms),
            **facts["counts"],
            **{name: value for name, value in facts.items() if name != "counts"},
        }


def capped_words(count: int) -> str:
    """The clause of a job's last line that counts the results that were cut off."""
    if not count:
        return ""
    return f"; {count} {'result' if count == 1 else 'results'} reached max_tokens and may be cut off"


def recount(folder: LockedFolder, records: Iterable[Record]) -> dict[str, Any]:
    """Rebuild the metrics of a job that was killed after its last record. Timings that no record holds are None."""
    meter = Meter()
    for record in records:
        fields = {name: record[name] for name in ("finish_reason", "token_ids", "first_output_ms") if name in record}
        meter.add(Result(id=record["id"], **fields))
        if "audio" in record:
            descriptor = folder.opener(record["audio"], os.O_RDONLY)
            with contextlib.suppress(soundfile.SoundFileError), soundfile.SoundFile(descriptor) as audio:
                meter.audio_s += audio.frames / audio.samplerate
    return meter.report({"counts": {}}, 0) | dict.fromkeys(("wall_s", "startup_s", "tokens_per_s", "rtf"))


def engine_facts(assembly: Assembly) -> dict[str, Any]:
    """The engine's part of metrics.json: its counters, peak memory, precision, hardware and versions."""
    backend = assembly.loop.runner.context.backend
    codec_dtype = assembly.stages[-1].codec_dtype
    dtypes = [str(stage.loop.runner.context.backend.dtype).removeprefix("torch.") for stage in assembly.stages]
    cuda = backend.device.type == "cuda"
    return {
        "counts": assembly.counts(),
        "graph_bytes": assembly.graph_bytes,
        "peak_memory_bytes": {
            "host": resources.peak_bytes(),
            "device": torch.cuda.max_memory_allocated(backend.device) if cuda else None,
        },
        "implementation": assembly.loop.runner.context.model.backbone.implementation,
        "compile": assembly.compiler.mode,
        "parts": assembly.parts,
        "dtype": dtypes[0],
        "talker_dtype": dtypes[1] if len(dtypes) > 1 else None,
        "codec_dtype": codec_dtype and str(codec_dtype).removeprefix("torch."),
        "quantize": backend.quantizer and backend.quantizer.recipe,
        "hardware": {
            "device": str(backend.device),
            "cpu": machine.processor(),
            "threads": torch.get_num_threads(),
            "gpu": torch.cuda.get_device_name(backend.device) if cuda else None,
        },
        "versions": {
            "omnirun": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in ("torch", "transformers")},
        },
    }


def _percentiles(values: Sequence[float]) -> dict[str, float | None]:
    levels = {"p50": 50, "p95": 95, "max": 100}
    return {name: float(np.percentile(values, level)) if values else None for name, level in levels.items()}
