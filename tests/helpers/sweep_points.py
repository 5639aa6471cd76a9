"""Stands in for the processes of a sweep's points, each of which would spend seconds on importing torch."""

import contextlib
import subprocess
import types
from pathlib import Path

from omnirun.cli.main import main
from omnirun.config.compose import ConfigSource, compose
from omnirun.jobs.store import saved_config


def replace_processes(monkeypatch, run=main):
    """Have `run(arguments)` give each point's exit status. Returns a list that gets the config of each that has run."""
    trees = []

    class Popen(subprocess.Popen):
        def __new__(cls, command, *args, **kwargs):
            if not isinstance(command, list) or command[1:4] != ["-m", "omnirun", "--rerun"]:
                return super().__new__(cls)
            status = run(command[3:])
            trees.append(compose([], ConfigSource(values=saved_config.read(Path(command[4])))))
            return contextlib.nullcontext(types.SimpleNamespace(returncode=status, stderr=[f"status {status}\n"]))

    monkeypatch.setattr(subprocess, "Popen", Popen)
    return trees
