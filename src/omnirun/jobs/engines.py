"""The engine that runs a job's requests in this process. `Workers` does the same on Ray."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Set
from typing import TYPE_CHECKING, Any, Protocol, cast

import attrs

from omnirun.api.assemble import Assembly, assemble
from omnirun.api.engine import generate_stored
from omnirun.engine.inputs.unused_fields import without_unused
from omnirun.errors import RequestError
from omnirun.jobs import background
from omnirun.jobs.job import Job
from omnirun.jobs.metrics import engine_facts
from omnirun.jobs.store.takes import Takes
from omnirun.request.request import TALKER_FIELDS, Request, given_fields, with_defaults
from omnirun.request.result import Result
from omnirun.request.validation import validated

if TYPE_CHECKING:
    from omnirun.omni.processor import ThinkerInputProcessor

logger = logging.getLogger(__name__)

_SHORT_PROMPT = 500  # Counted in characters, or in tokens for a prompt of token ids.
_SHORT_OUTPUT = 1024


class Engines(Protocol):
    """What a job asks of its one engine, or of all its workers."""

    def run(self, requests: Iterable[tuple[Request, Takes]]) -> Iterator[Result]:
        """Has the contract of `generate_stored`."""

    def facts(self) -> dict[str, Any]:
        """See `engine_facts`."""


class JobEngine:
    """One engine, and what a job does to its requests on their way in."""

    def __init__(self, assembly: Assembly, lenient_defaults: Request | None) -> None:
        """`lenient_defaults` are those of a job that drops unusable fields. Its engine must have no defaults."""
        self.assembly = assembly
        self._lenient_defaults = lenient_defaults
        self._dropped: set[str] = set()

    def run(self, requests: Iterable[tuple[Request, Takes]]) -> Iterator[Result]:
        return generate_stored(self.assembly.engine, ((self.usable(request), takes) for request, takes in requests))

    def facts(self) -> dict[str, Any]:
        return engine_facts(self.assembly)

    def usable(self, request: Request) -> Request:
        """The request as the engine is to get it."""
        if self._lenient_defaults is None:
            return request
        try:
            request = with_defaults(validated(request), self._lenient_defaults)
        except RequestError:  # The engine will say what is wrong with it.
            return request
        processor = self.assembly.root.input_processor
        unusable = set(processor.unusable_fields)
        if processor.speech_processor is not processor:  # A pipeline's talker has its fields in two places.
            unspoken = cast("ThinkerInputProcessor", processor).unspoken_fields
            talkers = processor.speech_processor.unusable_fields.union(unspoken)
            unusable |= talkers.intersection(TALKER_FIELDS)
            own = request.talker or {}
            self._warn(talkers & own.keys())
            request = attrs.evolve(request, talker={name: own[name] for name in own.keys() - talkers} or None)
        usable = without_unused(request, processor.model, unusable)
        self._warn(given_fields(request).keys() - given_fields(usable).keys())
        if processor.speech_processor.model.speech and usable.split is None:
            # The release that began this job cut texts even if that changed their voice.
            return attrs.evolve(usable, split="auto")
        return usable

    def _warn(self, dropped: Set[str]) -> None:
        for name in sorted(dropped - self._dropped):
            self._dropped.add(name)
            logger.warning("%s has no effect here. An earlier release began this job without it, so it goes on.", name)


def start_engine(job: Job, probe: Request | None, stack: contextlib.ExitStack) -> Assembly:
    """Start the engine in this process. A short job without a seed leaves the compiling to the background."""
    failed_before = background.has_failed()
    # Uncompiled code rounds differently, so a seed would give other samples than it does on every later run.
    is_seeded = job.request.seed is not None or (job.request.talker or {}).get("seed") is not None
    wait = failed_before or is_seeded or not _is_short(job, probe)
    assembly = assemble(job.engine, probe, wait_for_compiler=wait)
    if any(stage.compiler.skipped_builds for stage in assembly.stages):
        logger.info("Running uncompiled, while a background process compiles for next time (compile.background).")
        if background.has_room():
            background.start(job.tree)
        else:
            stack.callback(background.start, job.tree)
    elif failed_before and assembly.compiler.mode == "inductor" and not assembly.fell_back:
        background.forget_failure()
    return assembly


def _is_short(job: Job, single: Request | None) -> bool:
    """Whether the job would end sooner uncompiled than it would after waiting for the compiler."""
    if single is None or single.text_file or job.engine.ranks.count > 1 or job.engine.connector.role:
        return False
    prompt = single.text or single.token_ids or str(single.messages)
    return len(prompt) <= _SHORT_PROMPT and (job.request.max_tokens or 0) <= _SHORT_OUTPUT
