"""A replayed forward moves the layers' inputs only in the steps in which a request exports one."""

import attrs
import pytest
import torch

from omnirun import Request, parts
from omnirun.kernels import PYTORCH
from tests.helpers.mixed_requests import assert_same
from tests.helpers.support import HAS_GPU, assert_idle, build, load, submit

pytestmark = [pytest.mark.replay, pytest.mark.triton]

SIZES = (
    "scheduler.max_batch=3",
    "scheduler.max_step_tokens=8",
    "runner.capture.buckets=[1,4]",
    "runner.input_batch.short_span=9999",
)


@pytest.fixture(autouse=True)
def only_the_copy_is_triton(monkeypatch):
    """The other kernels are slow under the interpreter, and have tests of their own."""
    from omnirun.kernels.gpu import choice

    def load_kernels(*arguments, load_all=choice.load, **options):
        return PYTORCH._replace(copy_rows=load_all(*arguments, **options).copy_rows)

    monkeypatch.setattr(choice, "load", load_kernels)


@pytest.mark.skipif(HAS_GPU, reason="counts what the simulated card copies")
def test_a_step_without_such_an_export_copies_only_the_final_state(card, tiny_llama, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    copied = []
    foreach_copy, store = torch._foreach_copy_, InterpreterBuilder.create_masked_store

    def counted_store(builder, pointers, values, mask, *options):
        copied.append(int(mask.data.sum()) * values.data.itemsize)
        return store(builder, pointers, values, mask, *options)

    def counted_copy(targets, sources):
        size = sum(x.nbytes for x in sources if x.is_floating_point() and x.shape[1:] == (48,))
        card.launch(lambda: copied.append(size), [])
        foreach_copy(targets, sources)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", counted_store)
    monkeypatch.setattr(torch, "_foreach_copy_", counted_copy)
    loop = build("ar", tiny_llama, *SIZES, mode="triton").loop
    depth = loop.runner.context.model.backbone.spec.num_hidden_layers

    def states_copied(**fields):
        """Of one row, while the forward runs."""
        execute, sizes = loop.runner.execute_model, []

        def counted(plan):
            copied.clear()
            execute(plan)
            sizes.extend([sum(copied)] if plan.num_scheduled_tokens else [])

        with monkeypatch.context() as patch:
            patch.setattr(loop.runner, "execute_model", counted)
            submit(loop, Request(token_ids=[5], max_tokens=3, ignore_eos=True, **fields))
            while loop.has_work:
                loop.step()
        return {size / (48 * 4) for size in sizes}

    assert states_copied() == {1}
    assert states_copied(export=["hidden.1"]) == {depth + 1}
    assert states_copied(export=["hidden", "logits", "token_ids"]) == {1}


class Undeclared(parts.HiddenStateExporter):
    """Gives the embeddings where the final state is asked for."""

    def collect(self, spans, states, rows):
        return super().collect(spans, states[::-1], rows)


@pytest.mark.parametrize(
    "setting", ["runner.steering.layers=[0,1]", f"runner.hidden_exporter._target_={__name__}.Undeclared"]
)
def test_exports_stay_on_graphs_and_equal_the_cpus(tiny_llama, setting):
    plain = Request(token_ids=[5, 6, 7], max_tokens=9, temperature=0, ignore_eos=True, export=["hidden"])
    steer = [{"layer": 1, "vector": [0.5, -0.5] * 24}] if "steering" in setting else None
    requests = [
        plain,
        attrs.evolve(plain, token_ids=list(range(5, 16)), max_tokens=2, export=["hidden.*"], steer=steer),
        attrs.evolve(plain, token_ids=[9], max_tokens=4, export=["hidden.1"], export_positions="mean"),
    ]
    assembly = build("ar", tiny_llama, *SIZES, setting, mode="triton")
    assert_same(assembly.engine.generate(requests), load("ar", tiny_llama, setting).generate(requests))
    assert assembly.loop.runner.parts.capture.counts.graph_fallbacks == 0
    assert_idle(assembly.loop)
