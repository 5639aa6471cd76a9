"""Builds the Triton kernels for a GPU that is not there. Run with a compute capability; it prints what was built.

The kernels are launched by their own ops, on tensors of the published models' shapes that have no memory.
"""

import itertools
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from omnirun.kernels.gpu import attention, draw, experts, products, short_attention, store
from omnirun.kernels.linear import Linear

# Query heads, KV heads, head size, whether queries and keys are normed, and the window.
DECODERS = {"talker": (16, 8, 128, True, 0), "smollm2": (9, 3, 64, False, 0), "codec": (16, 16, 64, False, 72)}
MIXTURES = (2048, 768, 8), (1024, 384, 6)  # Qwen3-Omni's widths, and the experts for each row
# The hidden size, the outputs of q, k and v together, those of attention, the MLP's size, and whether all have biases.
LAYERS = {
    "talker": (2048, 4096, 2048, 6144, False),
    "mtp_head": (1024, 4096, 2048, 3072, False),
    "smollm2_with_biases": (576, 960, 576, 1536, True),
}
VOCABULARIES = 2048, 3072, 49152, 151936


class Driver:
    """Whatever is launched is compiled, and does nothing."""

    def __init__(self, capability):
        self.built, self.target = [], GPUTarget("cuda", capability, 32)
        limits = {"max_shared_mem": {75: 64, 80: 163, 90: 227}[capability] * 1024}
        self.utils = SimpleNamespace(get_device_properties=lambda device: limits, load_binary=self._load)

    def _load(self, name, cubin, shared_bytes, device):
        self.built.append({"name": name, "magic": cubin[:4].hex(), "shared_bytes": shared_bytes})
        return 1, 1, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        return lambda *args: None

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launch_decoder(name, dtype, rows, block_size, pages, offset):
    heads, kv_heads, dim, normed, window = DECODERS[name]
    qkv = torch.empty(rows, heads + 2 * kv_heads, dim, dtype=dtype)
    norm = torch.empty(heads + kv_heads, dim, dtype=dtype) if normed else None
    cache = torch.empty(1, kv_heads, block_size, dim, dtype=dtype)
    index = torch.empty(offset + rows, dtype=torch.int64)[offset:]
    places = cache, cache, torch.empty(1, pages, dtype=torch.int64), index, index
    queries = store.store(qkv, norm, torch.empty(1, 2, dim // 2), 1e-6, *places)
    attention.attend(queries, *places, torch.tensor([[rows, 1, 4096]]), window)


def launch_mtp_head(dtype, batch):
    norm, cache = torch.empty(24, 128, dtype=dtype), torch.empty(1, 8, 16, 128, dtype=dtype)
    for length in (1, 2):
        qkv, index = torch.empty(batch * length, 32, 128, dtype=dtype), torch.empty(batch * length, dtype=torch.int64)
        places = cache, cache, index[:, None], index, index, torch.tensor([[batch, length, 16]])
        short_attention.store_and_attend(qkv, norm, torch.empty(16, 2, 64), 1e-6, *places, 0)


def launch_products(name, dtype, rows):
    width, qkv, attended, inner, bias = LAYERS[name]

    def layer(outputs, inputs):
        weight = torch.empty(outputs, inputs, dtype=dtype)
        return Linear(weight, torch.empty(outputs, dtype=dtype) if bias else None, outputs)

    x, norm = torch.empty(rows, width, dtype=dtype), torch.empty(width, dtype=dtype)
    products.project(x, layer(qkv, width), norm=norm, eps=1e-6)
    products.project(torch.empty(rows, attended, dtype=dtype), layer(width, attended), residual=x)
    gated = products.project(x, layer(2 * inner, width), norm=norm, eps=1e-6, gated=True)
    products.project(gated, layer(width, inner), residual=x)


def launch_all(capability, rows, *layout):
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    for name in DECODERS:
        launch_decoder(name, torch.float32 if name == "codec" else dtype, rows, *layout)
    launch_mtp_head(dtype if capability >= 80 else torch.float32, rows)
    for name, own_rows in itertools.product(LAYERS, (1, rows)):
        launch_products(name, dtype if capability >= 80 else torch.float32, own_rows)
    for width, inner, top_k in MIXTURES:
        weights = torch.empty(128, 2 * inner, width, dtype=dtype), torch.empty(128, width, inner, dtype=dtype)
        experts.mix(torch.empty(rows, width, dtype=dtype), torch.zeros(rows, 128), *weights, inner, top_k, True)
    for vocab in VOCABULARIES:
        index = torch.empty(layout[-1] + rows, dtype=torch.int64)[layout[-1] :]
        draw.draw(torch.empty(rows, vocab), torch.empty(rows, 3), index, index)
    logits = torch.empty(rows, 2048, dtype=dtype if capability >= 80 else torch.float32)
    draw.draw_code(logits, index, index, index, index, torch.empty(rows, 3), index, logits.new_empty(2048, 1024))


def main(capability):
    triton.runtime.driver.set_active(driver := Driver(capability))
    for rows in (2, 512):
        launch_all(capability, rows, 16, 2048, 0)
    first = driver.built.copy()
    for rows, *layout in (1, 1, 1, 1), (7, 79, 3, 1), (48, 32, 16, 0):
        launch_all(capability, rows, *layout)
    print(json.dumps({"first": first, "later": driver.built[len(first) :]}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
