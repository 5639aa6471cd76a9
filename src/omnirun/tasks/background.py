"""Builds for the next start in a detached process, while this start's one short request runs uncompiled.

The process writes to a log in the cache, holds a lock on it, and deletes it when it has succeeded. So a locked log
means that a build is running, and one that is not locked means that the last was killed or has failed.
"""

import contextlib
import fcntl
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from omnirun import disk_cache, resources

_TIME_LIMIT_S = 20 * 60
_COMPILER_BYTES = 3 << 30


def has_failed() -> bool:
    """Then the next start builds in the foreground, where its user can see what goes wrong."""
    with contextlib.suppress(OSError), _log().open("rb") as log:
        fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def forget_failure() -> None:
    if has_failed():
        with contextlib.suppress(OSError):
            _log().unlink()


def has_room() -> bool:
    """Whether the memory would hold a second copy of this process, and its compilers. If not, the build must wait."""
    own_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return resources.memory_bytes() > 2 * own_bytes + _COMPILER_BYTES


def start(tree: dict[str, Any]) -> None:
    """Build for the engine that this config describes, unless a background build is running already."""
    with contextlib.suppress(OSError), _log().open("ab") as log, tempfile.TemporaryFile("w+") as config:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the new process inherits it with the file
        json.dump(tree, config)
        config.seek(0)
        command = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        process = subprocess.Popen(
            command, env=environment, stdin=config, stdout=log, stderr=log, start_new_session=True
        )
        threading.Thread(target=process.wait, daemon=True).start()  # in case this process outlives it


def _log() -> Path:
    return disk_cache.root() / "background.log"


def _lower_priority() -> None:
    """Come last for CPU time, and first when the system must kill something for memory."""
    os.nice(19)
    # Linux may share CPU time among sessions before it looks at a process's own priority, and this is a new session.
    for name, value in ("autogroup", 19), ("oom_score_adj", 1000):
        with contextlib.suppress(OSError):
            Path("/proc/self", name).write_text(str(value))


def _main() -> None:
    _lower_priority()
    timer = threading.Timer(_TIME_LIMIT_S, os.killpg, (0, signal.SIGKILL))  # the compilers that it started too
    timer.daemon = True
    timer.start()
    logging.basicConfig(level=logging.INFO)

    from omnirun.engine.startup.assemble import assemble
    from omnirun.engine.startup.config import EngineConfig

    if not assemble(EngineConfig.from_tree(json.load(sys.stdin))).fell_back:
        _log().unlink(missing_ok=True)


if __name__ == "__main__":
    _main()
