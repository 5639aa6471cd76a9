"""A step leaves out the layers and the rows that nobody reads, and no result shows it."""

import attrs
import pytest
import torch

from omnirun import Request
from omnirun.parts import HiddenStateExporter
from omnirun.runner.forward import LocalForward
from tests.helpers.research import CRAMPED, FAMILIES, hooked, noise, prompts_of
from tests.helpers.support import assert_idle, build, in_mode, joined
from tests.helpers.text_reference import greedy_reference

WAYS = [("llama", "kernels"), ("llama", "pytorch"), ("gemma2", "kernels")]


@pytest.fixture(scope="module")
def models(make_text_model):
    return {family: make_text_model(family, **changes, eos_token_id=None) for family, changes in FAMILIES.items()}


def poisoned(folder, *settings, mode="kernels"):
    """An engine whose KV cache starts as NaN, and a function that counts the layers that have written to it."""
    assembly = build("ar", folder, *settings, mode=mode)
    runner = assembly.loop.runner
    views = runner.context.model.backbone.cache_views(runner.forward.cache)
    for view in views:
        view[1:] = torch.nan
    return assembly, lambda: sum(bool(keys[1:].isfinite().any()) for keys in views[::2])


def exporting(prompt, *layers, positions="all", **fields):
    names = [f"hidden.{layer}" for layer in layers]
    return Request(token_ids=prompt, max_tokens=0, export=names, export_positions=positions, **fields)


def assert_exports(model, request, result):
    with hooked(model, request.steer or [], len(request.token_ids)) as inputs:
        _, states, _ = greedy_reference(model, request.token_ids, 1)
    by_layer = {**inputs, 8: states[-1]}
    reduce = {"all": lambda x: x, "last": lambda x: x[-1:], "mean": lambda x: x.mean(0, keepdim=True)}
    expected = {name: reduce[request.export_positions](by_layer[int(name[7:])]) for name in request.export}
    torch.testing.assert_close(result.tensors, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("family", "mode"), [*WAYS, in_mode("llama", "compiled_pytorch", slow=True)])
def test_a_prefill_stops_after_its_deepest_export(models, family, mode):
    model, folder = models[family]
    assembly, written_layers = poisoned(folder, "runner.steering.layers=[0,1,3,7]", mode=mode)
    steer = [{"layer": layer, "vector": noise(48, seed=layer)} for layer in (0, 1, 3, 7)]
    layers_in_a_call = 4 if family == "llama" and "pytorch" in mode else 1
    for layers in [0], [1], [3, 1], [4], [7, 0, 6], [2, 8]:
        for positions in "last", "mean", "all":
            requests = [exporting(prompt, *layers, positions=positions, steer=steer) for prompt in prompts_of(9, 1, 40)]
            for request, result in zip(requests, assembly.engine.generate(requests), strict=True):
                assert_exports(model, request, result)
            assert written_layers() == -(-max(layers) // layers_in_a_call) * layers_in_a_call
    assert not assembly.counts()["recompiles"]


@pytest.mark.parametrize(("family", "mode"), [*WAYS, in_mode("llama", "graphs")])
def test_requests_of_all_depths_share_steps_and_a_prefix(models, family, mode):
    model, folder = models[family]
    assembly, _ = poisoned(folder, *CRAMPED, mode=mode)
    prompt, other = prompts_of(30, 21)
    shallow = [exporting(own, layer, positions="last") for layer in (1, 5, 2) for own in (prompt, other)]
    generating = [Request(token_ids=own, max_tokens=5) for own in (prompt, other[:6], other)]
    for requests in shallow[:2], [shallow[2], generating[1], shallow[3]], [*shallow, *generating, *shallow]:
        for request, result in zip(requests, assembly.engine.generate(requests), strict=True):
            if request.max_tokens:
                assert result.token_ids == greedy_reference(model, request.token_ids, 5)[0]
            else:
                assert_exports(model, request, result)
    assert_idle(assembly.loop)


def test_a_cached_block_serves_the_requests_that_go_no_deeper(models):
    assembly, _ = poisoned(models["llama"][1], "cache.block_size=4")
    [prompt] = prompts_of(17)

    def hits(request):
        before = assembly.counts()["prefix_hit_tokens"]
        assembly.engine.generate([request])
        return assembly.counts()["prefix_hit_tokens"] - before

    assert [hits(exporting(prompt, layer, positions="last")) for layer in (3, 3, 2, 4, 4)] == [0, 16, 16, 0, 16]
    assert hits(Request(token_ids=prompt, max_tokens=0)) == 0
    assert hits(Request(token_ids=prompt, max_tokens=1)) == 16
    assert hits(exporting(prompt, 1, positions="last")) == 16
    assert_idle(assembly.loop)


def test_a_later_turn_can_generate_after_a_shallow_export(models):
    model, folder = models["llama"]
    assembly, _ = poisoned(folder)
    first, second = prompts_of(20, 3)
    live = assembly.engine.open(Request(max_tokens=0, export=["hidden.2"]))
    live.feed(Request(token_ids=first))
    live.feed(Request(token_ids=second, max_tokens=4))
    live.end()
    assert joined(list(live)).token_ids == greedy_reference(model, first + second, 4)[0]


class FinalStateExporter(HiddenStateExporter):
    """Gives the final state of every row, whatever is asked for."""

    def collect(self, spans, states, rows):
        return {span.request.key: {"final": states[8][row : row + span.length].clone()} for row, span in spans.items()}


def test_an_exporter_of_ones_own_may_read_any_state(models):
    model, folder = models["llama"]
    assembly, _ = poisoned(folder, f"runner.hidden_exporter._target_={__name__}.FinalStateExporter")
    [prompt] = prompts_of(20)
    [result] = assembly.engine.generate([exporting(prompt, 2, positions="last")])
    torch.testing.assert_close(result.tensors["final"], greedy_reference(model, prompt, 1)[1][-1], atol=1e-4, rtol=1e-5)


def test_a_backbone_need_not_take_what_is_wanted(models):
    model, folder = models["llama"]
    assembly, _ = poisoned(folder)
    runner = assembly.loop.runner
    decoder = runner.context.model.backbone

    class OwnBackbone:
        capturable = True
        new_cache = decoder.new_cache

        def __call__(self, x, cache, metadata, steering=None, /):
            return decoder(x, cache, metadata, steering)

    runner.forward = LocalForward(attrs.evolve(runner.context.model, backbone=OwnBackbone()), runner.context.block_size)
    runner.forward.allocate_cache(assembly.loop.scheduler.pool.size)
    request = exporting(prompts_of(20)[0], 2, positions="last")
    assert_exports(model, request, *assembly.engine.generate([request]))


@pytest.mark.parametrize("quantize", ["null", "int8"])
def test_a_row_is_the_same_whether_or_not_the_others_are_read(models, quantize):
    settings = "model.dtype=bfloat16", f"model.quantize={quantize}", "cache.prefix=false"
    assembly, _ = poisoned(models["llama"][1], *settings)
    for layer in 3, 8:
        last, whole = (
            assembly.engine.generate(exporting(prompt, layer, positions=positions) for prompt in prompts_of(70, 2, 33))
            for positions in ("last", "all")
        )
        name = f"hidden.{layer}"
        for one, other in zip(last, whole, strict=True):
            assert torch.equal(one.tensors[name], other.tensors[name][-1:])
