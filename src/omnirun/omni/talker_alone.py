"""An engine that speaks given texts with a pipeline's talker, in the same batches as the pipeline's own answers."""

import copy
from collections.abc import Iterable
from typing import cast

import attrs

from omnirun.api.engine import Engine
from omnirun.engine.driver import Driver
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.step.loop import StepLoop
from omnirun.engine.step.protocols import Command, Loop, Stop, Submission
from omnirun.omni.pipeline import Pipeline
from omnirun.omni.processor import talker_share
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import validated
from omnirun.system import machine


class TalkerAlone(Engine):
    """It has no thread or model of its own, and closes with the pipeline's engine."""

    def __init__(self, engine: Engine, pipeline: Pipeline) -> None:
        self.input_processor = _talker_processor(pipeline)
        loop = cast(Loop, _TalkerLoop(pipeline.talker, self.input_processor))
        super().__init__(loop)
        self._driver = cast(Driver, _SharedDriver(engine._driver, loop))


class _TalkerLoop:
    """What a caller uses of a Loop. Only the pipeline steps it."""

    def __init__(self, talker: StepLoop, input_processor: InputProcessor) -> None:
        self.input_processor = input_processor
        self.max_batch = talker.max_batch
        self.device = talker.device
        self.describe_parts = talker.describe_parts
        self._talker = talker

    def keys(self, request_id: str | None = None) -> list[int]:
        return self._talker.keys(request_id)

    def add(self, submissions: Iterable[Submission]) -> None:
        self._talker.add(submissions)

    def update(self, key: int, request: PreparedRequest | None, *, last: bool) -> None:
        with machine.own_modes(self.device):  # an update can flush the codec
            self._talker.update(key, request, last=last)

    def finish(self, key: int, stop: Stop) -> None:
        self._talker.finish(key, stop)


class _SharedDriver:
    """The pipeline's Driver, so that one thread still steps both stages. Commands are applied to the talker."""

    def __init__(self, driver: Driver, talker: Loop) -> None:
        self._driver = driver
        self._talker = talker
        self.check_process = driver.check_process
        self.preparing = driver.preparing
        self.wake = driver.wake
        self.wait = driver.wait
        self.close = driver.close

    @property
    def closed(self) -> bool:
        return self._driver.closed

    @property
    def loop(self) -> Loop:
        _ = self._driver.loop  # raises if the engine is closed
        return self._talker

    def post(self, command: Command) -> None:
        self._driver.post(lambda pipeline: command(self._talker))

    def submit(self, command: Command) -> None:
        self._driver.submit(lambda pipeline: command(self._talker))


def _talker_processor(pipeline: Pipeline) -> InputProcessor:
    """The talker's input processor, with the talker's share of the pipeline's `request.*` defaults."""
    defaults = validated(pipeline.input_processor.settings.defaults)
    fields = talker_share(defaults)
    if fields.max_tokens == 0:  # this default only leaves the thinker's answers unspoken
        fields = attrs.evolve(fields, max_tokens=None)
    # A shallow copy draws its keys from the same counter as the relays' utterances, so no two are the same.
    processor = copy.copy(pipeline.talker.input_processor)
    processor.settings = attrs.evolve(processor.settings, defaults=fields)
    return processor
