"""A sweep's folder, and the running of its points. Hydra's sweeper chooses them, and its launcher calls `run_point`.

A launcher may call it in another process, so each point leaves its outcome in a file, from which the table is made.
"""

import contextlib
import itertools
import json
import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, Self

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from omnirun.config.compose import HYDRA_ERRORS, ConfigSource, explained
from omnirun.config.overrides import escaped, is_literal_key, quoted, split, written_key
from omnirun.config.tree import Tree, scorer_configs, to_tree
from omnirun.errors import ConfigError
from omnirun.jobs.digests import content_digest, sha256
from omnirun.jobs.identity.named_files import named_files
from omnirun.jobs.identity.own_code import code_digests
from omnirun.jobs.store import saved_config
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.stored import JOB, parse_object
from omnirun.jobs.sweeps import migration
from omnirun.jobs.sweeps.report import TABLE, Point, figure, has_errors, objectives, print_table, write_report
from omnirun.system import files

logger = logging.getLogger(__name__)

# This is hydra.run.dir and hydra.sweep.dir in config.yaml, since Hydra makes them even for a job that is then refused.
UNCHOSEN_DIR = "."
_MEASURING_TASKS = "bench", "profile"
_OUTCOMES = ".omnirun-points"  # holds this run's outcomes, until the sweep has ended
_EARLIER_OUTCOMES = ".omnirun-earlier-points"  # those of runs that were interrupted


class Sweep:
    """Entering chooses the sweep's folder, locks it, and writes it into Hydra's `config`.

    `variants` has a config for each combination of the swept groups' options.
    """

    def __init__(self, config: DictConfig, variants: Sequence[DictConfig]) -> None:
        self._config = config
        self._variants = variants

    def __enter__(self) -> Self:
        config = self._config
        _check_sweep(config)
        with contextlib.ExitStack() as stack:
            root = self._root = stack.enter_context(LockedFolder(_choose_folder(config, self._variants)))
            _refuse_others_files(root)
            root.make_folder(_OUTCOMES)
            root.make_folder(_EARLIER_OUTCOMES)
            for name in root.files_under(_OUTCOMES):
                root.rename(name, name.replace(_OUTCOMES, _EARLIER_OUTCOMES, 1))
            self._closing = stack.pop_all()
        config.hydra.sweep.dir = escaped(str(root.path))
        config.hydra.overrides.hydra.append(f"hydra.sweep.dir={quoted(str(root.path))}")  # the points are composed anew
        return self

    def __exit__(self, *_: object) -> None:
        with self._closing:
            self._root.remove_if_empty(_OUTCOMES)
            self._root.remove_if_empty(_EARLIER_OUTCOMES)

    def has_failures(self) -> bool:
        return any("failure" in outcome or has_errors(outcome["metrics"]) for outcome in self._outcomes())

    def finish(self) -> int:
        """Write and print the report. Returns the exit status."""
        self._root.check()
        outcomes = self._outcomes()
        if not outcomes:
            raise ConfigError("the sweep has no points. Give each swept key at least one value.")
        keys = dict.fromkeys(key for outcome in outcomes for key in outcome["overrides"])
        swept = [key for key in keys if len({outcome["overrides"].get(key) for outcome in outcomes}) > 1]
        points = []
        for outcome in outcomes:
            labels = {"folder": outcome["folder"]} | {key: outcome["overrides"].get(key, "") for key in swept}
            points.append(Point(labels, outcome.get("metrics") or outcome["failure"]))
        if self._root.has(TABLE) and all(isinstance(point.outcome, str) for point in points):
            print_table(points)  # The folder's report is still that of the results that it holds.
        else:
            write_report(self._root, points)
        self._root.remove_tree(_OUTCOMES)
        self._root.remove_tree(_EARLIER_OUTCOMES)
        logger.info("Results are in %s", self._root.path)
        return 1 if any(isinstance(point.outcome, str) or has_errors(point.outcome) for point in points) else 0

    def _outcomes(self) -> list[dict[str, Any]]:
        names = (name for name in self._root.files_under(_OUTCOMES) if name.endswith(".json"))
        return sorted((json.loads(self._root.read(name)) for name in names), key=lambda outcome: outcome["number"])


