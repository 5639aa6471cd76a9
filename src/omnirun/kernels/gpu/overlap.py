"""Lets a kernel start while the one before it is still running, on cards from Hopper on.

CUDA calls that programmatic dependent launch. A small batch's kernels take a few microseconds each, which is about as
long as a launch and the first read of memory. Started early, a kernel has both behind it when its inputs arrive.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


def can_overlap() -> bool:
    """The `launch_pdl` of a kernel that calls `wait_for_inputs`."""
    return bool(cuda_capability_geq(9))


@triton.jit
def let_next_start():
    if cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_inputs():
    """Until this returns, earlier kernels may still be running. So a program writes nothing, and reads only weights."""
    if cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
