"""Finds the config's YAML files, and lists the presets among them."""

from pathlib import Path

_HERE = Path(__file__).parent
# A wheel has conf/ inside the package, and a checkout has it at the repository's root.
CONF = _HERE / "conf" if (_HERE / "conf").is_dir() else _HERE.parents[1] / "conf"
# Each is a config group under runner/.
PARTS = "request_store", "input_batch", "sampler", "hidden_exporter", "mtp_head", "audio_streamer", "capture", "drafter"


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))
