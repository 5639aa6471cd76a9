"""Compiled functions are called directly only where that is the same call."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from omnirun.models.backend import Rows
from omnirun.runner.compile.compiler import CompileConfig, Compiler


def scale(x: Rows, y: Rows, weights: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    weights[1].add_(1)
    return x * weights[0] - y, x.sum(0)


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


@pytest.mark.slow
def test_a_named_result_keeps_its_type():
    def split(x: Rows) -> Pair:
        return Pair(x + 1, x * 2)

    fused = Compiler(CompileConfig(mode="inductor"), torch.device("cpu")).fuse(split)
    assert [fused(torch.full([2], 3.0)).second.tolist() for _ in range(3)] == [[6, 6]] * 3


def test_other_rows_and_weights_reach_the_build_and_other_layouts_reach_dynamo():
    compiler = Compiler(CompileConfig(mode="inductor"), torch.device("cpu"))
    fused, generator = compiler.fuse(scale), torch.Generator().manual_seed(0)
    first, second = ((torch.full([4], factor), torch.zeros(1)) for factor in (2.0, 3.0))

    def check(x, y, weights):
        torch.testing.assert_close(fused(x, y, weights), (x * weights[0] - y, x.sum(0)))

    with torch.no_grad():
        for weights in (first, first, second):
            check(x := torch.randn(3, 4, generator=generator), x, weights)
        compiler.seal()
        with torch.compiler.set_stance("force_eager"), torch.profiler.profile() as profile:
            results = [fused(*torch.ones(2, rows, 4), weights)[0] for rows, weights in ((1, first), (9, second))]
        assert "aten::mul" not in {event.name for event in profile.events()}  # so neither went through Dynamo
        assert [result.tolist() for result in results] == [[[1] * 4], [[2] * 4] * 9]
        assert (first[1].item(), second[1].item(), compiler.recompiles) == (3, 2, 0)

        with torch.compiler.set_stance("fail_on_recompile"):
            for other in (torch.ones(3, 4).double(), torch.ones(4, 3).T, torch.ones(3, 1)):
                with pytest.raises(RuntimeError, match="recompile"):
                    fused(other, other, first)
