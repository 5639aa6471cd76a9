"""Configs whose annotations are strings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import attrs
from msgspec import Meta

if TYPE_CHECKING:
    from pathlib import Path


@attrs.frozen
class Inner:
    depth: int = 1


@attrs.frozen
class Postponed:
    count: Annotated[int, Meta(ge=1)] = 1
    inner: Inner = Inner()


@attrs.frozen
class Unresolved:
    count: int = 1
    path: Path | None = None
