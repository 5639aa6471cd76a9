"""One side's process, which runs only while it is being asked something."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from omnirun.regression.launch import Launch

_GRACE_S = 10  # for tearing fixtures down, before the process is killed
# The worker comes from this copy of omnirun, because the ref may be a commit of omnirun that lacks it.
_START = "import sys; sys.path.insert(0, sys.argv[1]); from omnirun.regression.worker import main; main(sys.argv[2])"
_IMPORT_FOLDER = Path(__file__).parents[2]


class SideLostError(Exception):
    """A side's process has ended or hangs."""

    def __init__(self, side: "Side", reason: str) -> None:
        super().__init__(reason)
        self.side = side


class Side:
    """A `worker`, in a process group of its own with whatever it starts.

    The whole group is suspended between its turns. Waiting on a pipe would not be enough, because OpenMP threads spin
    after their work, and a fixture's threads and servers would take cores from the other side.
    """

    def __init__(self, launch: Launch, scratch: Path, variables: dict[str, str], timeout_s: float) -> None:
        self.launch = launch
        self._timeout_s = timeout_s
        self._answered = True
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._log = self._scratch / "log"
        self._connection, theirs = multiprocessing.Pipe()
        environment = {**variables, **os.environ, "PWD": str(launch.folder)}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, launch.python_path))
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(_IMPORT_FOLDER), str(theirs.fileno())],
                cwd=launch.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        # A suspended process cannot notice that pytest has died. This shell does, as the end of its input.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", f"read line; kill -s KILL -- -{self._process.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def collect(self) -> tuple[set[str], dict[str, str]]:
        """Start pytest. Returns the keys of its tests, and the error of each file or folder that it cannot collect."""
        launch = self.launch
        own_folders = [f"--basetemp={self._scratch / 'tmp'}", f"--override-ini=cache_dir={self._scratch / 'cache'}"]
        keys, errors = self.ask((launch.root, [*launch.arguments, *own_folders], launch.sys_path, launch.files))
        return keys, errors

    def ask(self, message: object) -> Any:
        """Let the process run until it replies. Raises SideLostError."""
        self._answered = False
        self._signal(signal.SIGCONT)
        deadline = time.monotonic() + self._timeout_s
        try:
            self._connection.send(message)
            while not self._connection.poll(min(self._timeout_s, 1)):
                if self._process.poll() is not None:  # A child that it forked may still hold the pipe open.
                    raise EOFError
                if time.monotonic() > deadline:
                    raise SideLostError(self, f"gave no answer in {self._timeout_s:g} s (--against-timeout)")
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise SideLostError(self, self._last_words()) from None
        self._signal(signal.SIGSTOP)
        self._answered = True
        return reply

    def close(self) -> None:
        try:
            self._connection.close()
            if not self._answered:
                self._signal(signal.SIGINT)
            self._signal(signal.SIGCONT)
            self._wait()
        finally:
            self._watchdog.communicate()
            self._process.wait()

    def _last_words(self) -> str:
        self._wait()
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return "\n".join([f"ended with status {self._process.returncode}", *lines[-12:]])

    def _wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal an ended process.
            os.killpg(self._process.pid, number)
