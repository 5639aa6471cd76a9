"""Long prefills and the codec's lone query head, against attention written out in float64, and their builds."""

import json

import pytest
import torch

from omnirun.kernels import Attention
from omnirun.kernels import attention as definition
from omnirun.kernels.store import store
from tests.kernels.test_triton import DEVICE, DTYPES, attention, check, noise, offline

pytestmark = pytest.mark.triton

PAGED = Attention.of(store, attention.attend).run  # Triton's KV write is slow to interpret, and has its own tests


@pytest.fixture
def no_gather(monkeypatch):
    monkeypatch.setattr(definition, "_masked_attention", lambda *_: pytest.fail("a mask was built"))


@pytest.mark.usefixtures("no_gather")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "spans", "block_size"),
    [
        ("talker", [(9, 1), (0, 65)], 16),  # beside a decode, and one row past a tile
        ("smollm2", [(3, 5), (100, 33), (0, 33)], 7),  # a later chunk; two in a group; a tile ends within a row's heads
        ("odd", [(63, 32)], 1),
    ],
)
def test_a_long_prefill_needs_no_mask(shape, dtype, spans, block_size):
    check(PAGED, shape, dtype, spans, block_size, pages=-(-max(map(sum, spans)) // block_size))


@pytest.mark.parametrize(("window", "length"), [(1, 40), (72, 40), (72, 8)])
def test_a_lone_head_with_a_window_on_a_ring(window, length):
    spans = [(0, length), (3 * window + 5, length)]
    check(PAGED, "one", torch.float32, spans, window + length - 1, pages=1, window=window)


def test_a_lone_head_with_a_split_context():
    check(PAGED, "one", torch.float32, [(2, 1), (400, 1)], 16, pages=26)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_soft_cap_and_blocks_that_left_the_window(rows):
    queries, keys, values = 4 * noise(rows, 1, 16, seed=0), noise(96, 16, seed=1), noise(96, 16, seed=2)
    positions = torch.arange(96 - rows, 96)
    distance = positions[:, None] - torch.arange(96)
    hidden = (distance < 0) | (distance >= 20)
    scores = 2 * torch.tanh(queries[:, 0].double() @ keys.double().T / 4 / 2)
    expected = scores.masked_fill(hidden, -torch.inf).softmax(1) @ values.double()
    keys[hidden.all(0)] = values[hidden.all(0)] = torch.nan
    cache = keys.view(6, 1, 16, 16), values.view(6, 1, 16, 16)
    tensors = queries, *cache, torch.arange(6)[None], torch.zeros_like(positions), positions
    actual = attention.attend(*(x.to(DEVICE) for x in tensors), torch.tensor([[1, rows, 96]]), 20, 2.0)
    torch.testing.assert_close(actual.cpu().double(), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("capability", ["86", *(pytest.param(x, marks=pytest.mark.slow) for x in ("80", "90"))])
def test_each_builds_once_and_fits_the_smallest_card(capability, tmp_path):
    built = json.loads(offline("offline_attention", capability, cache=tmp_path))
    for name in "talker", "gemma2", "float32":
        assert built[name]["kernels"] == ["_attend_prefill"]
        assert built[name]["tensor_cores"] == (name != "float32")
        assert built[name]["shared_bytes"] <= (227 if capability == "90" else 99) * 1024
    assert built["copy"]["kernels"] == ["_copy_rows"]

    # The two products of one head with a tile of 64 x 64 are 64 for each of 128 threads. Padded, they are 1,024.
    assert built["codec"]["kernels"] == ["_attend"]
    assert not built["codec"]["tensor_cores"]
    assert built["codec"]["float32_products"] < 256
