"""Which build a call gets, and that nothing is compiled after warm-up."""

from unittest import mock

import pytest
import torch
from torch import Tensor

from omnirun import Request
from omnirun.kernels import experts
from omnirun.models.loading.backend import PerSlot, Rows
from omnirun.runner.compile import aot
from omnirun.runner.compile.compiler import CompileConfig, Compiler
from omnirun.runner.compile.signature import Binder
from tests.helpers.support import build


def scale(x: Rows, y: Rows, weights: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    weights[1].add_(1)
    return x * weights[0] - y, x.sum(0)


def gather(table: PerSlot, state: tuple[PerSlot, ...]) -> tuple[Tensor]:
    return (table + state[0],)


def test_only_dynamic_sizes_may_differ_within_one_signature():
    binder, weights = Binder(scale), (torch.ones(4), torch.zeros(1))

    def key(x, weights=weights):
        return binder.bind((x, x, weights))[0]

    usual = key(torch.ones(3, 4))
    assert key(torch.ones(1, 4)) == key(torch.ones(9, 4), (torch.zeros(4), torch.zeros(1))) == usual
    others = [key(torch.ones(3, 5)), key(torch.ones(3, 4).double()), key(torch.ones(3, 4, 1)), key(torch.ones(3))]
    others += [key(torch.ones(3, 4, device="meta")), key(torch.ones(3, 4), (torch.ones(5), torch.zeros(1)))]
    assert len({usual, *others}) == 7


def test_a_call_that_compiled_code_would_misread_is_refused_or_mended():
    weights, transposed = (torch.ones(4), torch.zeros(1)), torch.arange(12.0).view(4, 3).T
    with pytest.raises(ValueError, match=r"sizes disagree.*'rows', 2.*'rows', 3"):
        Binder(scale).bind((torch.ones(3, 4), torch.ones(2, 4), weights))
    with pytest.raises(ValueError, match="sizes disagree"):
        Binder(gather).bind((torch.ones(3), (torch.ones(4),)))
    with pytest.raises(ValueError, match="not contiguous"):
        Binder(scale).bind((torch.ones(3, 4), torch.ones(3, 4), (transposed, torch.zeros(1))))
    [x, *_] = Binder(scale).bind((transposed, transposed, weights))[1]
    assert (x.is_contiguous(), x.tolist()) == (True, transposed.tolist())


def test_a_function_from_outside_omnirun_is_never_built_ahead():
    args = torch.ones(3, 4), torch.ones(3, 4), (torch.ones(4), torch.zeros(1))
    assert aot.find_job(Binder(scale).signature(args)) is None


@pytest.mark.extended
def test_torch_compile_builds_once_whatever_changes_after_warm_up(caplog):
    """This is the path that a GPU takes."""
    compiler = Compiler(CompileConfig(mode="inductor"), torch.device("cpu"))
    fused, weights, x = compiler.compile(scale), (torch.full([4], 2.0), torch.zeros(1)), torch.ones(3, 4)
    threads = torch.get_num_threads()
    with torch.no_grad():
        compiler.warm_up(lambda: fused(x, x, weights))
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
        assert (weights[1].item(), compiler.recompiles) == (12, 0)

        with torch.compiler.set_stance("fail_on_recompile"):
            assert [fused(x.double(), x.double(), weights)[0].tolist() for _ in "ab"] == [[[1] * 4] * 3] * 2
        assert (compiler.recompiles, caplog.text.count("scale runs uncompiled")) == (1, 1)


def test_ctrl_c_inside_a_python_op_of_a_build_stays_ctrl_c(make_text_model, monkeypatch):
    _, folder = make_text_model("qwen3_moe", num_experts=5, num_experts_per_tok=2, moe_intermediate_size=24)
    engine, request = build("ar", folder, mode="compiled").engine, Request(token_ids=[5], max_tokens=2)
    with monkeypatch.context() as patch:
        patch.setattr(experts, "mix_with", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            engine.generate([request])
    assert engine.generate([request])[0].error is None


@pytest.mark.slow
def test_a_torch_that_cannot_build_ahead_says_so_and_uses_torch_compile(tiny_llama, tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text("import torch._inductor\ndel torch._inductor.aot_compile\n")
    monkeypatch.syspath_prepend(tmp_path)  # which the builders inherit
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path / "cache"))
    request = Request(token_ids=[5, 6], max_tokens=8)
    assembly = build("ar", tiny_llama, mode="compiled")
    assert "using torch.compile" in caplog.text
    assert "aot_compile" in caplog.text
    caplog.clear()
    expected = build("ar", tiny_llama).engine.generate([request])[0].token_ids
    assert assembly.engine.generate([request])[0].token_ids == expected
    assert (assembly.compiler.mode, assembly.compiler.recompiles, assembly.fell_back) == ("inductor", 0, True)
