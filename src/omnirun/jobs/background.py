"""Compiles for the next start in a detached process, while this start runs its one short request uncompiled.

The process writes to a log in the cache, holds a lock on the log, and deletes it on success. So a locked log means that
a build is running, and an unlocked log means that the last build failed or was killed.
"""

import contextlib
import fcntl
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from omnirun.system import disk_cache, resources

_TIME_LIMIT_S = 20 * 60
_COMPILER_BYTES = 3 << 30


def has_failed() -> bool:
    """Whether the last background build failed. If so, build in the foreground, where the user can see why."""
    with contextlib.suppress(OSError), _log().open("rb") as log:
        fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def forget_failure() -> None:
    if has_failed():
        with contextlib.suppress(OSError):
            _log().unlink()


def has_room() -> bool:
    """Whether a second copy of this process and its compilers would fit in memory. If not, the build must wait."""
    return resources.memory_bytes() > 2 * resources.peak_bytes() + _COMPILER_BYTES


def start(tree: dict[str, Any]) -> None:
    """Build for the engine that this config describes, unless a background build is running already."""
    with contextlib.suppress(OSError), _log().open("ab") as log, tempfile.TemporaryFile("w+") as config:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The new process inherits the lock with the file.
        json.dump(tree, config)
        config.seek(0)
        command = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        process = subprocess.Popen(
            command, env=environment, stdin=config, stdout=log, stderr=log, start_new_session=True
        )
        threading.Thread(target=process.wait, daemon=True).start()  # Reap the child if it ends before this process.


def _log() -> Path:
    return disk_cache.root() / "background.log"


def _lower_priority() -> None:
    """Give this process the lowest CPU priority, and make it the first to be killed when memory runs out."""
    os.nice(19)
    # Linux may share CPU time among sessions before it looks at a process's own priority, and this is a new session.
    for name, value in ("autogroup", 19), ("oom_score_adj", 1000):
        with contextlib.suppress(OSError):
            Path("/proc/self", name).write_text(str(value))


def _main() -> None:
    _lower_priority()
    # At the time limit, kill the whole process group, which includes the compilers.
    timer = threading.Timer(_TIME_LIMIT_S, os.killpg, (0, signal.SIGKILL))
    timer.daemon = True
    timer.start()
    logging.basicConfig(level=logging.INFO)

    from omnirun.api.assemble import assemble
    from omnirun.engine.startup.config import EngineConfig

    config = EngineConfig.from_tree(json.load(sys.stdin))
    if not assemble(config).fell_back:
        _log().unlink(missing_ok=True)


if __name__ == "__main__":
    _main()
