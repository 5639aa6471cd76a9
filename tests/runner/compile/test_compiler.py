"""Which build a call gets, and that nothing is compiled after warm-up."""

from typing import Annotated
from unittest import mock

import pytest
import torch
from torch import Tensor

from omnirun import Request, parts
from omnirun.config.schema import CompileConfig
from omnirun.kernels import experts
from omnirun.models.loading.backend import PerSlot, Rows
from omnirun.runner.compile import jit, torch_private
from omnirun.runner.compile.compiler import Compiler
from omnirun.runner.sections import Section
from tests.helpers.support import build


def scale(x: Rows, y: Rows, weights: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    weights[1].add_(1)
    return x * weights[0] - y, x.sum(0)


def gather(table: PerSlot, state: tuple[PerSlot, ...]) -> tuple[Tensor]:
    return (table + state[0],)


@pytest.fixture
def builds(monkeypatch):
    """The variants that a GPU's compiler is asked to build. Each runs eagerly, and notes its arguments."""
    builds = {}

    def build(call, device):
        calls = builds[call.variant] = []
        return lambda args, state_tensors: calls.append(args) or call.variant.function(*args)

    monkeypatch.setattr(jit, "build", build)
    return builds


def warmed_up(function, *calls):
    compiler = Compiler(CompileConfig(mode="inductor", cuda_graphs=False, fused_products=False), torch.device("cuda"))
    compiled = compiler.compile(function)
    compiler.warm_up(lambda: [compiled(*args) for args in calls])
    return compiled


def test_only_dynamic_sizes_may_differ_within_one_variant(builds):
    def call(x, width=None):
        return x, x, (x.new_ones(width or x.shape[-1]), x.new_zeros(1))

    warmed_up(scale, call(torch.ones(3, 4)), call(torch.ones(1, 4)), call(torch.zeros(9, 4)))
    assert len(builds) == 1
    builds.clear()
    others = [torch.ones(3, 5), torch.ones(3, 4).double(), torch.ones(3, 4, 4), torch.ones(3, 4, device="meta")]
    warmed_up(scale, call(torch.ones(3, 4)), call(torch.ones(3, 4), width=1), call(torch.ones(4)), *map(call, others))
    assert len(builds) == 7


def test_a_call_that_compiled_code_would_misread_is_refused_or_mended(builds):
    weights, transposed = (torch.ones(4), torch.zeros(1)), torch.arange(12.0).view(4, 3).T
    compiled = warmed_up(scale, (transposed, transposed, weights))
    [[(x, *_)]] = builds.values()
    assert (x.is_contiguous(), x.tolist()) == (True, transposed.tolist())
    with pytest.raises(ValueError, match=r"sizes disagree.*'rows', 2.*'rows', 3"):
        compiled(torch.ones(3, 4), torch.ones(2, 4), weights)
    with pytest.raises(ValueError, match="sizes disagree"):
        warmed_up(gather, (torch.ones(3), (torch.ones(3),)))(torch.ones(3), (torch.ones(4),))


def test_one_function_that_fails_to_build_takes_no_other_with_it(builds, monkeypatch, caplog):
    def build(call, device, build=jit.build):
        if call.variant.function is scale:
            raise RuntimeError("ptxas failed")
        return build(call, device)

    monkeypatch.setattr(jit, "build", build)
    compiler = Compiler(CompileConfig(cuda_graphs=False, fused_products=False), torch.device("cuda"))
    functions = {"sampler": compiler.compile(scale), "backbone": compiler.compile(gather)}
    x = torch.ones(4)
    calls = {"sampler": (x, x, (x, torch.zeros(1))), "backbone": (x, (x,))}

    def call_everything():
        for part, function in functions.items():
            with Section(part):
                function(*calls[part])

    compiler.warm_up(call_everything)
    assert [compiler.runs_as(part) for part in functions] == ["eager", "compiled"]
    line = f"{__file__}:{scale.__code__.co_firstlineno}"
    assert caplog.messages == [
        f"the sampler cannot be compiled, and runs eagerly: {line}: Inductor failed (ptxas failed)"
    ]


@pytest.mark.extended
def test_torch_compile_builds_once_whatever_changes_after_warm_up(caplog, monkeypatch):
    """This is the path that a GPU takes."""
    compiler = Compiler(CompileConfig(mode="inductor", cuda_graphs=False, fused_products=False), torch.device("cuda"))
    compile_for = torch_private.compile_without_guards
    monkeypatch.setattr(torch_private, "compile_without_guards", lambda f, _: compile_for(f, torch.device("cpu")))
    fused, weights, x = compiler.compile(scale), (torch.full([4], 2.0), torch.zeros(1)), torch.ones(3, 4)
    threads = torch.get_num_threads()
    with torch.no_grad():
        compiler.warm_up(lambda: fused(x, x, weights))
        weights[1].zero_()
        try:
            torch.set_num_threads(threads + 1)
            torch.set_float32_matmul_precision("medium")
            with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
                results = [fused(torch.full([rows, 4], 3.0), torch.ones(rows, 4), weights) for rows in range(1, 12)]
        finally:
            torch.set_num_threads(threads)
            torch.set_float32_matmul_precision("highest")
        assert "aten::mul" not in {event.name for event in profile.events()}  # so none ran uncompiled
        assert [(y.tolist(), z.tolist()) for y, z in results] == [([[5] * 4] * n, [3 * n] * 4) for n in range(1, 12)]
        assert (weights[1].item(), compiler.recompiles) == (11, 0)

        with torch.compiler.set_stance("fail_on_recompile"):
            assert [fused(x.double(), x.double(), weights)[0].tolist() for _ in "ab"] == [[[1] * 4] * 3] * 2
        assert (compiler.recompiles, caplog.text.count("warm-up did not see these shapes")) == (1, 1)


def look_up(rows: Rows, table: tuple[Tensor]) -> tuple[Tensor]:
    return (torch.multinomial(table[0][rows].softmax(1), 1),)


@pytest.mark.extended
def test_a_build_draws_from_torchs_generator_and_survives_a_bad_index():
    compiler, table = Compiler(CompileConfig(mode="inductor"), torch.device("cpu")), (torch.randn(4, 30_000),)
    compiled, rows = compiler.compile(look_up), torch.arange(4)
    compiler.warm_up(lambda: compiled(rows, table))
    with pytest.raises(RuntimeError, match="index out of bounds"):
        compiled(rows + 1, table)
    draws = []
    for function in compiled, look_up:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            draws.append(function(rows, table)[0].tolist())
    assert (draws[0], compiler.runs_as("codec")) == (draws[1], "compiled")


def join(before: Rows, own: Annotated[Tensor, "rows", "time"]) -> tuple[Tensor]:
    return (torch.cat([before, own], 1),)


@pytest.mark.extended
def test_a_build_from_slices_of_one_row_serves_many_rows():
    compiler = Compiler(CompileConfig(mode="inductor"), torch.device("cpu"))
    compiled = compiler.compile(join)
    compiler.warm_up(lambda: compiled(*torch.ones(1, 9, 4).tensor_split([2], 1)))
    x = torch.arange(60.0).view(3, 5, 4)
    assert torch.equal(compiled(*x.tensor_split([2], 1))[0], x)
    assert (compiler.runs_as("codec"), compiler.recompiles) == ("compiled", 0)


def look_up_in_vain(x: Rows, indices: Rows, table: Annotated[Tensor, "positions"]) -> tuple[Tensor]:
    _ = table[indices]
    return (x + 1,)


@pytest.mark.extended
def test_a_table_that_only_dead_code_reads_does_not_prevent_a_build():
    compiler = Compiler(CompileConfig(mode="inductor"), torch.device("cpu"))
    compiled = compiler.compile(look_up_in_vain)
    compiler.warm_up(lambda: compiled(torch.ones(2), torch.tensor([0, 1]), torch.ones(4, 3)))
    assert compiled(torch.ones(3), torch.tensor([0, 1, 6]), torch.ones(7, 3))[0].tolist() == [2, 2, 2]
    assert (compiler.runs_as("codec"), compiler.fell_back) == ("compiled", False)


@pytest.mark.extended
def test_functions_that_share_a_new_build_both_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path))
    compiler = Compiler(CompileConfig(mode="inductor"), torch.device("cpu"))
    functions, x = [compiler.compile(join), compiler.compile(join)], torch.ones(2, 3, 4)
    compiler.warm_up(lambda: [function(x, x) for function in functions])
    assert compiler.runs_as("codec") == "compiled"


