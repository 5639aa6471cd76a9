"""Finds the config's YAML files, and lists the presets among them."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has conf/ inside the package, and a checkout has it at the repository's root.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))
