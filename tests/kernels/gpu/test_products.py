"""The fused products of `compile.fused_products`: the kernel, its check at warm-up, and which batches get it."""

import contextlib

import pytest
import torch

from omnirun import Request
from omnirun.config.schema import CompileConfig
from omnirun.kernels import PYTORCH, ProductShape
from omnirun.kernels.linear import Linear
from omnirun.models.layers.backbone import AttentionMetadata
from omnirun.models.layers.decoder import Decoder, Stack
from omnirun.models.layers.decoder_layer import DecoderFeatures, DecoderSpec
from omnirun.models.layers.steering import Steering
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.reader import Reader
from omnirun.models.loading.weights import RandomWeights
from omnirun.runner.compile import jit
from omnirun.runner.compile.compiler import Compiler
from omnirun.runner.compile.policy import BuildPolicy
from tests.helpers.support import HAS_GPU, TINY_TTS, build, load
from tests.kernels.conftest import noise

pytest.importorskip("triton")
from omnirun.kernels.gpu import choice, products

pytestmark = pytest.mark.triton

DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES = list(TOLERANCE) if HAS_GPU else [torch.float32, torch.float16]  # the interpreter's bfloat16 dot is wrong
SPEC = DecoderSpec(
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    attention_bias=True,
    mlp_bias=True,
    num_experts=2,
    num_experts_per_tok=1,
    moe_intermediate_size=8,
    shared_expert_intermediate_size=8,
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "around"),
    [
        (1, 1024, 16, "norm"),  # whole steps and whole tiles
        (1, 7000, 5, "norm gated bias"),  # more steps than are loaded early
        (1, 7, 3, "residual"),
        (8, 3300, 13, "residual"),
        (3, 530, 13, "norm gated bias"),
        (19, 7, 9, "norm bias residual"),  # more than one tile of rows
        (2, 130, 2051, "norm bias"),  # a wider tile, whose weights are on the left
    ],
)
def test_a_product_matches_its_formula(dtype, rows, inputs, outputs, around):
    stored = 2 * outputs if "gated" in around else outputs
    x = noise(rows, inputs).to(dtype)
    weight = (noise(stored, inputs, seed=1) / inputs**0.5).to(dtype)
    bias = noise(stored, seed=2).to(dtype) if "bias" in around else None
    residual = noise(rows, outputs, seed=3).to(dtype) if "residual" in around else None
    norm = None
    if "norm" in around:
        norm = (1 + noise(inputs, seed=4) / 8).to(dtype)
        x *= torch.logspace(4, -3, rows)[:, None]  # the first row's squares overflow float16, and the last needs eps

    expected = x.double()
    if norm is not None:
        expected = expected / (expected.square().mean(1, keepdim=True) + 1e-5).sqrt() * norm
    expected = expected @ weight.double().T + (0 if bias is None else bias)
    if "gated" in around:
        expected = expected[:, :outputs] / (1 + (-expected[:, :outputs]).exp()) * expected[:, outputs:]
    expected += 0 if residual is None else residual

    x, weight, bias, norm, residual = (t if t is None else t.to(DEVICE) for t in (x, weight, bias, norm, residual))
    layer = Linear(weight, bias, stored)
    actual = products.project(x, layer, norm=norm, eps=1e-5, gated="gated" in around, residual=residual)
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def test_a_row_is_the_same_in_a_pair_and_beside_rows_of_nan():
    x, norm = noise(5, 300).to(DEVICE), noise(300, seed=1).to(DEVICE)
    layer = Linear(noise(16, 300, seed=2).to(DEVICE), None, 16)
    x[:3] = x[4] = torch.nan
    pair, together = (products.project(rows, layer, norm=norm, gated=True) for rows in (x[[3, 3]], x))
    assert torch.equal(pair[0], together[3])


def test_rows_of_another_width_are_refused():
    with pytest.raises(ValueError, match="takes 32 inputs, and got 16"):
        products.project(torch.ones(1, 16), Linear(torch.ones(8, 32), None, 8))


