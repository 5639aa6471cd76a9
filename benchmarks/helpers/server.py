"""Starts a real server on loopback, for the reports that load one."""

import contextlib
import re
import subprocess
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def running_server(runner: str, overrides: list[str]) -> Iterator[tuple[int, subprocess.Popen]]:
    """Gives the server's port and its process. None of the server's output reaches the report's."""
    command = sys.executable, "-m", "omnirun", f"+runner={runner}", "task=serve", "server.port=0", *overrides
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (ready := re.search(r"Serving on .*:(\d+)", line := process.stderr.readline())):
                if not line or line.startswith("error"):
                    sys.exit(line or "the server did not start")
            # The access log would fill a pipe that nobody reads, and then the server would block.
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield int(ready[1]), process
        finally:
            process.terminate()