def test_ctrl_c_inside_a_python_op_of_a_build_stays_ctrl_c(make_text_model, monkeypatch):
    _, folder = make_text_model("qwen3_moe", num_experts=5, num_experts_per_tok=2, moe_intermediate_size=24)
    engine, request = build("ar", folder, mode="compiled").engine, Request(token_ids=[5], max_tokens=2)
    with monkeypatch.context() as patch:
        patch.setattr(experts, "mix_with", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            engine.generate([request])
    assert engine.generate([request])[0].error is None


class OwnSampler(parts.GumbelSampler):
    """The default sampler is a kernel, but a subclass is compiled."""


@pytest.mark.slow
def test_a_torch_that_cannot_build_ahead_says_so_and_uses_torch_compile(tiny_llama, tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text("import torch._inductor\ndel torch._inductor.aot_compile\n")
    monkeypatch.syspath_prepend(tmp_path)  # which the builders inherit
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path / "cache"))
    request = Request(token_ids=[5, 6], max_tokens=8)
    assembly = build("ar", tiny_llama, f"runner.sampler._target_={__name__}.OwnSampler", mode="compiled")
    assert "using torch.compile" in caplog.text
    assert "aot_compile" in caplog.text
    caplog.clear()
    expected = build("ar", tiny_llama).engine.generate([request])[0].token_ids
    assert assembly.engine.generate([request])[0].token_ids == expected
    assert (assembly.compiler.mode, assembly.compiler.recompiles, assembly.fell_back) == ("inductor", 0, True)
