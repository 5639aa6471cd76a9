"""Triton's interpreter, for a machine without a GPU, with a check that kernels stay inside their tensors."""

import dataclasses
import os

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


def install():
    """Before anything imports Triton, which decides at import whether to interpret."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    patch_tensor, launch = interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__
    extents = []

    def patch_index_too(tensor, scope):  # Triton 3.6 converts a loop's bounds in a way that NumPy 2.4 refuses
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def launch_within_bounds(self, *args, **kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert all(x.is_contiguous() for x in tensors)
        extents[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]
        with np.errstate(all="ignore"):  # a GPU does not warn of infinities
            launch(self, *args, **kwargs)

    def bounded(access, mask_index):
        def checked(self, pointers, *args, **kwargs):
            used = pointers.data[np.broadcast_to(args[mask_index].data, pointers.data.shape)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < stop for start, stop in extents), "an access out of bounds"
            return access(self, pointers, *args, **kwargs)

        return checked

    def sort_with_numpy(x, descending):  # the interpreter takes most of a second for a sorting network of 1,024
        values = np.sort(x.handle.data)[:: -1 if descending else 1].copy()
        return tl.tensor(interpreter.TensorHandle(values, x.handle.dtype), x.type)

    tl.sort = sort_with_numpy
    running = interpreter.interpreter_builder  # its overflow checks take half of the time, and only debug builds report
    running.options = dataclasses.replace(running.options, sanitize_overflow=False)
    builder = interpreter.InterpreterBuilder
    builder.create_masked_load = bounded(builder.create_masked_load, 0)
    builder.create_masked_store = bounded(builder.create_masked_store, 1)
    interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__ = patch_index_too, launch_within_bounds
