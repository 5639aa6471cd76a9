"""What a job must know of its model before it starts an engine."""

import contextlib
import logging
from typing import NamedTuple

import attrs
import msgspec

from omnirun.config.schema import ModelConfig
from omnirun.engine.startup.config import EngineConfig
from omnirun.jobs.identity.named_files import named_files
from omnirun.jobs.identity.own_code import code_digests
from omnirun.models import registry
from omnirun.models.loading.backend import Backend, LayerShard
from omnirun.models.loading.fingerprints import fingerprint
from omnirun.system import disk_cache, files, machine

logger = logging.getLogger(__name__)


class Outline(NamedTuple):
    speaks: bool
    codec_paths: list[str]  # The checkpoints that its loader asks for apart from its own.


def speaks(stage: EngineConfig, device: str) -> bool | None:
    """Whether the stage's model is a talker, or None if its loader fails."""
    if "mtp_head" in stage.parts:
        return True
    if stage.model.loader:
        outline = _outline(stage, device)
        return outline.speaks if outline else None
    return stage.model.codec_path is not None  # Without an MTP head, only this makes one of our families speak.


def default_codecs(stage: EngineConfig, device: str) -> list[str]:
    """The codec checkpoints that the model loads although its config does not name them."""
    if stage.model.codec_path is not None:
        return []
    if stage.model.loader:
        outline = _outline(stage, device)
        return outline.codec_paths if outline else []
    return registry.default_codecs(stage.model) if "mtp_head" in stage.parts else []


def _outline(stage: EngineConfig, device: str) -> Outline | None:
    """Only a user's loader itself can tell what it loads, so it is called once, and the answer is cached."""
    model = stage.model
    settings = attrs.asdict(model)
    code = code_digests({"model": settings})
    note = disk_cache.entry("notes", settings, code, named_files(model.loader), fingerprint(model), suffix=".json")
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(note.read_bytes(), type=Outline)
    outline = _ask_loader(model, device, has_mtp_head="mtp_head" in stage.parts)
    if outline:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(note, msgspec.json.encode(outline))
    return outline


def _ask_loader(model: ModelConfig, device_name: str, *, has_mtp_head: bool) -> Outline | None:
    """Returns None if the loader fails. The engine's start then says why."""
    device = machine.choose_device(device_name)
    whole = Backend(device=device, dtype=machine.choose_dtype(model.dtype, device))
    without_layers = attrs.evolve(whole, shard=LayerShard(lambda depth: range(0), whole))
    for backend in without_layers, whole:  # A loader may refuse to leave layers out.
        codec_paths: list[str] = []
        try:
            with machine.own_modes(device):
                loaded = registry.load_model(model, backend, has_mtp_head=has_mtp_head, codec_paths=codec_paths)
            return Outline(loaded.speech is not None, codec_paths)
        except Exception:
            logger.debug("model.loader failed before the engine's start", exc_info=True)
    return None
