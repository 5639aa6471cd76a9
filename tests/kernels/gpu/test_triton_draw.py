"""What the Triton draws read and launch, and their results at the edges of a chunk."""

import contextlib
from collections import Counter

import attrs
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omnirun import Request
from omnirun.kernels import PYTORCH
from omnirun.parts import CodePredictorHead
from tests.helpers.support import DATA, HAS_GPU, build, prepared

pytest.importorskip("triton")
from triton.runtime import interpreter

from omnirun.kernels.gpu import choice, draw

pytestmark = pytest.mark.triton

DEVICE = "cuda" if HAS_GPU else "cpu"
SPLIT = 4100  # four whole chunks, and four more tokens
WIDE_TALKER = DATA / "qwen3_tts" / "voice_design" / "checkpoint"  # its MTP head has a projection


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def arguments(scores, knobs):
    rows = torch.arange(len(scores))
    return scores, torch.tensor(knobs, dtype=torch.float32).expand(len(scores), 3), 2**62 + rows, 256 * rows


def drawn(*inputs):
    return draw.draw(*(x.to(DEVICE) for x in inputs)).tolist()


def defined(scores, *others):
    return PYTORCH.draw(scores.shape[1])(scores, *others).tolist()


@pytest.mark.skipif(HAS_GPU, reason="counts in the interpreter")
@pytest.mark.parametrize(
    ("vocab", "knobs"),
    [(2048, (0.9, 50, 0.8)), (3072, (1, 3072, 0.9)), (49152, (1, 30000, 0.99)), (151936, (0.7, 20, 0.8))],
)
def test_no_program_rescans_the_vocabulary(vocab, knobs, monkeypatch):
    inputs = arguments(noise(1, vocab), knobs)
    scores = inputs[0]
    by_program, reads = [], np.zeros(vocab, int)
    builder = interpreter.InterpreterBuilder

    def start_program(self, *index, start=builder.set_grid_idx):
        by_program.append(0)
        start(self, *index)

    def counted_load(self, pointers, mask, *others, load=builder.create_masked_load):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        by_program[-1] += addresses.size
        ids = (addresses - scores.data_ptr()) // scores.itemsize
        np.add.at(reads, ids[(ids >= 0) & (ids < vocab)], 1)
        return load(self, pointers, mask, *others)

    monkeypatch.setattr(builder, "set_grid_idx", start_program)
    monkeypatch.setattr(builder, "create_masked_load", counted_load)
    assert drawn(*inputs) == defined(*inputs)
    is_small = vocab <= 3072
    assert set(reads) == {1 if is_small else 2}
    assert max(by_program) <= (vocab + 5 if is_small else vocab // 2)


@pytest.mark.parametrize("knobs", [(1e3, 3, 1), (1e3, SPLIT, 0.3), (1e3, 4000, 0.3)])
def test_ties_at_the_border_stay_in_every_chunk(knobs):
    """Six tokens tie for second place, so each setting's border runs through them. Two more come just after."""
    tied = [0, 1023, 1024, 3000, 4096, 4099]
    scores = torch.full((4, SPLIT), -torch.inf)
    scores[:, 2000], scores[:, tied], scores[:, [5, 4097]] = 2, 1, 0.999
    inputs = arguments(scores, knobs)
    tokens = drawn(*inputs)
    assert tokens == defined(*inputs)
    assert len(set(tokens) & set(tied)) > 2


@pytest.mark.parametrize("vocab", [9, SPLIT])
@pytest.mark.parametrize("knobs", [(0, 3, 0.5), (1, SPLIT, 1), (1, 3, 0.5)])
def test_nan_is_never_drawn_and_a_hopeless_row_gets_a_valid_id(vocab, knobs):
    scores = noise(5, vocab)
    scores[0, ::2] = scores[2] = torch.nan
    scores[1, :3] = torch.tensor([-3e38, 3e38, -torch.inf])
    scores[3] = -torch.inf
    scores[4, -2:] = torch.inf
    scores, *others = arguments(scores, (knobs[0], min(knobs[1], vocab), knobs[2]))
    tokens = drawn(scores, *others)
    assert tokens[:2] == defined(scores.masked_fill(scores.isnan(), -torch.inf), *others)[:2]
    assert all(0 <= token < vocab for token in tokens)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_code_is_drawn_from_16_bits_under_its_slots_settings(dtype):
    logits, table = (3 * noise(6, 2048)).to(dtype), noise(2051, 24).to(dtype)
    knobs = torch.tensor([[0.9, 50, 1], [0, 1, 1], [2, 2048, 0.9], [5, 7, 0.6]])
    seeds = torch.tensor([11, 12, 13, 2**63 - 1])
    indices = [torch.tensor(x) for x in ([1, 3, 5], [3, 3, 0, 0, 2, 2], [0, 1, 0, 1, 0, 1], [4, 0, 9000])]
    codes, embeddings = draw.draw_code(*(x.to(DEVICE) for x in (logits, *indices, knobs, seeds, table)))
    expected = defined(logits[1::2].float(), knobs[[3, 0, 2]], seeds[[3, 0, 2]], torch.tensor([1025, 1, 2304001]))
    assert codes.tolist() == expected
    assert torch.equal(embeddings.cpu(), table[expected])


class Ops(TorchDispatchMode):
    """Counts the ops that are called, and the products by their weight's address."""

    def __init__(self):
        super().__init__()
        self.names, self.weights = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.overloadpacket.__name__] += 1
        if func is torch.ops.aten.mm.default:
            self.weights[args[1].data_ptr()] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(HAS_GPU, reason="lends the interpreted kernel to an engine on the CPU")
def test_an_mtp_pass_neither_projects_nor_gathers():
    loop = build("ar_mtp", WIDE_TALKER, "scheduler.max_batch=3").loop
    context = loop.runner.context
    projection = context.model.speech.mtp.projection.weight

    def frame(kernels):
        backend = attrs.evolve(context.backend, kernels=kernels)
        head = CodePredictorHead(CodePredictorHead.Config(), attrs.evolve(context, backend=backend))
        for slot, mtp in (1, {"temperature": 0}), (2, {"temperature": 2, "top_k": 5}):
            head.admit(slot, prepared(loop.input_processor, Request(text="Hi.", seed=slot, mtp=mtp)))
        hidden = noise(2, projection.shape[1])
        with Ops() as ops:
            codes = head(hidden, torch.tensor([3, 8]), torch.tensor([2, 1]), torch.tensor([17, 4]))
        return codes.tolist(), ops.weights[projection.data_ptr()], ops.names

    expected, plain_projections, plain_ops = frame(PYTORCH)
    draw_code = choice.load(torch.device("cpu"), contextlib.nullcontext).draw_code
    codes, projections, ops = frame(PYTORCH._replace(draw_code=draw_code))
    passes = len(codes[0]) - 1
    assert codes == expected
    assert (plain_projections, projections) == (passes, 1)
    assert ops["draw_code_triton"] == passes
    # Only the frame's first code is looked up. Each plain pass adds its knobs, seeds and embeddings.
    assert (ops["index"], plain_ops["index"]) == (1, 1 + 3 * passes)