@pytest.fixture
def launches(monkeypatch):
    """The rows and inputs of each fused product."""
    seen = []

    def notes():
        """The compiler does not look inside a generator, so it does not take the growing list for a changed setting."""
        while True:
            seen.append((yield))

    note = notes().send
    note(None)

    def counted(x, layer, **around):
        note(tuple(x.shape))
        return products.project(x, layer, **around)

    monkeypatch.setattr(choice, "project", counted)
    return seen


def decoder_on_device(features, *, fused_products, matrix_dtype=None):
    """Of the Triton kernels it has only the products, since the interpreter is slow."""
    compiler = Compiler(CompileConfig(mode="eager", fused_products=fused_products, cuda_graphs=False), DEVICE)
    triton_kernels = choice.load(DEVICE, contextlib.nullcontext, fused_products=fused_products)
    kernels = PYTORCH._replace(fused_project=triton_kernels.fused_project)
    backend = Backend(
        device=DEVICE, dtype=torch.float32, matrix_dtype=matrix_dtype, kernels=kernels, compile=compiler.compile
    )
    return Decoder(SPEC, features, Reader(RandomWeights(), backend), 32)


def prefill(decoder, rows, listed=()):
    positions = torch.arange(rows, device=DEVICE)
    metadata = AttentionMetadata(positions[:1, None], 0 * positions, positions, torch.tensor([[1, rows, rows]]))
    edits = torch.tensor([1, 0, 1], device=DEVICE).expand(rows, 1, 3, 3)
    vectors = torch.cat([torch.zeros(1, 16), noise(1, 16, seed=1)]).to(DEVICE)
    steering = Steering(listed, torch.tensor([-1, 0, -1], device=DEVICE), vectors, edits) if listed else None
    return decoder(noise(rows, 16).to(DEVICE), decoder.new_cache(1, 32), metadata, steering)


@pytest.mark.parametrize(
    ("features", "matrix_dtype", "rows", "products_in_a_layer"),
    [
        (DecoderFeatures(qk_norm=True), None, 8, 4),
        (DecoderFeatures(qk_norm=True), None, 9, 0),
        (DecoderFeatures(experts=True, shared_expert=True), None, 3, 2),
        (DecoderFeatures(layer_scale=True), torch.bfloat16, 3, 0),
    ],
)
def test_only_small_batches_are_fused(features, matrix_dtype, rows, products_in_a_layer, launches):
    plain = decoder_on_device(features, fused_products=False, matrix_dtype=matrix_dtype)
    expected = prefill(plain, rows)
    assert launches == []
    fused = decoder_on_device(features, fused_products=True, matrix_dtype=matrix_dtype)
    launches.clear()
    torch.testing.assert_close(prefill(fused, rows), expected)
    assert len(launches) == products_in_a_layer * SPEC.num_hidden_layers


def test_only_a_listed_layer_loses_its_fused_products(launches):
    expected = prefill(decoder_on_device(DecoderFeatures(), fused_products=False), 2, listed=(1,))
    fused = decoder_on_device(DecoderFeatures(), fused_products=True)
    launches.clear()
    torch.testing.assert_close(prefill(fused, 2, listed=(1,)), expected)
    assert len(launches) == 4 * (SPEC.num_hidden_layers - 1)


@pytest.mark.parametrize("fault", ["norm", "residual", "bias", "unbuildable"])
def test_a_failing_kernel_is_replaced_with_a_warning(fault, monkeypatch, caplog):
    def broken(x, layer, **around):
        if fault == "unbuildable":
            raise RuntimeError("ptxas failed")
        around.pop(fault, None)
        return products.project(x, layer._replace(bias=None) if fault == "bias" else layer, **around)

    monkeypatch.setattr(choice, "project", broken)
    actual = prefill(decoder_on_device(DecoderFeatures(), fused_products=True), 2)
    expected = prefill(decoder_on_device(DecoderFeatures(), fused_products=False), 2)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    [warning] = caplog.messages
    assert "using PyTorch's slower products, since the Triton kernel failed its check" in warning
    caplog.clear()


