"""What the user sees while an engine waits for the compiler."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def build_progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Log one line, and on a terminal show a bar. Yields a function to call with the number of builds done."""
    logger.info("Compiling %s, which later starts will load from the cache.", what)
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = "Compiling", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        bar = progress.add_task(what, total=total)
        yield lambda done: progress.update(bar, completed=done)
