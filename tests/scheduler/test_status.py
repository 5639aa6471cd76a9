"""A request's status changes only by the events that the manual lists."""

import re
from pathlib import Path

import pytest

from omnirun.scheduler.status import Event, RequestStatus

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def documented():
    """(event, status before) -> status after, from the manual's table."""
    table = {}
    for event, before, after in re.findall(r"^\| `([A-Z]+)` \| (.+?) \| (.+?) \|", PAGE.read_text(), re.MULTILINE):
        befores, afters = re.findall(r"`(\w+)`", before), re.findall(r"`(\w+)`", after)
        if before == "any other":
            befores = [status.name for status in RequestStatus if status.name not in afters]
            afters *= len(befores)
        table |= {(event, old): new for old, new in zip(befores, afters, strict=True)}
    return table


@pytest.mark.parametrize("event", Event)
def test_the_transitions_are_those_of_the_manual(event):
    table = documented()
    for status in RequestStatus:
        if (event.name, status.name) in table:
            assert status.after(event).name == table[event.name, status.name]
        else:
            with pytest.raises(RuntimeError, match=f"{status.name} cannot {event.name}"):
                status.after(event)
