import gc
import importlib.util
import os
import signal

import pytest
import torch
import transformers
from hypothesis import settings

from tests.helpers import interpreted
from tests.helpers.simulated_cuda import simulated_cuda
from tests.helpers.support import HAS_GPU, TINY_TTS, build
from tests.helpers.tiny_omni import TinyOmni

if "PYTEST_XDIST_WORKER" in os.environ:  # tiny models gain little from threads, and the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# A shell starts a background job with Ctrl-C ignored, which the tests that send it would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and not HAS_GPU:
    interpreted.install()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

_TINY = {
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that neither worker waits for the other at the end."""
    items.sort(key=lambda item: item.path.name != "test_traffic.py")


def pytest_collection_finish():
    """Each full collection would otherwise walk all that torch and transformers have imported."""
    gc.freeze()


def pytest_unconfigure():
    """Triton's bindings report frozen objects as leaks when Python exits."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def card(request, caplog):
    """Without a GPU, a test marked `replay` has a simulated one, which this gives. No kernel may fail its check."""
    marks = {mark.name for mark in request.node.iter_markers()}
    if marks & {"triton", "replay"} and not HAS_TRITON:
        pytest.skip("needs Triton")
    if "replay" in marks and not HAS_GPU:
        with simulated_cuda() as simulated:
            yield simulated
    else:
        yield None
    assert not [record.message for record in caplog.get_records("call") if "failed its check" in record.message]


@pytest.fixture(autouse=True)
def loaded_builds(caplog):
    """A compiled test is a test of the builds that users load, so none may fall back to torch.compile unseen."""
    yield
    records = caplog.get_records("setup") + caplog.get_records("call")
    assert not [record.message for record in records if "building ahead of time failed" in record.message]


@pytest.fixture(scope="session", autouse=True)
def own_voices(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def make_text_model(tmp_path_factory):
    """Saves a seeded transformers model, and returns it with its folder."""

    def make(family="llama", shard_size="1GB", **changes):
        config = transformers.AutoConfig.for_model(family, **{**_TINY, **changes})
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config).eval()
            for name, weight in model.named_parameters():  # the default zeros and ones would hide a forgotten tensor
                weight.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
        folder = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder, max_shard_size=shard_size)
        return model, folder

    return make


@pytest.fixture(scope="session")
def tiny_llama(make_text_model):
    return make_text_model()[1]


@pytest.fixture(scope="session")
def large_table_llama(make_text_model):
    """Its embedding table has over 64 MiB, so the weight cache maps it."""
    return make_text_model(vocab_size=350_000, tie_word_embeddings=True)[1]


@pytest.fixture(scope="session")
def text_assembly(tiny_llama):
    return build("ar", tiny_llama, "scheduler.max_batch=4", "scheduler.max_step_tokens=24", mode="kernels")


@pytest.fixture(scope="session")
def text_engine(text_assembly):
    return text_assembly.engine


@pytest.fixture(scope="session")
def speech_assembly():
    return build("ar_mtp", TINY_TTS, "scheduler.max_batch=4", "scheduler.max_step_tokens=24", mode="kernels")


@pytest.fixture(scope="session")
def speech_engine(speech_assembly):
    return speech_assembly.engine


@pytest.fixture(scope="session")
def tiny_omni(tmp_path_factory):
    return TinyOmni(tmp_path_factory.mktemp("omni"))