def run_point(config: DictConfig) -> object:
    """Run the point that Hydra has composed. Returns its `bench.objective`, or None if it has failed."""
    settings = HydraConfig.get()
    root = Path(settings.sweep.dir)
    number = int(settings.job.num)
    folder = root / str(settings.sweep.subdir)
    outcome: dict[str, Any] = {"number": number, "folder": str(settings.sweep.subdir), "overrides": {}}
    try:
        outcome["overrides"] = _labels(config, settings.overrides.task)
        tree = to_tree(config)
        if tree["output"] and files.user_path(str(tree["output"])) != root:
            raise ConfigError("output is the whole sweep's folder, so it cannot be swept. Set hydra.sweep.subdir.")
        tree["output"] = str(folder)
        if figure(tree, "task.name") in _MEASURING_TASKS:  # A job knows by itself whether its results are still valid.
            read_files = named_files([tree.get(key) for key in ("runner", "model", "stages")])
            outcome["digest"] = sha256([ascii(tree), code_digests(tree), *read_files.items()])
    except HYDRA_ERRORS as error:
        outcome["failure"] = f"error: {explained(error, (), ConfigSource())}"
    else:
        print(f"Point {number}, in {folder}", file=sys.stderr)
        result = _earlier_benchmark(root, tree, outcome) or _run_process(tree, folder)
        if isinstance(result, dict) and (lacking := _lacking_objectives(tree, result)):
            result = f"error: this model has no {lacking[0]} here. Set bench.objective to a figure that it has."
        outcome["failure" if isinstance(result, str) else "metrics"] = result
    with contextlib.suppress(FileNotFoundError):  # the folder has gone, which the sweep will report
        files.write_bytes(root / _OUTCOMES / f"{number}.json", json.dumps(outcome).encode())
    if "failure" in outcome or has_errors(outcome["metrics"]):
        return None
    figures = [figure(outcome["metrics"], name) for name in objectives(tree) or ["wall_s"]]
    return figures[0] if len(figures) == 1 else figures


def _lacking_objectives(tree: Tree, metrics: dict[str, Any]) -> list[str]:
    """A job's errors explain a missing figure by themselves, and one that was killed at its end has no times."""
    if has_errors(metrics) or metrics["wall_s"] is None:
        return []
    return [name for name in objectives(tree) if figure(metrics, name) is None]


def _check_sweep(config: DictConfig) -> None:
    if config.get("input") == "-":
        raise ConfigError("standard input can be read only once, and a sweep runs many times. Give input a file.")
    if config.get("output_file") is not None:
        raise ConfigError("output_file is one file, and a sweep runs many times. Use output=FOLDER.")
    if not OmegaConf.is_interpolation(config.hydra.sweep, "subdir"):
        raise ConfigError("hydra.sweep.subdir must differ between points. Put ${hydra.job.num} in it.")
    direction = str(config.hydra.sweeper.get("direction"))
    if OmegaConf.select(config, "bench.objective") == "tokens_per_s" and direction.endswith("minimize"):
        raise ConfigError("the sweeper would look for the fewest tokens_per_s. Add hydra.sweeper.direction=maximize.")


def _choose_folder(config: DictConfig, variants: Sequence[DictConfig]) -> Path:
    output = config.get("output")
    if config.hydra.sweep.dir != UNCHOSEN_DIR:
        if output is not None:
            raise ConfigError("output and hydra.sweep.dir each give the sweep's folder. Keep one.")
        return files.user_path(str(config.hydra.sweep.dir))
    if output:
        return files.user_path(str(output))
    sweeper = OmegaConf.to_container(config.hydra.sweeper)
    if not isinstance(sweeper, dict) or not str(sweeper.get("_target_")).endswith(".BasicSweeper"):
        # Another sweeper may choose other points each time, so there is nothing to resume.
        return files.new_folder(Path("multirun", f"{datetime.now():%Y-%m-%d/%H-%M-%S}"))

    configs = [config, *variants]
    trees: list[Any] = [OmegaConf.to_container(x) for x in configs]
    jobs = [{key: value for key, value in tree.items() if key not in ("hydra", "overwrite")} for tree in trees]
    listed = trees[0]["hydra"]["overrides"]
    runner = [x for x in listed["hydra"] if x.startswith("+runner=")]  # `SweepPlan.apply` may have moved it there.
    overrides = sorted(x for x in (*runner, *listed["task"]) if split(x)[0] != "overwrite")
    if any(map(scorer_configs, jobs)) or any(re.match(r"\+*quality\.[^=]*_target_=", x) for x in overrides):
        # Other scorers can score the same results, so they get the same folder.
        jobs = [{key: value for key, value in job.items() if key != "quality"} for job in jobs]
        overrides = [x for x in overrides if not split(x)[0].startswith("quality.") or _is_swept(x)]
    params = sweeper.get("params") or {}
    # As for a single job, an edited input or part makes another sweep. A swept `_target_` is not in the config yet.
    swept = [*map(split, overrides), *params.items()]
    swept_parts = [choices for key, choices in swept if key.endswith("_target_") and "quality." not in key]
    targets = [x for choices in swept_parts for x in re.findall(r"[\w.:]+", choices)]
    code = {module: digest for job in jobs for module, digest in code_digests(job).items()}
    code |= code_digests({"runner": {x: {"_target_": x} for x in targets}})
    paths = [OmegaConf.select(x, key) for x in configs for key in ("input", "request.text_file")]
    inputs = [content_digest(path) if isinstance(path, str) else None for path in paths]
    name = sha256([*map(ascii, jobs), overrides, ascii(params), code, inputs])[:10]
    first = Path("multirun", name)
    measures = all(OmegaConf.select(x, "task.name") in _MEASURING_TASKS for x in configs)
    if not measures and not first.exists():
        swept_keys = [written_key(split(x)[0]) for x in overrides if _is_swept(x)]
        rest: list[object] = [overrides, ascii(params), code, inputs[:2]]
        first = migration.older_default_folder(first, jobs, [*swept_keys, *params], rest) or first
    folders = (first if n == 1 else Path("multirun", f"{name}-{n}") for n in itertools.count(1))
    if measures:  # The point of running finished benchmarks again is to measure again.
        return next(folder for folder in folders if not (folder / TABLE).exists())
    return next(folder for folder in folders if not _has_read_other_files(folder))


