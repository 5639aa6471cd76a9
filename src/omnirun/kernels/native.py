"""Builds the C++ kernels for this processor on first use, and loads them."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omnirun.kernels import Attention, Kernels, recurrent
from omnirun.kernels.attention import attend_shape
from omnirun.kernels.draw import draw_shape
from omnirun.kernels.packing import Packer
from omnirun.kernels.registry import define_op
from omnirun.kernels.store import store
from omnirun.system import disk_cache, files, machine, resources

DTYPES = (torch.float32, torch.bfloat16)

_FOLDER = Path(__file__).with_name("cpu")
_TORCH = Path(torch.__file__).parent
_FLAGS = ["-O3", "-march=native", "-std=c++20", "-fopenmp", "-fno-trapping-math", "-fno-math-errno"]
_FLAGS += ["-fPIC", "-fvisibility=hidden"]
_SEAL = "sha256"  # the digest that ends each library, where the system's loader does not look
SOURCES = sorted(_FOLDER.glob("*.cpp"))

_loaded: ctypes.PyDLL | None = None  # a process can register the kernels only once
_loading = threading.Lock()


def _linear_shape(x: Tensor, weight: Tensor, format: int, outputs: int, taps: int, dilation: int) -> Tensor:
    return x.new_empty(*x.shape[:-2], x.shape[-2] - (taps - 1) * dilation, outputs)


def _experts_shape(x: Tensor, weight: Tensor, format: int, chosen: Tensor, outputs: int) -> Tensor:
    return x.new_empty(x.shape[0], outputs)


def _decoder_shape(x: Tensor, addresses: Tensor, *_: object) -> Tensor:
    return x.new_empty(len(addresses) + 1, *x.shape)


def _steered_decoder_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(torch.library.get_ctx().new_dynamic_size(), *x.shape)  # it depends on the values of `places`


def _frames_shape(hidden: Tensor, first: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    embeddings = arguments[4]
    return first.new_empty(len(first), len(embeddings)), first.new_empty(3)


def _sample_shape(logits: Tensor, slots: Tensor, *_: object) -> Tensor:
    return slots.new_empty(logits.shape[0])


def _logprobs_shape(logits: Tensor, sampled: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    token_ids = sampled.new_empty(logits.shape[0], 1 + count)
    return token_ids, token_ids.float(), token_ids.clone()


def _conv_shape(x: Tensor, *arguments: Any) -> Tensor:
    stride, bias = arguments[11:13]
    return x.new_empty(x.shape[0], x.shape[1] * stride, len(bias))


define_op(
    "linear_cpu(Tensor x, Tensor weight, int format, int outputs, int taps, int dilation) -> Tensor", _linear_shape
)
define_op("experts_cpu(Tensor x, Tensor weight, int format, Tensor chosen, int outputs) -> Tensor", _experts_shape)
_DECODER_ARGUMENTS = (
    "Tensor x, Tensor addresses, Tensor final_norm, Tensor rope, Tensor(a!) keys, Tensor(b!) values, Tensor tables,"
    " Tensor slots, Tensor positions, int heads, int kv_heads, int inner, int window, float eps"
)
# These are two ops because compiled code calls the first, and its C shims take no optional tensors.
define_op(f"decoder_cpu({_DECODER_ARGUMENTS}) -> Tensor", _decoder_shape)
define_op(
    f"steered_decoder_cpu({_DECODER_ARGUMENTS}, Tensor? places, Tensor? vectors, Tensor? edits, Tensor? columns,"
    " Tensor(c!)? readings) -> Tensor",
    _steered_decoder_shape,
)
define_op(
    "complete_frames_cpu(Tensor hidden, Tensor first, Tensor slots, Tensor positions, int length, Tensor? guesses,"
    " Tensor[] embeddings, Tensor? projection, int projection_format, Tensor? bias, int vocab, int draws_per_position,"
    " Tensor knobs, Tensor seeds, Tensor[] outputs, int[] formats, Tensor[] copy_outputs, int[] copy_formats,"
    " Tensor copy_addresses, Tensor(a!) keys, Tensor(b!) values, Tensor tables, Tensor addresses, Tensor final_norm,"
    " Tensor rope, int heads, int kv_heads, int inner, int window, float eps) -> (Tensor, Tensor)",
    _frames_shape,
)
define_op(
    "conv_cpu(Tensor x, Tensor? frequency, Tensor? gain, bool elu, Tensor(a!)? tails, Tensor slots, Tensor continued,"
    " int dropped, Tensor weight, int format, int taps, int dilation, int stride, Tensor bias, Tensor? residual,"
    " Tensor? transforms, int frames) -> Tensor",
    _conv_shape,
)
_attend = define_op(
    "attend_cpu(Tensor queries, Tensor keys, Tensor values, Tensor tables, Tensor slots, Tensor positions,"
    " Tensor groups, int window, float softcap=0.0) -> Tensor",
    attend_shape,
)
_gelu = define_op("gelu_cpu(Tensor x) -> Tensor", torch.empty_like)
_draw = define_op("draw_cpu(Tensor scores, Tensor knobs, Tensor seeds, Tensor counters) -> Tensor", draw_shape)
_sample = define_op(
    "sample_cpu(Tensor logits, Tensor slots, Tensor positions, int draws_per_position, Tensor scalars, Tensor bias,"
    " Tensor(a!) counts, Tensor stops, Tensor first_stop, Tensor phrases, Tensor(b!) recent, Tensor knobs,"
    " Tensor seeds) -> Tensor",
    _sample_shape,
)
_forbid = define_op("forbid_cpu(Tensor(a!) logits, Tensor allowed) -> ()", lambda logits, allowed: None)
_top_logprobs = define_op(
    "top_logprobs_cpu(Tensor logits, Tensor sampled, int count) -> (Tensor, Tensor, Tensor)", _logprobs_shape
)
_convolve_rows = define_op(f"convolve_rows_cpu{recurrent.CONVOLVE_ROWS_SCHEMA}", recurrent.convolve_rows_shape)
_scan = define_op(f"scan_cpu{recurrent.SCAN_SCHEMA}", recurrent.scan_shape)


def compiler() -> str:
    """The C++ compiler, chosen as Inductor chooses it."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def toolchain() -> tuple[object, ...]:
    """Everything that a build depends on apart from its source, for use in a cache key."""
    return str(torch.__version__), machine.fingerprint(), compiler(), os.environ.get("ATEN_CPU_CAPABILITY")


