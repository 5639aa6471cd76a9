"""/v1/embeddings on checkpoints that sentence-transformers saved, against transformers' hidden states."""

import json

import pytest
import torch
from fastapi.testclient import TestClient

from omnirun.config.schema import ServerConfig
from omnirun.serve.app import make_app
from omnirun.serve.service import Service
from tests.helpers.support import build, copy_checkpoint
from tests.helpers.tiny_chat import TinyChat

USUAL = "Transformer", "Pooling", "Normalize"
MEAN = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}
QUERY = {"config_sentence_transformers": {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}}


@pytest.fixture(scope="module")
def chat(make_text_model):
    return TinyChat(make_text_model, "plain")


def embed(chat, tmp_path, kinds, pooling, files):
    """The answers to a plain request, and to one that asks for the last token's state."""
    folder = copy_checkpoint(chat.folder, tmp_path / "model")
    (folder / "1_Pooling").mkdir()
    modules = [
        {"path": f"{n}_{x}" if n else "", "type": f"sentence_transformers.models.{x}"} for n, x in enumerate(kinds)
    ]
    for stem, content in {"modules": modules, "1_Pooling/config": pooling, **files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    assembly = build("ar", folder, "model.max_len=64", mode="kernels")
    app = make_app(Service(assembly, ServerConfig(), "m"), None)
    with assembly.engine, TestClient(app, "http://127.0.0.1") as client:
        return [client.post("/v1/embeddings", json={"input": "A cat.", "pooling": x}).json() for x in (None, "last")]


@torch.no_grad()
def assert_pooled(chat, answer, text, positions, dimensions=None):
    [hidden] = chat.model.model(torch.tensor([chat.tokenizer.encode(text)])).last_hidden_state
    pooled = (hidden.mean(0) if positions == "mean" else hidden[-1])[:dimensions]
    torch.testing.assert_close(torch.tensor(answer["data"][0]["embedding"]), pooled / pooled.norm(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("pooling", "files", "expected"),
    [
        (MEAN, {}, ("A cat.", "mean")),
        ({"pooling_mode": "lasttoken"}, QUERY, ("Find: A cat.", "last")),
        ({"pooling_mode": "mean"}, {"config_sentence_transformers": {"truncate_dim": 8}}, ("A cat.", "mean", 8)),
    ],
)
def test_an_embedding_is_the_vector_that_the_checkpoint_declares(chat, tmp_path, pooling, files, expected):
    plain, last = embed(chat, tmp_path, USUAL, pooling, files)
    text, _, *dimensions = expected
    assert_pooled(chat, plain, *expected)
    assert_pooled(chat, last, text, "last", *dimensions)


@pytest.mark.parametrize(
    ("kinds", "pooling", "files", "cause"),
    [
        (("Transformer", "Pooling", "Dense"), MEAN, {}, "Dense"),
        (USUAL, MEAN | {"pooling_mode_max_tokens": True}, {}, "mean and max_tokens"),
        (USUAL, MEAN | {"include_prompt": False}, QUERY, "leaves out its default prompt"),
        (USUAL, "damaged", {}, "cannot be read"),
    ],
)
def test_a_vector_that_cannot_be_reproduced_is_refused(chat, tmp_path, kinds, pooling, files, cause):
    plain, last = embed(chat, tmp_path, kinds, pooling, files)
    assert cause in plain["error"]["message"]
    assert_pooled(chat, last, "A cat.", "last")