def _has_read_other_files(folder: Path) -> bool:
    """Whether a point in this sweep's folder has read a file that has changed since, such as refitted weights."""
    for path in folder.glob(f"**/{JOB}"):
        digests = parse_object(path.read_bytes()).get("sources", {}).get("files", {})
        if any(content_digest(name) != digest for name, digest in digests.items()):
            return True
    return False


def _is_swept(override: str) -> bool:
    [parsed] = OverridesParser.create().parse_overrides([override])
    return bool(parsed.is_sweep_override())


def _refuse_others_files(root: LockedFolder) -> None:
    """Refuse a folder whose sweep.json, or whose multirun.yaml that Hydra will write, is not an earlier sweep's."""
    if root.has("multirun.yaml") and b"app.SweepStart" not in root.read("multirun.yaml"):
        raise ConfigError(f"output '{root.path}' has a multirun.yaml of yours. Move it, or choose another folder.")
    if not root.has(TABLE):
        return
    with contextlib.suppress(ValueError, OSError):
        match json.loads(root.read(TABLE)):
            case [{"point": _}, *_]:
                return
    raise ConfigError(f"output '{root.path}' has a {TABLE} that no sweep wrote. Move it, or choose another folder.")


def _labels(config: DictConfig, overrides: Any) -> dict[str, str]:
    """A point's overrides by key, as the user would write them."""
    labels = {}
    for override in OmegaConf.to_container(overrides) or ():
        key, value = split(str(override))
        if is_literal_key(key) and value != "null":
            value = str(OmegaConf.select(config, key))
        labels[written_key(key)] = value
    return labels


def _earlier_benchmark(root: Path, tree: Tree, outcome: dict[str, Any]) -> dict[str, Any] | None:
    """The metrics of this very point from a run of the sweep that was interrupted. A job resumes by itself."""
    path = root / _EARLIER_OUTCOMES / f"{outcome['number']}.json"
    if figure(tree, "task.name") not in _MEASURING_TASKS or tree["overwrite"] or not path.exists():
        return None
    earlier = json.loads(path.read_bytes())
    metrics: dict[str, Any] | None = earlier.get("metrics") if earlier.get("digest") == outcome["digest"] else None
    if metrics:
        print("  Nothing to do: it was measured before the sweep was interrupted.", file=sys.stderr)
    return metrics


def _run_process(tree: Tree, folder: Path) -> dict[str, Any] | str:
    """Run a point in a fresh process, so that no other's memory or threads count. Returns its metrics, or why not."""
    last_line = ""
    with tempfile.NamedTemporaryFile(suffix=".yaml") as config:
        config.write(saved_config.to_yaml(tree))
        config.flush()
        # Points are compared by their speed, so none may run uncompiled for want of a build.
        command = [sys.executable, "-m", "omnirun", "--rerun", config.name, "compile.background=false"]
        with subprocess.Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE, text=True, errors="replace") as run:
            for line in run.stderr or ():
                print(f"  {line}", end="", file=sys.stderr)
                last_line = line.strip() or last_line
    metrics = folder / "metrics.json"
    if run.returncode in (0, 1) and metrics.exists():
        return dict(json.loads(metrics.read_bytes()))
    return last_line if run.returncode >= 0 else f"killed by signal {-run.returncode}"