def library_path() -> Path:
    """Where the kernels' library is, or will be. A damaged one is deleted, so that it is built again."""
    sources = [path.read_bytes() for path in sorted(_FOLDER.iterdir())]
    library = disk_cache.entry("builds", toolchain(), _FLAGS, _SEAL, sources, suffix=".so")
    with contextlib.suppress(OSError):
        if not _is_whole(library):
            discard(library)
    return library


def build(library: Path, report: Callable[[int], None]) -> None:
    """Compiles the sources on all cores, and tells `report` how many are done. Raises OSError."""
    with tempfile.TemporaryDirectory(prefix="omnirun-") as scratch, ThreadPoolExecutor(resources.cores()) as pool:
        objects = [Path(scratch) / f"{source.stem}.o" for source in SOURCES]
        pending = [
            pool.submit(run_compiler, [*_FLAGS, f"-I{_TORCH / 'include'}", "-c", source, "-o", target])
            for source, target in zip(SOURCES, objects, strict=True)
        ]
        for done, future in enumerate(as_completed(pending), start=1):
            future.result()
            report(done)
        link(library, [*_FLAGS, *objects])


def load(library: Path) -> Kernels:
    """Register the built kernels with torch, and return them for one engine. Raises OSError."""
    global _loaded
    with _loading:
        if _loaded is None:
            try:
                load_library(library)
            except OSError:
                discard(library)
                raise
            _loaded = ctypes.PyDLL(str(library))
    attention = Attention.of(store, _attend)
    packer = Packer()
    return Kernels(
        pack=packer.pack,
        attention=lambda shape: attention,
        draw=lambda vocab: _draw,
        sample=_sample,
        forbid=_forbid,
        top_logprobs=_top_logprobs,
        gelu=lambda x: _gelu(x.contiguous()),
        convolve_rows=_convolve_rows,
        scan=_scan,
        start_workers=_loaded.omnirun_start_workers,
        place=packer.place,
        fuses=True,
        fuses_decoder=True,
    )


def library_handle() -> int | None:
    """What `dlopen` gave for the kernels, if this process has loaded them."""
    return _loaded._handle if _loaded else None


def load_library(library: Path) -> None:
    """Load what `link` made. Raises OSError if it is damaged, which the system's loader would answer with a crash."""
    if not _is_whole(library):
        raise OSError(f"{library} is damaged")
    torch.ops.load_library(str(library))


def seal(library: Path) -> None:
    """Append the digest of a library to it. Being in the same file, the two are always replaced together."""
    digest = hashlib.new(_SEAL, library.read_bytes()).digest()
    with library.open("ab") as file:
        file.write(digest)


def _is_whole(library: Path) -> bool:
    content = library.read_bytes()
    hasher = hashlib.new(_SEAL)
    hasher.update(content[: -hasher.digest_size])
    return content.endswith(hasher.digest())


def discard(library: Path) -> None:
    """Delete a library that cannot be loaded, so that the next start builds it again."""
    with contextlib.suppress(OSError):
        library.unlink()


def link(library: Path, arguments: Sequence[str | Path]) -> None:
    """Link a shared library against torch. Even after a crash or a power cut, the file is either whole or absent."""
    library.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(library) as partial:
        run_compiler([*arguments, "-shared", f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-o", partial])
        seal(partial)
        files.sync(partial)
        files.make_read_only(partial)


def run_compiler(arguments: Sequence[str | Path]) -> None:
    run = subprocess.run([compiler(), *arguments], capture_output=True, text=True, errors="replace")
    if run.returncode:
        raise OSError(run.stderr or f"{compiler()} ended with status {run.returncode}")
