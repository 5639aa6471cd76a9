"""Spreads a job's items over Ray actors. Only the job's own process writes to the result folder."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from omnirun.api.engine import new_call
from omnirun.errors import ConfigError
from omnirun.jobs.cluster import Recipe
from omnirun.jobs.engines import JobEngine
from omnirun.jobs.identity.origin import Dtypes, common_dtypes, dtypes_in, in_dtypes
from omnirun.jobs.job import Job
from omnirun.jobs.store.takes import SentSegment, SentTakes, Takes
from omnirun.request.request import Request
from omnirun.request.result import Result, pack, unpack

logger = logging.getLogger(__name__)

_DEATHS = RayActorError, OutOfMemoryError
_ATTEMPTS = 3
_GAVE_UP = f"{_ATTEMPTS} workers died while they held this request. The same command tries it again."


class _Actor:
    """The Ray actor, which runs one engine in a worker's process."""

    def start(self, recipe: Recipe, probe: Request | None, lenient_defaults: Request | None) -> dict[str, Any]:
        self._engine = JobEngine(recipe.assemble(probe), lenient_defaults)
        self._call = new_call(self._engine.assembly.engine, streams=False)
        self._takes: dict[int, SentTakes] = {}  # Those of each unfinished task, by its index.
        return self.facts()

    def facts(self) -> dict[str, Any]:
        return self._engine.facts()

    def exchange(self, tasks: list[tuple[int, Request, SentTakes]]) -> list[tuple[bytes, SentSegment | None]]:
        """Add the tasks, wait for a chunk, and return all that are ready. The engine keeps running between calls."""
        for index, request, takes in tasks:
            self._takes[index] = takes
            self._call.add(index, self._engine.usable(request), takes)
        chunks = [self._call.get(in_background=True)]
        while chunk := self._call.poll():
            chunks.append(chunk)
        # A broken engine would take and fail item after item, faster than a healthy worker can take them.
        if self._engine.assembly.root.failure:
            ray.actor.exit_actor()
        answer = []
        for chunk in chunks:
            answer.append((pack(chunk), self._takes[chunk.index].next_segment()))
            if chunk.finish_reason:
                del self._takes[chunk.index]
        return answer


@attrs.define
class _Task:
    """An unfinished request, with all that another worker needs to take it over."""

    request: Request
    takes: Takes
    num_segments: int = 0  # How many of a long text's segments the job has been given.
    num_repeated: int = 0  # How many of those its present worker has yet to send again, from their takes.
    deaths: int = 0  # How many workers have died while running it, since it last made progress.

    @property
    def runs_alone(self) -> bool:
        """A task's last attempt has a worker to itself, so that no task is blamed for a crash that another caused."""
        return self.deaths == _ATTEMPTS - 1


@attrs.define(eq=False)
class _Worker:
    """What the job's process knows of one actor."""

    actor: Any
    pending_call: Any  # Ray's reference to the call that the actor is answering, or None.
    started: bool = False
    dtypes: Dtypes = attrs.Factory(dict)  # Those that its engine has chosen.
    tasks: dict[int, _Task] = attrs.Factory(dict)  # The tasks assigned to this worker, by index.
    unsent: list[int] = attrs.Factory(list)  # The indices of those tasks that the actor has not been sent yet.

    def has_room(self, max_tasks: int) -> bool:
        if not self.started or len(self.tasks) >= max_tasks:
            return False
        return not any(task.runs_alone for task in self.tasks.values())


