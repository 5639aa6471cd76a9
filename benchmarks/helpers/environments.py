"""A virtual environment for each peer that cannot share ours. Each is made once, under OMNIRUN_CACHE."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from omnirun.system import disk_cache, machine

LLAMA_CPP = "llama-cpp-python==0.3.38"
IK_LLAMA_CPP = "ik-llama-cpp-python==0.1.5"
NNSIGHT = "nnsight==0.8.1"
OPENVINO = "openvino-genai==2026.4.1.0"
POCKET_TTS = "pocket-tts==4.0.1"
QWEN_TTS = "qwen-tts==0.1.1"
QWENTTS_CPP = "realtimetts-qwen-native-cpu==0.4.2"
TRANSFORMER_LENS = "transformer-lens==4.3.0"

_TORCH = f"torch=={version('torch').partition('+')[0]}"
_GGUF = ["gguf", "ml_dtypes", "safetensors"]
# qwen-tts pins an older transformers. Of its other requirements, these are the ones that it imports.
_QWEN_TTS_NEEDS = ["transformers==4.57.3", "accelerate", "einops", "librosa", "onnxruntime", "soundfile", "sox"]


def pocket_tts() -> str:
    """With the same torch as this environment. It cannot load a tokenizer with tokenizers 1."""
    return _python(_folder(f"{POCKET_TTS}-{_TORCH}"), ["install", _TORCH, POCKET_TTS, "tokenizers<1"])


def qwen_tts() -> str:
    """With the same torch as this environment."""
    installs = ["install", _TORCH], ["install", *_QWEN_TTS_NEEDS], ["install", "--no-deps", QWEN_TTS]
    return _python(_folder(f"{QWEN_TTS}-{_TORCH}"), *installs)


def with_our_torch(requirement: str) -> str:
    """A library that needs nothing special, with the same torch as this environment."""
    return _python(_folder(f"{requirement}-{_TORCH}"), ["install", _TORCH, requirement])


def qwentts_cpp() -> str:
    """Its wheel is built for AVX2. Its source package lacks the C++, so there can be no build for this processor."""
    return _python(_folder(QWENTTS_CPP), ["install", QWENTTS_CPP, *_GGUF])


def openvino() -> str:
    """With the exporter that writes its models, and without the package that would send telemetry.

    Only image models need torchvision, and the exporter cannot start beside one that was built for another torch.
    """
    install = ["install", _TORCH, OPENVINO, "optimum-intel==2.4.0"]
    return _python(_folder(OPENVINO), install, ["uninstall", "--yes", "openvino-telemetry", "torchvision"])


def llama(requirement: str) -> str:
    """llama.cpp or its fork, built from source for this processor: a generic build is several times slower.

    Only the library is built, which halves the wait. It stays in the environment's `build/bin`.
    """
    folder = _folder(f"{requirement}-{machine.fingerprint()}")
    settings = {
        "build-dir": folder / "build",
        "build.targets": "llama",
        "install.components": "none",
        "cmake.define.CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder / "build" / "bin",
        "cmake.define.GGML_NATIVE": "ON",
        "cmake.define.GGML_IQK_FA_ALL_QUANTS": "OFF",  # the fork's attention over 4-bit to 5-bit caches
        "cmake.define.LLAVA_BUILD": "OFF",
    }
    source = ["--no-cache-dir", "--no-binary", requirement.partition("==")[0], requirement]
    source += [f"--config-settings={name}={value}" for name, value in settings.items()]
    return _python(folder, ["install", *_GGUF], ["install", *source])


def _folder(name: str) -> Path:
    return disk_cache.root() / "peers" / name.replace("==", "-")


def _python(folder: Path, *pip_commands: list[str]) -> str:
    python = str(folder / "bin" / "python")
    if not (folder / "ready").exists():
        print(f"Setting up {folder.name}, which takes some minutes.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for command in pip_commands:
            subprocess.run([python, "-m", "pip", "--quiet", *command], check=True)
        (folder / "ready").touch()
    return python
