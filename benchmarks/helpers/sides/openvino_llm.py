"""OpenVINO GenAI's `LLMPipeline`, greedy, on token ids."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino
import openvino_genai

from benchmarks.helpers.sides import Generate


def exported(folder: str, weights: str) -> Path:
    """The checkpoint in OpenVINO's format. It is written once, into the peer's environment."""
    target = Path(sys.prefix) / "models" / f"{Path(folder).name}-{weights}"
    if not (target / "ready").exists():
        command = [Path(sys.prefix) / "bin" / "optimum-cli", "export", "openvino", "--model", folder]
        command += ["--task", "text-generation-with-past", "--weight-format", weights]
        subprocess.run([*command, target], check=True)
        (target / "ready").touch()
    return target


def load(folder: str, weights: str, paged: bool) -> Generate:
    """It computes in its default types, with an 8-bit KV cache. Other choices were no faster."""
    properties = {"ATTENTION_BACKEND": "PA" if paged else "SDPA"}
    if paged:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = 8192  # Its default of 256 slows a prefill by a fifth.
        properties["scheduler_config"] = scheduler
    pipeline = openvino_genai.LLMPipeline(exported(folder, weights), "CPU", **properties)

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        ids = np.array(prompts, dtype=np.int64)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        config = openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        return [len(tokens) for tokens in pipeline.generate(inputs, config).tokens]

    return generate
