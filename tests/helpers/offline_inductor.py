"""Builds Inductor's CUDA code for an H100 that is not there. Run with an engine's overrides; it prints that code.

The engine is made of fake tensors, which have shapes and no values. Each fused function is traced, lowered and
compiled to cubins as on a GPU, and then only its shapes are worked out.
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode

from omnirun.api import assemble
from omnirun.config.compose import compose
from omnirun.engine.startup.config import EngineConfig
from omnirun.kernels.gpu import choice
from omnirun.models import AttentionMetadata
from omnirun.runner.compile import torch_private
from omnirun.runner.runner import Runner
from tests.helpers.offline_driver import Driver
from tests.helpers.simulated_cuda import CUDA, idle_device_guard

H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)
WITHOUT_A_CARD = {"compile_threads": 1, "use_static_cuda_launcher": False, "joint_graph_constant_folding": False}


def sizes_as_if_real(shape_env, size, stride, offset, source, **marks):
    """From torch 2.13, Dynamo ignores the marks on a fake tensor's dimensions."""
    return shape_env._create_symbolic_sizes_strides_storage_offset(
        size, stride, offset, [False] * len(size), source, **marks
    )


class Build:
    """Stands in for a compiled function. Its first call generates `code`, and later ones work out shapes alone."""

    def __init__(self, function):
        self.function, self.code = function, ""

    def __call__(self, *args):
        if self.code:
            return self.function(*args)
        return torch.compile(self.function, backend=self._generate, fullgraph=True, dynamic=False)(*args)

    def _generate(self, graph, inputs):
        from torch._inductor.compile_fx import compile_fx

        saved = []
        with mock.patch("torch._inductor.graph.GraphLowering.save_output_code", saved.append):
            compile_fx(graph, inputs, config_patches=torch_private.OPTIONS)
        self.code = saved[-1]
        return graph.forward


def new_mtp_cache(context):
    mtp = context.model.speech.mtp
    return mtp.decoder.new_cache(context.num_slots, len(mtp.embeddings))


def profile_with_the_mtp_decoder(runner, profile=Runner.profile):
    """Fake tensors only work out the shape of the op that calls that decoder, so this runs the op's own code."""
    if speech := runner.context.model.speech:
        decoder = speech.mtp.decoder
        cache = new_mtp_cache(runner.context)
        slots = torch.arange(runner.context.num_slots, device=CUDA)
        x = slots.new_zeros(1, decoder.spec.hidden_size, dtype=decoder.dtype)
        metadata = AttentionMetadata(slots[:, None], slots[:1], slots[:1], torch.tensor([[1, 1, 1]]))
        op = torch.ops.omnirun.run_decoder.default
        op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, x, cache.handle, *metadata, 1)
    return profile(runner)


@contextlib.contextmanager
def offline_engine(overrides, cubins=True):
    """Yields an engine's assembly and its builds. Without `cubins`, Triton does not compile Inductor's kernels."""
    triton.runtime.driver.set_active(Driver(90))
    builds = []

    def build_only(function, device):
        builds.append(Build(function))
        return builds[-1]

    stand_ins = {
        "torch._C._cuda_getCurrentRawStream": lambda device: 0,
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.set_device": lambda device: None,
        "torch.cuda._exchange_device": lambda index: -1,
        "torch.cuda._maybe_exchange_device": lambda index: -1,
        "torch.cuda.get_device_properties": lambda device=None: H100,
        "torch.cuda.get_device_capability": lambda device=None: (9, 0),
        "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": lambda device=None: H100,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": lambda device=None: H100,
        "torch._dynamo.device_interface.CudaInterface.is_available": lambda: True,
        "torch._dynamo.device_interface.CudaInterface.current_device": lambda: 0,
        "torch._dynamo.device_interface.CudaInterface.exchange_device": lambda index: -1,
        "torch._dynamo.device_interface.CudaInterface.maybe_exchange_device": lambda index: -1,
        "torch._dynamo.device_interface.CudaInterface.synchronize": lambda device=None: None,
        "omnirun.system.machine.choose_device": lambda name, **_: CUDA,
        "omnirun.system.machine.own_modes": lambda device: contextlib.nullcontext(),
        "omnirun.system.machine.memory_bytes": lambda device: H100.total_memory,
        "omnirun.runner.compile.torch_private.compile_without_guards": build_only,
        "torch._dynamo.device_interface.CudaInterface.is_bf16_supported": lambda **_: True,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": lambda: None,
        "torch.fx.experimental.symbolic_shapes.ShapeEnv.transfer_symbols_from_foreign_shape_env": sizes_as_if_real,
        "omnirun.runner.parts.capture.GraphRecorder": lambda device: lambda run: run,  # a replay calls the unit again
        "torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT": 3,  # so that the host can read an attention group
    }
    stand_ins["omnirun.runner.runner.Runner.profile"] = profile_with_the_mtp_decoder
    for name in vars(choice):
        if name.startswith("check_"):  # a kernel's check at warm-up needs values
            stand_ins[f"{choice.__name__}.{name}"] = lambda *_: None
    if not cubins:
        stand_ins["torch._inductor.runtime.triton_heuristics.CachingAutotuner.precompile"] = lambda *_, **__: None
    config = EngineConfig.from_tree(compose([*overrides, "model.weights=random", "compile=inductor"]))
    with contextlib.ExitStack() as stack:
        for target, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(target, stand_in, create=True))
        stack.enter_context(torch._inductor.config.patch(WITHOUT_A_CARD))
        for context in (idle_device_guard(), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True)):
            stack.enter_context(context)
        yield assemble.assemble(config), builds


def main(overrides):
    with offline_engine(overrides) as (_, builds):
        for build in builds:
            print(build.code)


if __name__ == "__main__":
    main(sys.argv[1:])
