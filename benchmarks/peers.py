"""Benchmarks omnirun against qwen-tts and transformers on the CPU, in turns, each in every unquantized dtype."""

import argparse
import statistics
import subprocess
import sys
from importlib.metadata import version

from alternate import Side, Work, alternate, ratio, started

from omnirun import machine
from omnirun.compose import compose

DTYPES = ("bfloat16", "float32")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALKER = ["model=qwen3_tts_0_6b", "model.weights=random"]
WORK = {"speech": Work(1, 24, 25), "text": Work(1, 64, 64)}
# qwen-tts pins an older transformers. Of its other requirements, these are the ones that it imports.
_QWEN_TTS_NEEDS = ["transformers==4.57.3", "accelerate", "einops", "librosa", "onnxruntime", "soundfile", "sox"]


def qwen_tts_python() -> str:
    """An environment for qwen-tts, with the same torch as this one. It is made once."""
    torch_version = version("torch").partition("+")[0]
    folder = machine.cache_root() / "peers" / f"qwen-tts-torch-{torch_version}"
    python = str(folder / "bin" / "python")
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ([f"torch=={torch_version}"], _QWEN_TTS_NEEDS, ["--no-deps", "qwen-tts==0.1.1"]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (folder / "ready").touch()
    return python


def sides(job: str) -> dict[str, Side]:
    if job == "speech":
        runner, model, peer = "ar_mtp", TALKER, "qwen-tts"
        dims, python = compose(["+runner=ar_mtp", *TALKER]).tree["model"]["dims"], qwen_tts_python()
        theirs = [Side("makers_tts", {"dims": dims, "dtype": dtype}, python) for dtype in DTYPES]
    else:
        runner, model, peer = "ar", [f"model.path={SMOLLM2}"], "transformers"
        theirs = [Side("hf_transformers", {"path": SMOLLM2, "dtype": dtype}) for dtype in DTYPES]
    found = {f"{peer} {dtype}": side for dtype, side in zip(DTYPES, theirs, strict=True)}
    for dtype in DTYPES:
        overrides = [*model, f"model.dtype={dtype}", "device=cpu", "compile=inductor"]
        found[f"omnirun {dtype}"] = Side("ours", {"runner": runner, "overrides": overrides})
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORK)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"{machine.processor()}; torch {version('torch')}, transformers {version('transformers')}")
    for job in [args.only] if args.only else WORK:
        work = WORK[job]
        with started(sides(job)) as workers:
            times = alternate(workers, work, args.rounds)
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        best_peer = min((name for name in times if not name.startswith("omnirun")), key=medians.__getitem__)
        print(f"\n{job}: {work}")
        for name, seconds in medians.items():
            rate = work.requests * work.output_tokens / seconds
            figure = f"RTF {12.5 / rate:5.2f}" if job == "speech" else f"{rate:6.1f} tokens/s"
            print(f"  {name:24} {figure}  {ratio(times[best_peer], times[name]):5.2f}x {best_peer}")


if __name__ == "__main__":
    main()
