"""A user's code that runs within a step: a sink, a logits processor or a drafter."""

import threading

from omnirun.errors import Failure


def blame(culprit: str, error: BaseException) -> Failure:
    """The failure of the one request that `error` ends. Ctrl-C is not the code's doing, so it is raised again."""
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
    return Failure("engine", f"{culprit} raised {error!r}")
