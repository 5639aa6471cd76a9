"""Names the piece of a step that a thread is in, such as "backbone" or "sampler".

The compiler reads the name to say how each part runs, and `task=profile` listens for its changes to time them.
"""

import threading
from collections.abc import Callable


class _Current(threading.local):
    name: str | None = None
    listener: Callable[[str, bool], None] | None = None  # is told a section's name, and whether it begins or ends


current = _Current()


class Section:
    """`with Section("sampler"):` marks a block. Sections nest, and one inside another of its name adds nothing."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._outer = current.name
        current.name = self._name
        if current.listener and self._outer != self._name:
            current.listener(self._name, True)

    def __exit__(self, *_: object) -> None:
        current.name = self._outer
        if current.listener and self._outer != self._name:
            current.listener(self._name, False)