@pytest.mark.parametrize("warm_up_rows", [1, 20])
def test_warm_up_at_either_size_makes_both_builds(warm_up_rows, monkeypatch, launches):
    builds = []

    def note_build(call, device):
        [stack] = [argument for argument in call.args if isinstance(argument, Stack)]
        builds.append(stack.project is stack.fused_project)
        return lambda args, state_tensors: call.variant.function(*args)

    monkeypatch.setattr(jit, "build", note_build)
    compiler = Compiler(CompileConfig(mode="inductor", fused_products=True), torch.device("cuda"))
    kernels = PYTORCH._replace(fused_project=lambda shapes: choice.project)
    backend = Backend(device=DEVICE, dtype=torch.float32, kernels=kernels, compile=compiler.compile)
    decoder = Decoder(SPEC, DecoderFeatures(), Reader(RandomWeights(), backend), 32)
    compiler.warm_up(lambda: prefill(decoder, warm_up_rows))
    assert sorted(builds) == [False, True]

    launches.clear()
    for rows in 2, 30:
        prefill(decoder, rows)
    assert [rows for rows, _ in launches] == [2] * 4 * SPEC.num_hidden_layers
    assert compiler.recompiles == 0


@pytest.mark.replay
def test_the_key_does_nothing_without_gpu_kernels(tiny_llama, launches):
    load("ar", tiny_llama, "compile.fused_products=true", "scheduler.max_batch=1", mode="graphs")
    load("ar", tiny_llama, "compile.fused_products=true", "compile.gpu_kernels=true")
    assert launches == []


@pytest.mark.replay
@pytest.mark.skipif(HAS_GPU, reason="changes the simulated card")
@pytest.mark.parametrize(
    ("capability", "keys", "fuses"),
    [
        ((9, 0), {}, True),
        ((8, 9), {}, False),
        ((8, 9), {"fused_products": True}, True),
        ((9, 0), {"fused_decoder": False}, False),
    ],
)
def test_the_default_follows_the_card(card, capability, keys, fuses):
    card.capability = capability
    assert BuildPolicy(CompileConfig(mode="eager", **keys), torch.device("cuda", 0)).fuses_products is fuses


def test_float16_is_not_fused():
    kernels = choice.load(DEVICE, contextlib.nullcontext, fused_products=True)
    for dtype, expected in (torch.float16, None), (torch.float32, products.project):
        assert kernels.fused_project((ProductShape(16, 8, dtype, norm=True),)) is expected


@pytest.mark.replay
def test_a_talker_gives_the_cpus_codes_from_graphs(launches, monkeypatch):
    def only_the_products(*arguments, every_kernel=choice.load, **options):
        return PYTORCH._replace(fused_project=every_kernel(*arguments, **options).fused_project)

    if not HAS_GPU:  # the interpreter's time goes by the number of programs
        monkeypatch.setattr(products, "choose_tiling", lambda *_: products.Tiling(8, 256, 1, 128))
        monkeypatch.setattr(choice, "load", only_the_products)
    sizes = "scheduler.max_batch=1", "scheduler.max_step_tokens=16", "runner.audio_streamer.chunk_frames=[1]"
    keys = "compile.fused_products=true", "runner.capture.buckets=[1]"
    assembly = build("ar_mtp", TINY_TTS, *sizes, *keys, mode="triton")
    model = assembly.loop.runner.context.model
    for decoder in model.backbone, model.speech.mtp.decoder:
        assert (1, decoder.spec.intermediate_size) in launches

    request = Request(text="Hi.", max_tokens=2, ignore_eos=True, seed=0, export=["codes", "hidden"])
    [ours], [exact] = assembly.engine.generate([request]), load("ar_mtp", TINY_TTS).generate([request])
    assert torch.equal(ours.tensors["codes"], exact.tensors["codes"])
    torch.testing.assert_close(ours.tensors["hidden"], exact.tensors["hidden"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.audio, exact.audio, atol=1e-4, rtol=1e-4)
    assert assembly.loop.runner.parts.capture.counts.graph_replays > 0
