"""Mimi's decoder alone, with its published weights in float32: transformers' in one pass, or omnirun's in chunks."""

import torch
import transformers

from benchmarks.helpers.sides import Generate
from omnirun.config.schema import CompileConfig, ModelConfig
from omnirun.models import Backend, CodecBatch, Reader
from omnirun.models.codecs.mimi.decoder import MimiDecoder
from omnirun.models.codecs.mimi.spec import MimiSpec
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.runner.compile.kernel_choice import choose_kernels
from omnirun.runner.compile.policy import BuildPolicy

MIMI = "kyutai/mimi"
CODEBOOKS = 32
MAX_FRAMES = 2048


def load(chunk: int | None) -> Generate:
    """Without `chunk`, this is transformers. It makes up the codes, and reads nothing from the prompts."""
    decode = _in_chunks(chunk) if chunk else _in_one_pass()

    @torch.inference_mode()
    def generate(prompts: list[list[int]], count: int) -> list[int]:
        codes = torch.randint(2048, (len(prompts), count, CODEBOOKS))
        return [len(samples) // 1920 for samples in decode(codes)]

    return generate


def _in_one_pass():
    model = transformers.MimiModel.from_pretrained(MIMI).eval()
    return lambda codes: model.decode(codes.transpose(1, 2)).audio_values[:, 0]


def _in_chunks(chunk: int):
    cpu = torch.device("cpu")
    checkpoint = find_checkpoint(ModelConfig(path=MIMI), with_weights=True)
    kernels = choose_kernels(BuildPolicy(CompileConfig(mode="eager"), cpu), torch.float32)
    reader = Reader(checkpoint.weights(), Backend(device=cpu, dtype=torch.float32, kernels=kernels))
    decoder = MimiDecoder(checkpoint.read("config", MimiSpec), reader, CODEBOOKS, MAX_FRAMES)

    def decode(codes: torch.Tensor) -> torch.Tensor:
        state = decoder.new_state(len(codes), chunk)
        slots = torch.arange(len(codes))
        pieces = []
        for start in range(0, codes.shape[1], chunk):
            starts = torch.full_like(slots, start)
            batch = CodecBatch(codes[:, start : start + chunk], slots, starts, seeds=slots)
            pieces.append(decoder.decode(batch, state))
        return torch.cat(pieces, 1)

    return decode
