"""A folder through which engines pass tensors, as safetensors files named by what they were computed from."""

import contextlib
import hashlib
import json
import zlib
from collections import OrderedDict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from omnirun import files
from omnirun.request.result import metadata_of

_SUFFIX = ".transfer.safetensors"
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class TransferError(Exception):
    pass


class Exchange:
    def __init__(self, folder: Path, max_bytes: int, identity: dict[str, object]) -> None:
        """A file is taken only from an engine with the same `identity`."""
        self._folder, self._max_bytes, self._identity = folder, max_bytes, json.loads(json.dumps(identity))
        folder.mkdir(parents=True, exist_ok=True)
        found = []
        for path in folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                found.append(((stat := path.stat()).st_mtime_ns, path, stat.st_size))
        self._sizes = OrderedDict((path, size) for _, path, size in sorted(found))
        self._total = sum(self._sizes.values())

    def send(self, digest: bytes, tensors: dict[str, Tensor]) -> None:
        """Raises OSError. The oldest files make room."""
        tensors = {name: x.to("cpu").contiguous() for name, x in tensors.items()}
        metadata = {"identity": json.dumps(self._identity), "checksum": _checksum(digest, tensors)}
        content, path = safetensors.torch.save(tensors, metadata), self._path(digest)
        self._total -= self._sizes.pop(path, 0)
        while self._sizes and self._total + len(content) > self._max_bytes:
            oldest, size = self._sizes.popitem(last=False)
            self._total -= size
            oldest.unlink(missing_ok=True)
        files.write_bytes(path, content)
        self._sizes[path] = len(content)
        self._total += len(content)

    def receive(self, digest: bytes) -> dict[str, Tensor] | None:
        """None if there is no such file. Raises TransferError."""
        try:
            content = (
                path := self._path(digest)
            ).read_bytes()  # not mapped: a mapped file that shrinks kills the reader
            tensors = safetensors.torch.load(content)
            metadata = metadata_of(content)
            theirs, checksum = dict(json.loads(metadata["identity"])), metadata["checksum"]
        except FileNotFoundError:
            return None
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise TransferError(f"{self._path(digest)} cannot be read ({error})") from None
        if different := [name for name, own in self._identity.items() if theirs.get(name) != own]:
            raise TransferError(f"{path} is from an engine with another {' and '.join(different)}")
        if checksum != _checksum(digest, tensors):
            raise TransferError(f"{path} is damaged")
        return tensors

    def _path(self, digest: bytes) -> Path:
        return self._folder / f"{digest.hex()}{_SUFFIX}"


def sampled_digest(paths: list[Path]) -> str:
    """The same for any copy of these files. Of a large one it reads a megabyte, spread evenly."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(b"%d" % (size := path.stat().st_size))
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _checksum(digest: bytes, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(digest)
    for name, x in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {x.dtype} {list(x.shape)}".encode(), total)
        total = zlib.crc32(x.flatten().view(torch.uint8).numpy().data, total) if x.numel() else total
    return str(total)
