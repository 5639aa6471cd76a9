"""The typed form of a whole command line."""

import functools
from datetime import datetime
from pathlib import Path
from typing import Any

import attrs

from omnirun.config.schema import BenchConfig, FilesConfig, RayConfig, ServerConfig, TaskConfig
from omnirun.config.tree import scorer_configs
from omnirun.engine.startup.config import EngineConfig, configured_request
from omnirun.errors import ConfigError
from omnirun.jobs.identity import outline
from omnirun.jobs.identity.named_files import file_versions
from omnirun.jobs.inputs.columns import InputColumns
from omnirun.request.request import Request
from omnirun.system.checking import structure
from omnirun.system.files import new_folder


@attrs.frozen(kw_only=True)
class Job:
    """The validated config of one command, which is passed to its task's `run_*` function."""

    task: TaskConfig
    engine: EngineConfig
    bench: BenchConfig
    server: ServerConfig
    ray: RayConfig
    files: FilesConfig
    input_columns: InputColumns
    request: Request  # Every `request.*` key.
    quality: dict[str, Any]  # Each scorer's `_target_` and settings, by its name.
    tree: dict[str, Any]  # The whole config as plain values.
    file_versions: dict[str, object]  # Of the files that its parts' settings name, from before any part was built.

    def __attrs_post_init__(self) -> None:
        if self.ray.address is not None and not self.ray.workers:
            raise ConfigError("ray.address needs ray.workers. Give their number.")
        if self.ray.workers and (self.task.name not in ("generate", "serve") or self.engine.ranks.count > 1):
            raise ConfigError("ray.workers is for task=generate or task=serve, without ranks.count. Remove it.")
        if self.files.output_file is not None and self.task.name != "generate":
            raise ConfigError(f"output_file is for task=generate, and this is task={self.task.name}. Remove it.")
        self._check_quality()

    def _check_quality(self) -> None:
        for objective in self.bench.objectives:
            group, _, name = objective.partition(".")
            if group == "quality" and name not in self.quality:
                raise ConfigError(f"bench.objective names a scorer that the job lacks. Add +{objective}._target_=NAME.")
        if not self.quality:
            return
        # task=warm_up prepares for a job, so it takes that job's whole config.
        if self.task.name not in ("generate", "warm_up"):
            raise ConfigError(
                f"quality scores the results of task=generate, and task={self.task.name} stores none. "
                "Remove the task, or the scorers with '~quality'."
            )
        if self.files.output_file is not None:
            raise ConfigError(
                "quality keeps its scores in a result folder, and output_file has none. Use output=FOLDER."
            )
        if self.engine.connector.role in ("encode", "prefill"):
            raise ConfigError(f"connector.role={self.engine.connector.role} makes no output to score. Add '~quality'.")

    @functools.cached_property
    def speaks(self) -> bool:
        speaks = self.engine.talker is not None or outline.speaks(self.engine, self.local_device(self.engine))
        # If the loader fails, its own error must reach the user, and not a refusal of output_file.
        return self.files.output_file is not None if speaks is None else speaks

    @property
    def stages(self) -> list[tuple[str, EngineConfig, dict[str, Any]]]:
        """For each model: what its keys begin with, its config, and the part of `tree` that holds those keys."""
        if self.engine.talker is None:
            return [("", self.engine, self.tree)]
        configs = {"thinker": self.engine, "talker": self.engine.talker}
        return [(f"stages.{name}.", config, self.tree["stages"][name]) for name, config in configs.items()]

    @property
    def users_settings(self) -> list[object]:
        """The settings of the parts, loaders and layers of all stages."""
        return _users_settings(self.tree)

    def local_device(self, stage: EngineConfig) -> str:
        """The stage's device, unless that may be on another machine."""
        return "cpu" if self.ray.workers else stage.device

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Job":
        return cls(
            file_versions=file_versions(_users_settings(tree)),
            task=structure(TaskConfig, tree["task"], "task"),
            engine=EngineConfig.from_tree(tree),
            bench=structure(BenchConfig, tree["bench"], "bench"),
            server=structure(ServerConfig, tree["server"], "server"),
            ray=structure(RayConfig, tree["ray"], "ray"),
            files=structure(FilesConfig, {key: tree[key] for key in attrs.fields_dict(FilesConfig)}, ""),
            input_columns=InputColumns.from_config(tree["input_columns"]),
            request=configured_request(tree),
            quality=scorer_configs(tree),
            tree=tree,
        )


def _users_settings(node: object) -> list[object]:
    """It accepts any tree, since it runs before that is checked."""
    if not isinstance(node, dict):
        return []
    inner = [node.get(key) for key in ("stages", "thinker", "talker", "model")]
    own = [node.get(key) for key in ("runner", "loader", "layer")]
    return own + [settings for child in inner for settings in _users_settings(child)]


def dated_folder() -> Path:
    """Make the folder for a job that has no other."""
    return new_folder(Path("outputs", f"{datetime.now():%Y-%m-%d/%H-%M-%S}"))
