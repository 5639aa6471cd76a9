"""A virtual environment for each peer that cannot share ours. Each is made once, under OMNIRUN_CACHE."""

import os
import subprocess
import sys
from importlib.metadata import version

from omnirun.system import disk_cache, machine

LLAMA_CPP, QWEN_TTS = "llama-cpp-python==0.3.38", "qwen-tts==0.1.1"
# qwen-tts pins an older transformers. Of its other requirements, these are the ones that it imports.
_QWEN_TTS_NEEDS = ["transformers==4.57.3", "accelerate", "einops", "librosa", "onnxruntime", "soundfile", "sox"]


def qwen_tts() -> str:
    """With the same torch as this environment."""
    torch = f"torch=={version('torch').partition('+')[0]}"
    return _python(f"{QWEN_TTS}-{torch}", [torch], _QWEN_TTS_NEEDS, ["--no-deps", QWEN_TTS])


def llama_cpp() -> str:
    """Built from source for this processor: a generic build is several times slower."""
    source = ["--no-cache-dir", "--no-binary", "llama-cpp-python", LLAMA_CPP]
    return _python(f"{LLAMA_CPP}-{machine.fingerprint()}", [*source, "gguf", "ml_dtypes", "safetensors"])


def _python(name: str, *installs: list[str]) -> str:
    folder = disk_cache.root() / "peers" / name.replace("==", "-")
    python = str(folder / "bin" / "python")
    if not (folder / "ready").exists():
        print(f"Setting up {folder.name}, which takes some minutes.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        environment = {**os.environ, "CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"}
        for packages in installs:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], env=environment, check=True)
        (folder / "ready").touch()
    return python
