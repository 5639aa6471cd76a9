"""Builds the attention kernels and the copy of hidden states for a GPU that is not there, and describes each build.

Run with a compute capability and the names of cases. It prints, for each case, the builds that its launches caused.
"""

import functools
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from omnirun.kernels.gpu import attention, copy_rows
from tests.helpers.offline_driver import Driver

# Query heads, KV heads, head size, dtype, window, soft cap, and the rows of each sequence in the first launch.
CASES = {
    "talker": (16, 8, 128, torch.bfloat16, 0, 0.0, 2048),
    "gemma2": (8, 4, 256, torch.bfloat16, 4096, 50.0, 2048),
    "float32": (16, 8, 128, torch.float32, 0, 0.0, 2048),
    "float16": (8, 4, 256, torch.float16, 0, 0.0, 2048),
    "codec": (16, 16, 64, torch.float32, 72, 0.0, 8),
}


def launch_attention(heads, kv_heads, dim, dtype, window, softcap, length):
    """The second launch differs in all that changes from step to step, and so must need no build of its own."""
    for sequences, rows, block_size, pages, offset in (1, length, 16, 2048, 0), (3, length - 1, 79, 1, 1):
        queries = torch.empty(sequences * rows, heads, dim, dtype=dtype)
        cache = torch.empty(1, kv_heads, block_size, dim, dtype=dtype)
        index = torch.empty(offset + len(queries), dtype=torch.int64)[offset:]
        tables, groups = torch.empty(1, pages, dtype=torch.int64), torch.tensor([[sequences, rows, 4096]])
        attention.attend(queries, cache, cache, tables, index, index, groups, window, softcap)


def launch_copy():
    for rows, max_rows in (3, 4), (1, 2048):
        states = [torch.empty(rows, 2048, dtype=torch.bfloat16) for _ in range(28)]
        target = torch.empty(28, max_rows, 2048, dtype=torch.bfloat16)
        copy_rows.copy_rows(states, target, torch.empty(rows, dtype=torch.int64))


def main(capability, names):
    driver = Driver(80)
    driver.target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    launches = {name: functools.partial(launch_attention, *case) for name, case in CASES.items()}
    launches["copy"] = launch_copy
    report = {}
    for name in names:
        driver.built.clear()
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            launches[name]()
            ptx = "".join(path.read_text() for path in Path(folder).rglob("*.ptx"))
        report[name] = {
            "kernels": [kernel["name"] for kernel in driver.built],
            "shared_bytes": max(kernel["shared_bytes"] for kernel in driver.built),
            "tensor_cores": "mma." in ptx,
            "float32_products": len(re.findall(r"\b(?:fma|mul)(?:\.rn)?\.f32\b", ptx)),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