class Workers:
    """A pool of engines on Ray. A worker that dies is replaced, and its requests are retried on the others.

    The constructor returns once every engine has started, and all have the same dtypes.
    """

    def __init__(
        self, job: Job, recipe: Recipe, options: dict[str, Any], probe: Request | None, lenient_defaults: Request | None
    ) -> None:
        self._recipe = recipe
        self._probe = probe
        self._lenient_defaults = lenient_defaults
        self._facts: dict[str, Any] = {}
        self._actor_class: Any = ray.remote(**options)(_Actor)
        # Two batches, so that a worker's batch stays full while results travel.
        self._max_tasks = 2 * job.engine.scheduler.max_batch
        self._workers = [self._new_worker() for _ in range(job.ray.workers)]
        self._retries: deque[tuple[int, _Task]] = deque()
        self._deaths = 0
        self._deaths_since_result = 0
        self._running = False
        self._wait_for_starts()
        self._agree_on_dtypes(job)
        self._running = True

    def run(self, requests: Iterable[tuple[Request, Takes]]) -> Iterator[Result]:
        """Run the requests on the workers, with the same contract as `generate_stored`."""
        source = ((index, _Task(request, takes)) for index, (request, takes) in enumerate(requests))
        while True:
            yield from self._dispatch(source)
            any_started = any(worker.started for worker in self._workers)
            any_busy = any(worker.tasks for worker in self._workers)
            if any_started and not any_busy:
                return
            yield from self._collect()

    def facts(self) -> dict[str, Any]:
        """The `engine_facts` of one worker, with the counts summed over all living workers."""
        counts: dict[str, int] = {"workers_lost": self._deaths}
        for worker in self._workers:
            if not worker.started:
                continue
            try:
                self._facts = ray.get(worker.actor.facts.remote())
            except _DEATHS:
                continue
            for name, count in self._facts["counts"].items():
                counts[name] = counts.get(name, 0) + count
        return self._facts | {"counts": counts}

    def _new_worker(self) -> _Worker:
        actor = self._actor_class.remote()
        return _Worker(actor, actor.start.remote(self._recipe, self._probe, self._lenient_defaults))

    def _wait_for_starts(self) -> None:
        while not all(worker.started for worker in self._workers):
            list(self._collect())

    def _agree_on_dtypes(self, job: Job) -> None:
        """Workers on different processors choose differently for "auto". Those that do not fit are started again."""
        dtypes = common_dtypes([worker.dtypes for worker in self._workers])
        self._recipe = attrs.evolve(self._recipe, tree=in_dtypes(job, dtypes).tree)  # This binds replacements too.
        for place, worker in enumerate(self._workers):
            if worker.dtypes != dtypes:
                logger.info("The workers have chosen different dtypes, so one starts again in float32.")
                ray.kill(worker.actor)
                self._workers[place] = self._new_worker()
        self._wait_for_starts()

    def _dispatch(self, source: Iterator[tuple[int, _Task]]) -> Iterator[Result]:
        """Assign tasks to the least loaded workers, retries first, and send them.

        Yields an error result for each task that has used up its attempts.
        """
        while ready := [worker for worker in self._workers if worker.has_room(self._max_tasks)]:
            worker = min(ready, key=lambda worker: len(worker.tasks))
            if self._retries:
                index, task = self._retries[0]
                if task.runs_alone and worker.tasks:
                    break
                self._retries.popleft()
            else:
                numbered = next(source, None)
                if numbered is None:
                    break
                index, task = numbered
            if task.deaths == _ATTEMPTS:
                yield Result(id="", index=index, finish_reason="error", error=_GAVE_UP, error_kind="engine")
            else:
                worker.tasks[index] = task
                worker.unsent.append(index)
        for worker in self._workers:
            if worker.tasks and worker.pending_call is None:
                unsent = {index: worker.tasks[index] for index in worker.unsent}
                tasks = [(index, task.request, task.takes.for_worker()) for index, task in unsent.items()]
                worker.pending_call = worker.actor.exchange.remote(tasks)
                worker.unsent = []

    def _collect(self) -> Iterator[Result]:
        """Wait until one worker answers or dies, and yield its chunks, if any."""
        by_call = {worker.pending_call: worker for worker in self._workers if worker.pending_call is not None}
        [done], _ = ray.wait(list(by_call))
        worker = by_call[done]
        worker.pending_call = None
        try:
            answer = ray.get(done)
        except RayTaskError as error:
            # A replacement worker failed to start. The others may be healthy, so the job goes on.
            if self._running and not worker.started:
                self._replace(worker)
                return
            if isinstance(error.cause, ConfigError):
                raise error.cause from None
            raise error from None
        except _DEATHS:
            self._replace(worker)
            return
        if not worker.started:
            worker.started = True
            worker.dtypes = dtypes_in(answer)
            self._facts = answer
            return
        self._deaths_since_result = 0
        for packed, segment in answer:
            chunk = unpack(packed)
            task = worker.tasks[chunk.index]
            if segment and task.num_repeated:
                task.num_repeated -= 1
                continue
            if segment:
                task.takes.put(segment.unpacked())
                task.request = attrs.evolve(task.request, seed=chunk.seed)  # Another worker would go on with it.
                task.num_segments += 1
                task.deaths = 0
            if chunk.finish_reason:
                del worker.tasks[chunk.index]
            yield chunk

    def _replace(self, worker: _Worker) -> None:
        """Queue a dead worker's tasks for retry, and start a new worker in its place."""
        self._deaths += 1
        self._deaths_since_result += 1
        if self._deaths_since_result > _ATTEMPTS * (len(self._workers) + 2):
            raise ConnectionError("workers keep dying without a result. They may lack memory")
        logger.warning("a worker died. Its %d requests go to others, and a new one is starting.", len(worker.tasks))
        for index, task in worker.tasks.items():
            if index not in worker.unsent:
                task.deaths += 1
            task.num_repeated = task.num_segments
            self._retries.append((index, task))
        self._workers[self._workers.index(worker)] = self._new_worker()
