"""The command line's Hydra app: Hydra composes the config, and calls the task for it once, or for a sweep's points."""

import contextlib
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from omnirun.config.compose import HYDRA_ERRORS, ConfigSource, checked_tree, explained, own_hydra
from omnirun.config.overrides import for_hydra, split
from omnirun.config.presets import CONF
from omnirun.errors import ConfigError, gist
from omnirun.jobs.sweeps import sweep
from omnirun.jobs.sweeps.plan import SweepPlan, config_asks_for_a_sweep, plan_sweep
from omnirun.jobs.sweeps.sweep import UNCHOSEN_DIR, Sweep

logger = logging.getLogger("omnirun")

# Overrides that Hydra takes, and that would then do nothing: always, in a single run, and in a sweep.
_NEVER_USED = re.compile(
    r"~?hydra[./](help|runtime|overrides|callbacks(\.omnirun|$)|job\.(id|num|config_name|override_dirname))\b"
)
_UNUSED_IN_A_RUN = re.compile(r"hydra[./](launcher|sweeper|sweep)\b")
_UNUSED_IN_A_SWEEP = re.compile(r"hydra\.run\b")


@attrs.define(kw_only=True)
class _Command:
    """The command that is running. Hydra gives its task function and its callbacks no way to be told."""

    source: ConfigSource
    imports_done: Callable[[], None]
    cleanup: contextlib.ExitStack
    plan: SweepPlan | None  # None until the command is known to be a sweep
    status: int = 0
    sweep: Sweep | None = None


_command: ContextVar[_Command] = ContextVar("command")


class _Escape(BaseException):
    """Carries an error out through Hydra, which would turn an Exception into a warning or a message of its own."""

    def __init__(self, error: Exception, *, from_job: bool) -> None:
        self.error = error
        self.from_job = from_job


class _UnplannedSweep(BaseException):
    """A config file has made the command a sweep, so Hydra must start again with a plan for it."""


def run_app(flags: list[str], overrides: Sequence[str], source: ConfigSource, imports_done: Callable[[], None]) -> int:
    """`flags` are Hydra's. Returns the exit status, or raises what the job raised."""
    mode = dict(map(split, overrides)).get("hydra.mode")
    if "--multirun" in flags and mode == "RUN":
        raise ConfigError("-m asks for a sweep, and hydra.mode=RUN for a single run. Keep one.")
    is_sweep = "--multirun" in flags or mode == "MULTIRUN"
    arguments = for_hydra(overrides, sweep=is_sweep)
    if source.directory:
        flags = [*flags, f"--config-dir={source.directory}"]
    _refuse_unused(overrides, _NEVER_USED, "is set by omnirun or by Hydra itself. Remove it.")
    if not is_sweep:
        with contextlib.suppress(_UnplannedSweep):
            return _run_hydra(flags, arguments, source, imports_done, plan=None)
    imports_done()
    plan = plan_sweep(arguments, source)
    return _run_hydra(flags, plan.arguments, source, imports_done, plan)


def _run_hydra(
    flags: list[str],
    arguments: list[str],
    source: ConfigSource,
    imports_done: Callable[[], None],
    plan: SweepPlan | None,
) -> int:
    with contextlib.ExitStack() as cleanup:
        command = _Command(source=source, imports_done=imports_done, cleanup=cleanup, plan=plan)
        cleanup.callback(_command.reset, _command.set(command))
        try:
            with own_hydra(source, arguments) as name, _as_command_line([*flags, "--", *arguments]):
                hydra.main(str(CONF), name, version_base="1.3")(_task_function)()
        except _Escape as escape:
            if escape.from_job or not isinstance(escape.error, HYDRA_ERRORS):
                raise escape.error from escape.error.__cause__
            raise explained(escape.error, arguments, source) from None
        except SystemExit as stop:  # Hydra exits with 1 after it has said that a package is not in the config.
            if stop.code != 1 or not any(flag.startswith("--package") for flag in flags):
                raise
            return 2
        except Exception as error:
            if command.sweep and command.sweep.has_failures():  # Optuna may then stop, and the table says why.
                logger.warning("the sweeper has stopped: %s", gist(error))
            elif not isinstance(error, HYDRA_ERRORS):
                raise
            elif plan is None and config_asks_for_a_sweep(arguments, source):
                raise _UnplannedSweep from None
            else:
                raise explained(error, arguments, source) from None
        return command.sweep.finish() if command.sweep else command.status


class SweepStart(Callback):
    """The callback in config.yaml. It checks a sweep's settings, and chooses and locks its folder."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        command = _command.get()
        if command.plan is None:
            raise _UnplannedSweep
        try:
            _check_settings(config.hydra)
            _refuse_unused(
                _hydra_overrides(config.hydra), _UNUSED_IN_A_SWEEP, "is for a single run. Set hydra.sweep.dir."
            )
            command.plan.apply(config)
            command.sweep = command.cleanup.enter_context(Sweep(config, command.plan.variants))
        except Exception as error:
            raise _Escape(error, from_job=False) from None


def _task_function(config: DictConfig) -> object:
    """Returns the figure that a sweeper optimizes. A launcher may call it in another process."""
    settings = HydraConfig.get()
    if settings.mode == RunMode.MULTIRUN:
        return sweep.run_point(config)
    command = _command.get()
    from_job = False
    try:
        _check_single_run(settings)
        tree = checked_tree(config, settings, command.source)
        if tree["output"] is None and settings.run.dir != UNCHOSEN_DIR:
            tree["output"] = settings.run.dir

        from_job = True
        from omnirun.api.assemble import meet_ranks
        from omnirun.jobs.job import Job

        command.imports_done()
        job = Job.from_tree(tree)
        meet_ranks(job.engine)
        name = job.task.name
        run_task = pkgutil.resolve_name(f"omnirun.cli.tasks.{name}:run_{name}")
        command.status = int(run_task(job))
    except Exception as error:
        raise _Escape(error, from_job=from_job) from None
    return None


def _check_single_run(settings: Any) -> None:
    _check_settings(settings)
    _refuse_unused(_hydra_overrides(settings), _UNUSED_IN_A_RUN, "is for a sweep. Add -m.")
    if settings.sweeper.get("params"):
        logger.warning("the config has hydra.sweeper.params, and this is a single run. Add -m to sweep them.")


def _hydra_overrides(settings: Any) -> list[str]:
    return [str(override) for override in OmegaConf.to_container(settings.overrides.hydra) or ()]


def _check_settings(settings: Any) -> None:
    if settings.job.chdir:
        raise ConfigError("hydra.job.chdir would change what a job's relative paths mean. Remove it.")
    if settings.verbose is True:
        logger.setLevel(logging.DEBUG)


def _refuse_unused(overrides: Iterable[str], keys: re.Pattern[str], reason: str) -> None:
    for key, _ in map(split, overrides):
        if keys.match(key):
            raise ConfigError(f"{key} {reason}")


@contextlib.contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    """Have Hydra read these arguments, and raise its errors instead of printing them."""
    argv = sys.argv
    had_full_errors = os.environ.get("HYDRA_FULL_ERROR") == "1"
    sys.argv = ["omnirun", *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = argv
        if not had_full_errors:
            os.environ.pop("HYDRA_FULL_ERROR", None)
