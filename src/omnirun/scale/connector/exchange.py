"""A folder through which engines pass tensors, as safetensors files named by what they were computed from."""

import contextlib
import json
import logging
import os
import zlib
from collections import OrderedDict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from omnirun.system import files

logger = logging.getLogger(__name__)

_SUFFIX = ".transfer.safetensors"


class TransferError(Exception):
    """A transfer is there, and cannot be used."""


class Exchange:
    def __init__(self, folder: Path, max_bytes: int, identity: dict[str, object]) -> None:
        """A file is taken only from an engine of the same user, with the same `identity`."""
        self._folder = folder
        self._max_bytes = max_bytes
        self._identity = json.loads(json.dumps(identity))  # as it will be read back from a file
        folder.mkdir(files.PRIVATE_FOLDER, parents=True, exist_ok=True)
        found = []
        for path in folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                found.append((stat.st_mtime_ns, path, stat.st_size))
        self._sizes = OrderedDict((path, size) for _, path, size in sorted(found))  # the oldest first
        self._total = sum(self._sizes.values())
        self._warned_full = False

    def send(self, digest: bytes, tensors: dict[str, Tensor]) -> None:
        """Write a transfer, and delete the oldest ones if it needs their room. Raises OSError."""
        tensors = {name: x.to("cpu").contiguous() for name, x in tensors.items()}
        metadata = {"identity": json.dumps(self._identity), "checksum": _checksum(digest, tensors)}
        content = safetensors.torch.save(tensors, metadata)
        path = self._path(digest)
        self._total -= self._sizes.pop(path, 0)
        while self._sizes and self._total + len(content) > self._max_bytes:
            oldest, size = self._sizes.popitem(last=False)
            self._total -= size
            oldest.unlink(missing_ok=True)
            if not self._warned_full:
                self._warned_full = True
                logger.warning("%s has reached connector.max_mb: its oldest transfers go, read or not", self._folder)
        files.write_bytes(path, content, mode=files.PRIVATE_FILE)
        self._sizes[path] = len(content)
        self._total += len(content)

    def receive(self, digest: bytes) -> dict[str, Tensor] | None:
        """None if there is no such file. Raises TransferError."""
        path = self._path(digest)
        try:
            with path.open("rb") as file:
                # Others may be able to write to a folder that omnirun did not make, such as /dev/shm itself.
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise TransferError(f"{path} belongs to another user")
                content = file.read()  # not mapped: a mapped file that shrinks kills its reader
            tensors = safetensors.torch.load(content)
            header_size = int.from_bytes(content[:8], "little")
            metadata = json.loads(content[8 : 8 + header_size])["__metadata__"]
            theirs = dict(json.loads(metadata["identity"]))
            checksum = metadata["checksum"]
        except FileNotFoundError:
            return None
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise TransferError(f"{path} cannot be read ({error})") from None
        if different := [name for name, own in self._identity.items() if theirs.get(name) != own]:
            raise TransferError(f"{path} is from an engine with another {' and '.join(different)}")
        if checksum != _checksum(digest, tensors):
            raise TransferError(f"{path} is damaged")
        return tensors

    def _path(self, digest: bytes) -> Path:
        return self._folder / f"{digest.hex()}{_SUFFIX}"


def _checksum(digest: bytes, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(digest)
    for name, x in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {x.dtype} {list(x.shape)}".encode(), total)
        if x.numel():
            total = zlib.crc32(x.flatten().view(torch.uint8).numpy().data, total)
    return str(total)
