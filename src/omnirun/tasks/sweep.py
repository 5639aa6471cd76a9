"""-m: runs each point of a sweep in a process of its own, then prints one table of their metrics."""

import contextlib
import json
import logging
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from omnirun.compose import compose, expand_sweep
from omnirun.errors import ConfigError
from omnirun.tasks.bench import print_table
from omnirun.tasks.job import output_folder
from omnirun.tasks.locked_folder import LockedFolder
from omnirun.tasks.stored import METRICS

logger = logging.getLogger(__name__)

_TABLE = "sweep.json"


def run_sweep(overrides: Sequence[str]) -> int:
    points = expand_sweep(overrides)
    if any(override.lstrip("+") == "input=-" for override in overrides):
        raise ConfigError("standard input can be read only once, and a sweep runs many times. Give input a file.")
    # Every point has the same keys in the same order. These are the positions at which the values differ.
    swept = [i for i, values in enumerate(zip(*points, strict=True)) if len(set(values)) > 1]
    table: list[tuple[Mapping[str, str], Mapping[str, Any] | str]] = []
    entries = []  # The contents of sweep.json.
    with LockedFolder(_root(points)) as root:
        _refuse_others_table(root)
        for number, point in enumerate(points):
            varied = [point[i] for i in swept]
            logger.info("Point %d of %d: %s", number + 1, len(points), " ".join(varied))
            labels = {"folder": str(number)}
            for override in varied:
                key, value = override.lstrip("+").split("=", 1)
                labels[key] = value
            outcome = _run_point(point, root, str(number))
            table.append((labels, outcome))
            entries.append({"point": labels, "failure" if isinstance(outcome, str) else "metrics": outcome})
            root.check()
        root.write_json(_TABLE, entries)
    print_table(table)
    logger.info("Results are in %s", root.path)
    failed = any(isinstance(outcome, str) or outcome["errors"] for _, outcome in table)
    return 1 if failed else 0


def _root(points: list[list[str]]) -> Path:
    """The sweep's output folder, taken from the first point whose config composes. Raises ConfigError if none does."""
    failure = ConfigError("the sweep has no points. Give each swept key at least one value.")
    for point in points:
        try:
            composed = compose(point)
        except ConfigError as error:
            failure = error
        else:
            return output_folder(composed.tree["output"], composed.sweep_dir)
    raise failure


def _refuse_others_table(root: LockedFolder) -> None:
    """Refuse a folder whose sweep.json was not written by an earlier sweep."""
    if not root.has(_TABLE):
        return
    with contextlib.suppress(ValueError, OSError):
        match json.loads(root.read(_TABLE)):
            case [{"point": _}, *_]:
                return
    raise ConfigError(f"output '{root.path}' has a {_TABLE} that no sweep wrote. Move it, or choose another folder.")


def _run_point(overrides: list[str], root: LockedFolder, name: str) -> dict[str, Any] | str:
    """Run one point in a subprocess. Returns its metrics, or a message that says why it has none."""
    # Points are compared by their speed, so none may run uncompiled for want of a build.
    command = [sys.executable, "-m", "omnirun", "compile.background=false", *overrides, f"output={root.path / name}"]
    last_line = ""
    with subprocess.Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE, text=True, errors="replace") as run:
        for line in run.stderr or ():
            print(f"  {line}", end="", file=sys.stderr)
            last_line = line.strip() or last_line
    if run.returncode in (0, 1) and root.has(f"{name}/{METRICS}"):
        return dict(json.loads(root.read(f"{name}/{METRICS}")))
    return last_line if run.returncode > 0 else f"killed by signal {-run.returncode}"
