"""Times matrix kernels against their floor, on the MTP head's shapes, with more weights than any cache holds."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.helpers import ceilings
from omnirun.config.schema import CompileConfig
from omnirun.kernels.packing import format_of
from omnirun.kernels.quantized import quantize
from omnirun.runner.compile.kernel_choice import choose_kernels
from omnirun.runner.compile.policy import BuildPolicy

SHAPES = [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)]
LAYERS = 28
Product = Callable[[Tensor], Tensor]
pack = choose_kernels(BuildPolicy(CompileConfig(mode="eager"), torch.device("cpu")), torch.float32).pack


def ours(weight: Tensor, stored: Tensor) -> Product:
    packed = pack(stored)
    arguments = packed, format_of(packed), len(weight), 1, 1
    op = torch.ops.omnirun.linear_cpu.default
    return lambda x: op(x, *arguments)


def onednn_bfloat16(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def pytorch_int8(weight: Tensor) -> Product:
    """What torchao's weight-only int8 compiles to."""
    levels, scales = (weight * 30).to(torch.int8), weight[:, 0].clone()
    return lambda x: torch._weight_int8pack_mm(x, levels, scales)


def onednn_int8(weight: Tensor) -> Product:
    """With one scale for all inputs, and without the time to round them."""
    packed = torch.ops.onednn.qlinear_prepack((weight * 30).to(torch.int8), None)
    scales, zeros = torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.int64)
    inputs = torch.ones(64, weight.shape[1], dtype=torch.uint8)
    rest = None, 1.0, 0, torch.bfloat16, "none", [], ""
    return lambda x: torch.ops.onednn.qlinear_pointwise(inputs[: len(x)], 1.0, 0, packed, scales, zeros, *rest)


def pytorch_int4(weight: Tensor) -> Product:
    """What torchao's int4 runs on a CPU."""
    packed = torch._convert_weight_to_int4pack_for_cpu((weight * 2 + 8).clamp(0, 15).int(), 1)
    scales = torch.ones(weight.shape[1] // 32, len(weight), 2, dtype=torch.bfloat16)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, 32, scales)


KERNELS: dict[tuple[str, str], Callable[[Tensor], Product]] = {
    # Dividing fills the lower bits, which the kernel would otherwise not have to read.
    ("float32", "omnirun"): lambda weight: ours(weight, weight.float() / 3),
    ("bfloat16 as float32", "omnirun"): lambda weight: ours(weight, weight.float()),
    ("bfloat16", "omnirun"): lambda weight: ours(weight, weight),
    ("int8", "omnirun"): lambda weight: ours(weight, quantize(weight, 8)),
    ("int4", "omnirun"): lambda weight: ours(weight, quantize(weight, 4)),
    ("bfloat16", "PyTorch"): lambda weight: lambda x: F.linear(x, weight),
    ("bfloat16", "oneDNN"): onednn_bfloat16,
    ("int8", "PyTorch"): pytorch_int8,
    ("int8", "oneDNN"): onednn_int8,
    ("int4", "PyTorch"): pytorch_int4,
}


def seconds(products: list[Product], inputs: list[Tensor]) -> float:
    started = time.perf_counter()
    for product, x in zip(products, inputs * LAYERS, strict=True):
        product(x)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 24, 32])
    parser.add_argument("--only", help="a format or a maker, such as int8 or omnirun")
    args = parser.parse_args()
    probes, measured = ceilings.Probes(), []
    print(f"{'time over floor; rows:':32}", *(f"{rows:6}" for rows in args.rows))
    weights = [torch.randn(shape).bfloat16() for shape in SHAPES]
    count = LAYERS * sum(weight.numel() for weight in weights)
    for (kind, maker), make in KERNELS.items():
        if args.only in (None, kind, maker):
            products, ratios = [make(weight.clone()) for weight in weights * LAYERS], []
            for rows in args.rows:
                dtype = torch.float32 if kind.endswith("float32") else torch.bfloat16
                inputs = [torch.randn(rows, width).to(dtype) for _, width in SHAPES]
                pairs = [(probes.measure(), seconds(products, inputs)) for _ in range(15 if maker == "omnirun" else 5)]
                ratios.append(statistics.median(took / now.floor_s(kind, count, rows) for now, took in pairs))
                measured += [now for now, _ in pairs]
            print(f"{kind:19} {maker:12}", *(f"{ratio:6.2f}" for ratio in ratios), flush=True)
    print(ceilings.median(measured))


if __name__ == "__main__":
    main()
