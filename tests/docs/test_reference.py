"""The generated reference is up to date, and leaves nothing out."""

import importlib
import re

import attrs
import griffe
import pytest

from omnirun import Request, Result
from omnirun.config.compose import compose_for_engine
from omnirun.config.parts import OPTIONS
from omnirun.config.presets import options
from omnirun.config.tree import dotted_keys
from tools import reference

PYTHON, REQUESTS, CONFIGURATION = reference.PAGES


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_the_page_is_what_the_source_gives(page):
    is_current = page.read_text() == reference.regenerated(page)
    assert is_current, "run: python -m tools.reference"


@pytest.mark.parametrize(
    ("path", "page"),
    [
        ("omnirun.Request.top_k", REQUESTS),
        ("omnirun.Result.total_ms", REQUESTS),
        ("omnirun.config.schema.CacheConfig.prefix", CONFIGURATION),
        ("omnirun.Engine.close", PYTHON),
        ("omnirun.models.rms_norm", PYTHON),
    ],
)
def test_a_missing_description_is_an_error(path, page, monkeypatch):
    source = reference.package().modules_collection[path]
    monkeypatch.setattr(source.final_target if isinstance(source, griffe.Alias) else source, "docstring", None)
    with pytest.raises(reference.UndescribedError, match=path.rpartition(".")[2]):
        reference.regenerated(page)


@pytest.mark.parametrize("module", ["omnirun", "omnirun.parts", "omnirun.models", "omnirun.quality", "omnirun.testing"])
def test_every_public_name_has_a_section(module):
    sections = re.findall(r"^### `(\w+)`$", PYTHON.read_text(), re.MULTILINE)
    assert set(importlib.import_module(module).__all__) <= set(sections)


def test_every_field_is_listed_once():
    page = REQUESTS.read_text()
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == list(attrs.fields_dict(Request))
    assert re.findall(r"^- `(\w+): ", page, re.MULTILINE) == list(attrs.fields_dict(Result))


def test_every_config_key_is_listed():
    choices = [(runner, []) for runner in options("runner")]
    choices += [("ar", [f"runner/drafter={stock.option}"]) for stock in OPTIONS["drafter"]]
    keys = {
        re.sub(r"^stages\.\w+\.(?!max_lead)", "", key)  # a stage has the top level's keys
        for runner, overrides in choices
        for key in dotted_keys(compose_for_engine(runner, overrides, None))
    }
    assert {"cache.prefix", "runner.drafter.context", "stages.talker.max_lead"} <= keys
    groups = {key.rpartition(".")[0] for key in keys}
    by_pattern = re.compile(r"(request|input_columns)\..*|.*\._target_")
    listed = set(re.findall(r"`([\w.]+)`", CONFIGURATION.read_text()))
    assert {key for key in keys - groups - listed if not by_pattern.fullmatch(key)} == set()
