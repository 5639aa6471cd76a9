import pytest
import torch

from omnirun.config.schema import CompileConfig
from omnirun.kernels import PYTORCH
from omnirun.runner.compile.kernel_choice import choose_kernels
from omnirun.runner.compile.policy import BuildPolicy


@pytest.fixture(scope="module")
def native():
    kernels = choose_kernels(BuildPolicy(CompileConfig(mode="eager"), torch.device("cpu")), torch.float32)
    assert kernels is not PYTORCH, "the C++ kernels did not build"
    return kernels


@pytest.fixture(scope="module", params=["pytorch", "native"])
def kernels(request):
    return PYTORCH if request.param == "pytorch" else request.getfixturevalue("native")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
