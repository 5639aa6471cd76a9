"""A batch job's rows, spread over Ray actors. Only the job's own process writes to the result folder."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from omnirun.engine.frontend.engine import new_call
from omnirun.engine.frontend.narration import Progress
from omnirun.errors import ConfigError
from omnirun.request.request import Request
from omnirun.request.result import Result, pack, unpack
from omnirun.tasks.cluster import Recipe
from omnirun.tasks.metrics import engine_facts

logger = logging.getLogger(__name__)

_DEATHS = RayActorError, OutOfMemoryError
_ATTEMPTS = 3
_GAVE_UP = f"{_ATTEMPTS} workers died while they held this request. The same command tries it again."


class _Actor:
    def start(self, recipe: Recipe, probe: Request | None) -> dict[str, Any]:
        self._assembly = recipe.assemble(probe)
        self._call = new_call(self._assembly.engine, "segments")
        return self.facts()

    def facts(self) -> dict[str, Any]:
        return engine_facts(self._assembly)

    def exchange(self, tasks: list[tuple[int, Request, Progress]]) -> list[bytes]:
        """Returns once there is a result. The engine goes on meanwhile."""
        for task in tasks:
            self._call.add(*task)
        results = [self._call.get(in_background=True)]
        while result := self._call.poll():
            results.append(result)
        if self._assembly.root.failure:  # it would fail row after row, faster than a sound worker takes them
            ray.actor.exit_actor()
        return [*map(pack, results)]


@attrs.define
class _Task:
    request: Request
    progress: Progress
    deaths: int = 0

    @property
    def runs_alone(self) -> bool:
        """In its last attempt, so that no row is blamed for another's fault."""
        return self.deaths == _ATTEMPTS - 1


@attrs.define(eq=False)
class _Worker:
    actor: Any
    awaited: Any  # the call that it is answering, if any
    started: bool = False
    tasks: dict[int, _Task] = attrs.Factory(dict)
    unsent: list[int] = attrs.Factory(list)

    def has_room(self, window: int) -> bool:
        return self.started and len(self.tasks) < window and not any(x.runs_alone for x in self.tasks.values())


class Workers:
    def __init__(
        self, recipe: Recipe, options: dict[str, Any], count: int, max_batch: int, probe: Request | None
    ) -> None:
        self._arguments, self._facts = (recipe, probe), dict[str, Any]()
        self._actor_class: Any = ray.remote(**options)(_Actor)
        self._window = 2 * max_batch  # so that a batch stays full while its results travel
        self._workers = [self._new_worker() for _ in range(count)]
        self._orphans: deque[tuple[int, _Task]] = deque()
        self._deaths = self._deaths_in_a_row = 0
        self._running = False
        while not all(worker.started for worker in self._workers):
            self._collect()
        self._running = True

    def run(self, jobs: Iterable[tuple[Request, Progress]]) -> Iterator[Result]:
        """As `generate_by_segment`."""
        source = ((index, _Task(*job)) for index, job in enumerate(jobs))
        while True:
            yield from self._deal(source)
            if any(x.started for x in self._workers) and not any(x.tasks for x in self._workers):
                return
            yield from self._collect()

    def facts(self) -> dict[str, Any]:
        """One worker's, with the counts of all that are alive."""
        counts: dict[str, int] = {"workers_lost": self._deaths}
        for worker in self._workers:
            if not worker.started:
                continue
            try:
                self._facts = ray.get(worker.actor.facts.remote())
            except _DEATHS:
                continue
            counts |= {name: counts.get(name, 0) + count for name, count in self._facts["counts"].items()}
        return self._facts | {"counts": counts}

    def _new_worker(self) -> _Worker:
        actor = self._actor_class.remote()
        return _Worker(actor, actor.start.remote(*self._arguments))

    def _deal(self, source: Iterator[tuple[int, _Task]]) -> Iterator[Result]:
        """Yields the errors of tasks that are given up."""
        while ready := [worker for worker in self._workers if worker.has_room(self._window)]:
            worker = min(ready, key=lambda worker: len(worker.tasks))
            if self._orphans and self._orphans[0][1].runs_alone and worker.tasks:
                break
            if (numbered := self._orphans.popleft() if self._orphans else next(source, None)) is None:
                break
            index, task = numbered
            if task.deaths == _ATTEMPTS:
                yield Result(id="", index=index, finish_reason="error", error=_GAVE_UP)
            else:
                worker.tasks[index] = task
                worker.unsent.append(index)
        for worker in self._workers:
            if worker.tasks and worker.awaited is None:
                tasks = [(index, worker.tasks[index].request, worker.tasks[index].progress) for index in worker.unsent]
                worker.awaited, worker.unsent = worker.actor.exchange.remote(tasks), []

    def _collect(self) -> list[Result]:
        """Waits for one worker's answer."""
        asked = {worker.awaited: worker for worker in self._workers if worker.awaited is not None}
        [done], _ = ray.wait(list(asked))
        (worker := asked[done]).awaited = None
        try:
            answer = ray.get(done)
        except RayTaskError as error:
            if self._running and not worker.started:  # a replacement, while the others may be sound
                self._replace(worker)
                return []
            raise error.cause if isinstance(error.cause, ConfigError) else error from None
        except _DEATHS:
            self._replace(worker)
            return []
        if not worker.started:
            worker.started, self._facts = True, answer
            return []
        results, self._deaths_in_a_row = [*map(unpack, answer)], 0
        for result in results:
            if result.finish_reason:
                del worker.tasks[result.index]
            else:  # another worker could go on from this segment
                task = worker.tasks[result.index]
                task.request, task.progress = attrs.evolve(task.request, seed=result.seed), task.progress.after(result)
                task.deaths = 0
        return results

    def _replace(self, worker: _Worker) -> None:
        self._deaths, self._deaths_in_a_row = self._deaths + 1, self._deaths_in_a_row + 1
        if self._deaths_in_a_row > _ATTEMPTS * (len(self._workers) + 2):
            raise ConnectionError("workers keep dying without a result. They may lack memory")
        logger.warning("a worker died. Its %d requests go to others, and a new one is starting.", len(worker.tasks))
        for index, task in worker.tasks.items():
            task.deaths += index not in worker.unsent
            self._orphans.append((index, task))
        self._workers[self._workers.index(worker)] = self._new_worker()
