"""Saved voices. A voice's file holds the recording itself, so it works with every checkpoint that can clone."""

import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import attrs
import safetensors.numpy
from torch import Tensor

from omnirun.audio.recordings import Reference, read_reference
from omnirun.errors import RequestError
from omnirun.system import files

FORMAT_VERSION = 1


class VoiceExistsError(RequestError):
    """Saving would replace a voice, and the caller did not ask for that."""


@attrs.frozen
class Voice:
    """A voice to clone, as it is saved."""

    source: Reference | Tensor  # a recording, or a speaker embedding that suits only one checkpoint
    text: str | None  # what the recording says


class VoiceFolder:
    """A folder of saved voices, one safetensors file each. Names ignore case. Its methods raise RequestError."""

    def __init__(self, path: str | None) -> None:
        default = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "omnirun" / "voices"
        self.path = files.user_path(path or default).absolute()

    def names(self) -> list[str]:
        return sorted(self._files())

    def find(self, name: str) -> Path | None:
        return self._files().get(_folded(name))

    def metadata(self) -> dict[str, dict[str, str]]:
        """What each voice's file says of it, by name. A damaged one says nothing, and is reported when it is used."""
        return {name: _metadata(path) or {} for name, path in self._files().items()}

    def save(self, name: str, voice: Voice, *, overwrite: bool, notes: Mapping[str, str | None] | None = None) -> Path:
        """Saves the voice, with `notes` in the file's metadata. Returns the file's path.

        Whoever reads the file can clone the voice, so it is private to its owner, as is a folder that is made for it.
        """
        stem = _folded(name)
        if not files.can_name_a_file(stem):
            raise RequestError(f"this voice's name cannot name a file. {files.NAME_RULE}")
        taken = f"there is already a voice {name!r}. Choose another name, or set overwrite."
        path = self.find(name)
        if path:
            _refuse_other_tensors(path)
            if not overwrite:
                raise VoiceExistsError(taken)
        metadata = {"format_version": str(FORMAT_VERSION)}
        texts = {**(notes or {}), "ref_text": voice.text}
        metadata |= {key: text for key, text in texts.items() if text}
        source = voice.source
        if isinstance(source, Reference):
            tensors = {"audio": source.samples}
            metadata["sample_rate"] = str(source.rate)
        else:
            tensors = {"speaker_embedding": source.float().numpy()}
        files.make_folder(self.path, mode=files.PRIVATE_FOLDER)
        path = path or self.path / f"{stem}.safetensors"
        content = safetensors.numpy.save(tensors, metadata)
        try:
            files.write_durably(path, content, overwrite=overwrite, mode=files.PRIVATE_FILE)
        except FileExistsError:  # another process has saved it meanwhile
            raise VoiceExistsError(taken) from None
        return path

    def load(self, name: str) -> Voice:
        path = self._existing(name)
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                version = int(metadata["format_version"])
                if version <= FORMAT_VERSION:
                    if "sample_rate" not in metadata:
                        return Voice(file.get_tensor("speaker_embedding").clone(), None)
                    recording = file.get_tensor("audio"), int(metadata["sample_rate"])
                    return Voice(read_reference(recording), metadata.get("ref_text"))
        except (safetensors.SafetensorError, OSError, KeyError, ValueError):
            raise RequestError(f"{path.name} is damaged, or is not a voice. Save the voice again.") from None
        raise RequestError(f"{path.name} has format version {version}, from a newer omnirun. Upgrade to use it.")

    def delete(self, name: str) -> None:
        path = self._existing(name)
        _refuse_other_tensors(path)
        path.unlink()
        files.sync(self.path)

    def _existing(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise RequestError(f"unknown voice {name!r}. The saved voices are: {', '.join(self.names()) or '(none)'}.")

    def _files(self) -> dict[str, Path]:
        """Returns the files by folded name. A user's name is looked up here, so it cannot point outside the folder."""
        return {_folded(path.stem): path for path in self.path.glob("*.safetensors")}


def _refuse_other_tensors(path: Path) -> None:
    """Raises RequestError if the file is not a voice, since the folder may also hold weights or a job's exports.

    A damaged file passes, so that its voice can be saved again.
    """
    metadata = _metadata(path)
    if metadata is not None and "format_version" not in metadata:
        raise RequestError(f"{path.name} is not a voice, so it is left as it is. Use another name.")


def _metadata(path: Path) -> dict[str, str] | None:
    """Returns None for a damaged file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().lower())
