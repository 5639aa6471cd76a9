"""Swapping a part for a class of one's own."""

from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import attrs
import pytest
import torch
from msgspec import Meta

from omnirun import ConfigError, Request, parts, read_results
from omnirun.cli.main import main
from omnirun.config.compose import compose
from omnirun.config.parts import PARTS
from omnirun.engine.startup.parts import read_runner
from omnirun.testing import Harness
from tests.helpers.counting import CountingSampler
from tests.helpers.job_folders import write_rows
from tests.helpers.manual import import_example
from tests.helpers.postponed_config import Postponed, Unresolved
from tests.helpers.support import TINY_TTS, build, joined, load, overrides


class RepeatingHead(parts.CodePredictorHead):
    def __call__(self, hidden, first, slots, positions):
        return first[:, None].expand(-1, 16)


class Incomplete:
    Config = CountingSampler.Config

    def __init__(self, config, context):
        pass


class ModuleWithoutForward(torch.nn.Module):
    def __init__(self, config, context):
        super().__init__()

    def admit(self, slot, request):
        pass


class ModuleSampler(ModuleWithoutForward):
    """It has no Config. Its dropout would make every token 0 in training mode."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.offset = torch.nn.Parameter(torch.tensor(40.0))
        self.dropout = torch.nn.Dropout(1.0)

    def forward(self, logits, slots, positions):
        return self.dropout(positions + self.offset).long()


class ModuleWithoutSuper(ModuleSampler):
    def __init__(self, config, context):
        pass


class ModuleWithoutInit(torch.nn.Module):
    pass


class ProtocolWithoutInit(parts.Sampler):
    pass


class PlainConfig(CountingSampler):
    class Config:
        start = 0


MODULE_SAMPLER = f"runner.sampler._target_={__name__}.ModuleSampler"


def test_a_module_without_a_config_is_a_sampler(tiny_llama):
    [result] = load("ar", tiny_llama, MODULE_SAMPLER).generate([Request(token_ids=[5], max_tokens=3)])
    assert result.token_ids == [40, 41, 42]


def test_a_module_is_frozen_and_moved_to_the_device():
    configs, _ = read_runner(compose(["+runner=ar", MODULE_SAMPLER])["runner"])
    sampler = configs["sampler"].build(SimpleNamespace(device=torch.device("meta")))
    assert (sampler.offset.device.type, sampler.offset.requires_grad) == ("meta", False)


@pytest.mark.parametrize("runner", ["ar", "ar_mtp"])
def test_any_part_may_lack_a_config(runner):
    stock = compose([f"+runner={runner}"])["runner"]
    target = {"_target_": f"{__name__}.ModuleSampler"}
    swapped = {name: stock[name] | target for name in PARTS if stock.get(name)}
    configs, _ = read_runner(swapped)
    assert [attrs.asdict(part.config) for part in configs.values()] == [{}] * 7


@pytest.mark.parametrize("setting", ["+runner.sampler.scale=2", "runner.sampler.greedy_below=0.5"])
def test_a_part_without_a_config_takes_no_settings(setting):
    with pytest.raises(ConfigError, match=r"unknown key 'runner\.sampler\..* takes no settings"):
        read_runner(compose(["+runner=ar", MODULE_SAMPLER, setting])["runner"])


def test_a_users_sampler(tiny_llama):
    target = "runner.sampler._target_=tests.helpers.counting.CountingSampler"
    engine = load("ar", tiny_llama, target, "+runner.sampler.start=100")
    results = engine.generate([Request(token_ids=[5], max_tokens=3), Request(token_ids=[5] * 8, max_tokens=2)])
    assert [result.token_ids for result in results] == [[100, 101, 102], [107, 108]]


def test_a_users_mtp_head():
    engine = load("ar_mtp", TINY_TTS, f"runner.mtp_head._target_={__name__}.RepeatingHead")
    [result] = engine.generate([Request(text="Hi.", max_tokens=3, ignore_eos=True, export=["codes"])])
    assert result.tensors["codes"].tolist() == [[token] * 16 for token in result.token_ids]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("runner.sampler._target_=nowhere.Sampler", "cannot import 'nowhere.Sampler'"),
        ("runner.sampler._target_=collections.Counter", r"cannot be built as Part\(config, context\)"),
        (f"runner.sampler._target_={__name__}.Follow", "cannot be built as Part"),
        (f"runner.sampler._target_={__name__}.ModuleWithoutInit", "cannot be built as Part"),
        (f"runner.sampler._target_={__name__}.ProtocolWithoutInit", "cannot be built as Part"),
        (f"runner.sampler._target_={__name__}.ModuleWithoutForward", "without a forward"),
        (f"runner.sampler._target_={__name__}.ModuleWithoutSuper", r"with super\(\).__init__"),
        (f"runner.sampler._target_={__name__}.PlainConfig", "is not an attrs class"),
        ("runner.sampler=gumbel", "runner/sampler="),
        (f"runner.sampler._target_={__name__}.Incomplete", "lacks a method of omnirun.parts.Sampler"),
        ("+runner.sampler.start=1", "unknown key 'runner.sampler.start'"),
        ("runner.capture.buckets=[0]", "runner.capture.buckets"),
    ],
)
def test_a_wrong_part_is_named(tiny_llama, override, message):
    with pytest.raises(ConfigError, match=message):
        load("ar", tiny_llama, override)


@attrs.frozen
class Inner:
    depth: int = 1


@attrs.frozen
class Typed:
    count: int = 1
    scale: float = 1.0
    mode: Literal["soft", "hard"] = "soft"
    share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    sizes: tuple[int, ...] = ()
    inner: Inner = Inner()
    limit: int = None


@attrs.define  # and so unhashable
class Odd:
    words: list[str] = attrs.field(default="", converter=str.split)
    path: Path = Path()
    dtype: torch.dtype = torch.float32
    _private: int = 0
    derived: int = attrs.field(init=False, default=0)


@attrs.frozen
class Required:
    size: int


class Configured(CountingSampler):
    """A test gives it a Config, and it keeps the instance that it gets."""

    def __init__(self, config, context):
        self.config, self.start = config, 0


@pytest.fixture
def configure(tiny_llama, monkeypatch):
    def run(config_class, *settings):
        monkeypatch.setattr(Configured, "Config", config_class)
        keys = [f"runner.sampler._target_={__name__}.Configured", *(f"+runner.sampler.{x}" for x in settings)]
        return Harness("ar", *overrides(tiny_llama), *keys).parts.sampler.config

    return run


def test_a_users_config_gets_values_of_its_types(configure):
    config = configure(Typed, "scale=3", "mode=hard", "share=0.5", "sizes=[1,2]", "inner.depth=4", "limit=null")
    assert config == Typed(scale=3.0, mode="hard", share=0.5, sizes=(1, 2), inner=Inner(4), limit=None)
    assert isinstance(config.scale, float)
    assert attrs.astuple(configure(Postponed, "count=2", "inner.depth=3")) == (2, (3,))
    assert configure(Unresolved, "count=2", "path=a/b") == Unresolved(2, "a/b")


def test_a_field_with_a_converter_or_a_type_beyond_yaml_gets_what_was_written(configure):
    config = configure(Odd, "words='a b'", "path=a/b", "dtype=float16")
    assert (config.words, config.path, config.dtype) == (["a", "b"], "a/b", "float16")


def test_a_private_field_is_set_by_its_name_in_init(configure):
    assert configure(Odd, "private=3") == Odd(private=3)


@pytest.mark.parametrize(
    ("config_class", "settings", "message"),
    [
        (Typed, ["count=many"], "runner.sampler.count: Expected `int`, got `str`"),
        (Typed, ["count=true"], "runner.sampler.count: Expected `int`, got `bool`"),
        (Typed, ["count=null"], "runner.sampler.count: Expected `int`, got `null`"),
        (Typed, ["mode=firm"], "runner.sampler.mode: 'firm' is not one of soft, hard"),
        (Typed, ["share=1.5"], "runner.sampler.share: Expected `float` <= 1.0"),
        (Typed, ["sizes=2"], "runner.sampler.sizes: .* Put even a single value in brackets"),
        (Typed, ["inner.depth=deep"], "runner.sampler.inner.depth: Expected `int`"),
        (Typed, ["inner.dept=1"], "Did you mean 'runner.sampler.inner.depth'"),
        (Typed, ["inner=1"], "runner.sampler.inner is a group of keys"),
        (Typed, ["limit=none"], "runner.sampler.limit: Expected `int`"),
        (Postponed, ["count=0"], "runner.sampler.count: Expected `int` >= 1"),
        (Postponed, ["inner.depth=deep"], "runner.sampler.inner.depth: Expected `int`"),
        (Unresolved, ["count=many"], "runner.sampler.count: Expected `int`"),
        (Odd, ["private=many"], "runner.sampler.private: Expected `int`"),
        (Odd, ["_private=1"], "Did you mean 'runner.sampler.private'"),
        (Odd, ["derived=1"], "unknown key 'runner.sampler.derived'"),
        (Required, [], r"runner.sampler.size has no default. Add \+runner.sampler.size="),
    ],
)
def test_a_wrong_setting_of_a_users_part_is_named(configure, config_class, settings, message):
    with pytest.raises(ConfigError, match=message):
        configure(config_class, *settings)


NORMS = "runner.hidden_exporter._target_=norms.NormExporter"
NORM_REQUESTS = [
    Request(token_ids=[5, 6, 7] * 6 + [last], max_tokens=20, temperature=0, ignore_eos=True, export=["norm"])
    for last in (8, 9, 10)
]


@pytest.fixture
def norm_exporter(tmp_path, monkeypatch):
    return import_example("parts.md", "class NormExporter", tmp_path / "norms.py", monkeypatch).NormExporter


def assert_norms(results, requests, text_engine):
    """They are the norms of the hidden states that the default exporter gives."""
    expected = text_engine.generate(attrs.evolve(request, export=["hidden"]) for request in requests)
    for result, right in zip(results, expected, strict=True):
        assert result.token_ids == right.token_ids
        torch.testing.assert_close(result.tensors, {"norm": right.tensors["hidden"].norm(dim=1)}, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("norm_exporter")
@pytest.mark.parametrize(
    ("settings", "positions", "counter"),
    [
        (["scheduler.max_step_tokens=5"], "all", None),
        (["scheduler.max_step_tokens=5"], "output", "prefix_hit_tokens"),
        (["cache.num_blocks=18"], "all", "preemptions"),
        (["cache.num_blocks=14", "scheduler.overlap=true"], "output", "preemptions"),
        (["runner.drafter.max_tokens=3", "runner.drafter.min_match=1"], "all", "draft_tokens"),
    ],
)
def test_the_manuals_new_export(tiny_llama, text_engine, settings, positions, counter):
    assembly = build("ar", tiny_llama, NORMS, "scheduler.max_batch=3", "cache.block_size=4", *settings)
    requests = [attrs.evolve(request, export_positions=positions) for request in NORM_REQUESTS]
    assert_norms(assembly.engine.generate(requests), requests, text_engine)
    assert counter is None or assembly.counts()[counter] > 0


@pytest.mark.usefixtures("norm_exporter")
def test_a_new_export_in_a_stream(tiny_llama, text_engine):
    chunks = list(load("ar", tiny_llama, NORMS).stream(NORM_REQUESTS[0]))
    assert sum("norm" in chunk.tensors for chunk in chunks) > 1
    assert_norms([joined(chunks)], NORM_REQUESTS[:1], text_engine)


@pytest.mark.usefixtures("norm_exporter")
def test_a_new_export_in_a_result_folder(tiny_llama, text_engine, tmp_path):
    write_rows(tmp_path / "in.jsonl", *({"token_ids": request.token_ids} for request in NORM_REQUESTS))
    fields = "request.max_tokens=20", "request.temperature=0", "request.ignore_eos=true", "request.export=[norm]"
    files = f"input={tmp_path / 'in.jsonl'}", f"output={tmp_path / 'out'}"
    assert main(["+runner=ar", *overrides(tiny_llama), NORMS, *fields, *files]) == 0
    assert_norms(read_results(tmp_path / "out"), NORM_REQUESTS, text_engine)


@pytest.mark.usefixtures("norm_exporter")
def test_an_export_that_nobody_declared_is_refused(tiny_llama, text_engine):
    [misspelled] = load("ar", tiny_llama, NORMS).generate([Request(token_ids=[5], export=["norms"])])
    assert misspelled.error == "unknown export 'norms'. Did you mean 'norm'?"
    [undeclared] = text_engine.generate(NORM_REQUESTS[:1])
    assert "unknown export 'norm'" in undeclared.error


@pytest.mark.parametrize(
    ("names", "message"),
    [
        *((("norm", name), f"'{name}' in extra_exports is taken") for name in ("hidden", "hidden.1", "codes", "audio")),
        ("norm", "must be a class attribute that lists names"),
    ],
)
def test_a_wrong_declaration_of_exports_is_refused(tiny_llama, norm_exporter, names, message):
    norm_exporter.extra_exports = names
    with pytest.raises(ConfigError, match=message):
        load("ar", tiny_llama, NORMS)


class Follow:
    """A logits processor that makes each token the one before plus a step, which a request may choose."""

    def __init__(self, step):
        self.step = step

    def __call__(self, logits, token_ids, request):
        logits[token_ids[-1] + request.additional_information.get("step", self.step)] += 1000
        return logits


@pytest.mark.parametrize("extra", ["scheduler.overlap=true", "runner.drafter.max_tokens=3"])
def test_a_users_logits_processor(tiny_llama, extra):
    engine = load("ar", tiny_llama, f"+runner.logits_processors.mine={{_target_:{__name__}.Follow,step:1}}", extra)
    request = Request(token_ids=[5, 6, 7, 8, 50, 4], max_tokens=6)
    default, own, failed = engine.generate(
        attrs.evolve(request, additional_information=x) for x in (None, {"step": 10}, {"step": 900})
    )
    assert (default.token_ids, own.token_ids) == ([5, 6, 7, 8, 9, 10], [14, 24, 34, 44, 54, 64])
    assert "the logits processor Follow raised IndexError" in failed.error


def test_an_errors_kind_says_whose_fault_it_is(tiny_llama):
    engine = load("ar", tiny_llama, f"+runner.logits_processors.mine={{_target_:{__name__}.Follow,step:1}}")
    fine, refused, dead_end, raised = engine.generate(
        Request(token_ids=[5], max_tokens=2, **fields)
        for fields in (
            {},
            {"temperature": -1},
            {"allowed_token_ids": [7], "stop_token_ids": [7], "min_tokens": 1},
            {"additional_information": {"step": 900}},
        )
    )
    assert (fine.error_kind, fine.error) == (None, None)
    assert (refused.error_kind, "temperature" in refused.error) == ("request", True)
    assert (dead_end.error_kind, "no token could be sampled" in dead_end.error) == ("request", True)
    assert (raised.error_kind, "raised IndexError" in raised.error) == ("engine", True)
