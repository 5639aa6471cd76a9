"""Scores the results in a job's folder.

This comes after the job has written its metrics, so a scorer's time and memory never count as the engine's, and its
failure cannot lose a result. It also makes scoring a finished folder the same work as scoring a new one.
"""

import logging
import math
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from rich.progress import Progress
from torch import Tensor

from omnirun.config.tree import removed_scorers
from omnirun.errors import ConfigError
from omnirun.jobs.disk_map import DiskMap
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.metrics import recount
from omnirun.jobs.scorers import Scorer
from omnirun.jobs.store import saved_config
from omnirun.jobs.store.folder import ResultFolder
from omnirun.jobs.store.locked_folder import ResultsChangedError
from omnirun.jobs.store.reading import read_result
from omnirun.jobs.store.stored import METRICS, RESULTS, SCORER_DIGESTS, SCRATCH, Record, has_ended, record_line
from omnirun.request.request import Request, with_defaults
from omnirun.request.result import Result
from omnirun.request.validation import validated
from omnirun.system.text_file import read_text_file

logger = logging.getLogger(__name__)

_MAX_ERRORS_SHOWN = 10  # For each scorer.
_METRICS_KEYS = "quality", "quality_items", "quality_errors"


class Scoring:
    """Brings these scorers' scores up to date, and keeps those of any other scorer that the job does not remove."""

    def __init__(self, scorers: Sequence[Scorer], folder: ResultFolder) -> None:
        self._job = folder.identity.job
        self._scorers = scorers
        self._folder = folder
        self._locked = folder.locked
        self._results_version = self._locked.version(RESULTS)
        self._records = DiskMap()  # Id of each finished item -> its record, with the scores that are valid now.
        self._num_records = 0
        self._num_unscored: Counter[str] = Counter()  # By scorer.
        self._num_kept: Counter[str] = Counter()  # The scores of each scorer that this job does not name.
        self._has_dropped_scores = False

    @property
    def _names(self) -> list[str]:
        """The scorers that the folder has after this job."""
        return [*(scorer.name for scorer in self._scorers), *self._num_kept]

    def run(self, progress: Progress) -> bool:
        """Returns whether every scorer worked on every finished item."""
        self._read_records()
        stored = self._folder.metrics() or recount(self._locked, self._folder.records())
        metrics = {key: value for key, value in stored.items() if key not in _METRICS_KEYS}
        has_same_names = list(stored.get("quality", ())) == self._names
        self._locked.make_folder(SCRATCH)
        if self._num_unscored or self._has_dropped_scores or not has_same_names:
            self._locked.write_json(METRICS, metrics, SCRATCH)  # A kill must not leave the earlier means.
            saved_config.save(self._locked, self._job.tree, SCRATCH)
            try:
                with progress:
                    for scorer in self._scorers:
                        self._score(scorer, progress)
            except KeyboardInterrupt as interrupt:
                interrupt.add_note("The results and their scores so far are kept.")
                raise
            finally:
                self._write_records()
        if self._names:
            metrics |= self._summary()
        self._locked.write_json(METRICS, metrics, SCRATCH)
        return not self._num_unscored.total()

    def _read_records(self) -> None:
        digests = {scorer.name: scorer.sha256 for scorer in self._scorers}
        removed = removed_scorers(self._job.tree)
        dropped: Counter[str] = Counter()
        for record in filter(has_ended, self._folder.records()):
            scores = record.get("quality", {})
            stored_digests = record.get(SCORER_DIGESTS, {})
            others = [name for name in scores if name not in digests]
            # A record loses its digests when its metadata changes, and its scores are then out of date.
            kept = [name for name in others if name in stored_digests and name not in removed]
            dropped.update(name for name in others if name not in kept)
            valid = [name for name, digest in digests.items() if name in scores and stored_digests.get(name) == digest]
            record["quality"] = {name: scores[name] for name in valid + kept}
            record[SCORER_DIGESTS] = {name: stored_digests[name] for name in valid + kept}
            self._records[record["id"]] = record
            self._num_records += 1
            self._num_unscored.update(digests.keys() - valid)
            self._num_kept.update(kept)
        for name, count in sorted(dropped.items()):
            reason = "it is null" if name in removed else "their items' metadata has changed"
            logger.info("Dropping %d scores of quality.%s, since %s.", count, name, reason)
        self._has_dropped_scores = bool(dropped)

    def _score(self, scorer: Scorer, progress: Progress) -> None:
        name = scorer.name
        if not self._num_unscored[name]:
            return
        bar = progress.add_task(f"Scoring {name}", total=self._num_unscored[name])
        try:
            score = scorer.build()
        except (Exception, SystemExit) as error:
            logger.error("quality.%s could not be constructed: %s", name, _described(error), exc_info=error)
            return
        num_failures = 0
        for item, record in self._unscored(name):
            try:
                result = read_result(self._folder.path, record | {"quality": {}})
                record["quality"][name] = _as_score(score(self._request(item, record, result), result))
            except ConfigError as error:  # It would be the same for every other item.
                logger.error("quality.%s: %s", name, error)
                return
            except (Exception, SystemExit) as error:
                num_failures += 1
                if num_failures <= _MAX_ERRORS_SHOWN:
                    shows_traceback = num_failures == 1 and not isinstance(error, _NoScoreError)
                    message = "quality.%s failed on item %r: %s"
                    logger.error(message, name, item.id, _described(error), exc_info=shows_traceback)
            else:
                record[SCORER_DIGESTS][name] = scorer.sha256
                self._records[item.id] = record
                self._num_unscored[name] -= 1
            progress.advance(bar)

    def _unscored(self, name: str) -> Iterator[tuple[Item, Record]]:
        for item in self._folder.identity.source.items:
            record = self._records.get(item.id) if isinstance(item.request, Request) else None
            if record and name not in record["quality"]:
                yield item, record

    def _request(self, item: Item, record: Record, result: Result) -> Request:
        """The request as it ran: with the job's defaults, the seed that was drawn, and the text of its file."""
        assert isinstance(item.request, Request)
        if self._folder.identity.digests(item).request != record.get("request_sha256"):
            raise _NoScoreError("its request, or a file that it names, has changed since it ran")
        request = with_defaults(validated(item.request), self._job.engine.request)
        text = request.text
        if request.text_file is not None:
            text = read_text_file(str(request.text_file), request.text_file_encoding)
        return attrs.evolve(request, id=item.id, seed=result.seed, text=text)

    def _write_records(self) -> None:
        if self._locked.version(RESULTS) != self._results_version:
            raise ResultsChangedError(self._locked, RESULTS)
        with self._locked.replacing(RESULTS, SCRATCH) as file:
            for stored in self._folder.records():
                record = self._records.get(stored["id"]) if has_ended(stored) else stored
                if not self._names:
                    record.pop("quality", None)
                    record.pop(SCORER_DIGESTS, None)
                file.write(record_line(record))

    def _summary(self) -> dict[str, Any]:
        """Log and return the means. A scorer that has not seen every result has none, as it may lack the bad takes."""
        counts = dict.fromkeys(self._names, 0)
        totals = dict.fromkeys(counts, 0.0)
        for record in self._folder.records():
            for name, score in record.get("quality", {}).items():
                if score is not None:
                    counts[name] += 1
                    totals[name] += score
        means: dict[str, float | None] = dict.fromkeys(counts)
        for name, count in counts.items():
            if self._num_unscored[name]:
                message = "quality.%s has no mean: %d of %d results lack a score. The same command scores them again."
                logger.error(message, name, self._num_unscored[name], self._num_records)
            elif 0 < self._num_kept[name] < self._num_records:
                message = "quality.%s has no mean: %d of %d results lack a score. Name the scorer again to score them."
                logger.warning(message, name, self._num_records - self._num_kept[name], self._num_records)
            elif count:
                means[name] = totals[name] / count
                logger.info(
                    "quality.%s is %.4g, the mean of %d of %d results.", name, means[name], count, self._num_records
                )
            else:
                logger.warning("quality.%s has no mean, since it gave no item a score.", name)
        return {"quality": means, "quality_items": counts, "quality_errors": self._num_unscored.total()}


class _NoScoreError(Exception):
    """An item gets no score, for a reason that needs no traceback."""


def _as_score(value: object) -> float | None:
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if value is None:
        return None
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise _NoScoreError(f"it returned {reprlib.repr(value)}, and a score is a finite number or None")
    return float(value)


def _described(error: BaseException) -> str:
    return str(error) if isinstance(error, _NoScoreError) else f"{type(error).__name__}: {error}"
