"""A user's code that runs within a step: a sink, a logits processor or a drafter."""

import threading


def blame(culprit: str, error: BaseException) -> str:
    """The message for the one request that `error` fails. Ctrl-C is not the code's doing, so it is raised again."""
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
    return f"{culprit} raised {error!r}"
