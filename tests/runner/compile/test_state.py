"""What a build is keyed by, and which changes to a part are noticed. Nothing here is built."""

import subprocess
import sys
import types

import pytest
import torch

from omnirun import parts
from omnirun.runner.compile.reads import observe
from omnirun.runner.compile.state import State

SOURCE = """
import functools, types
import attrs, torch

OFFSET = 1.0
settings = types.ModuleType("settings")
settings.gain = 2.0

@functools.cache
def cached():
    return 3.0

def helper(x, by=1.0):
    return x + by + OFFSET

def scaler(factor):
    return lambda x: x * factor

@attrs.define
class Slotted:
    value: float = 1.0

class Base:
    def shift(self, x):
        return x + 1

class Part(Base):
    power = 2

    def __init__(self):
        self.scale = 2.0
        self.options = {"low": -1.0}
        self.steps = [1.0]
        self.flags = {"a"}
        self.slotted = Slotted()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
        self.table = torch.ones(4)
        self.other = torch.ones(4)
        self.closed = scaler(2.0)
        self.bound = functools.partial(helper, by=2.0)
        self.log = []
        self.index = 0

    @property
    def twice(self):
        return 2 * self.scale

    def shift(self, x):
        return super().shift(x)

    def __call__(self, x):
        if x is None:
            return self.index
        x = self.net(x) * self.twice + self.table + self.other + self.options["low"] + sum(self.steps)  # a comment
        x = self.closed(self.bound(helper(x))) * settings.gain + self.slotted.value + cached()
        return self.shift(x) ** self.power + ("a" in self.flags)
"""


def module_of(source):
    module = types.ModuleType("mine")
    exec(source, vars(module))
    return module


def snapshots(part):
    """A function that takes one, after a call of the part."""
    with torch.no_grad():
        _, reads = observe(part, [torch.ones(2, 4)], may_repeat=True)
    return lambda: State({"part": (part, None)}, reads)


def description(source):
    return snapshots(module_of(source).Part())().description


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ("part.scale = 3.0", "part.scale"),
        ("part.scale = 2", "part.scale"),
        ("del part.scale", "part.scale"),
        ("part.options['low'] = 0.0", "part.options['low']"),
        ("part.options['high'] = 0.0", "part.options"),
        ("part.steps.append(1.0)", "part.steps"),
        ("part.steps[0] = 2.0", "part.steps[0]"),
        ("part.flags ^= {'a', 'b'}", "part.flags"),
        ("part.slotted.value = 2.0", "part.slotted.value"),
        ("part.power = 3", "part.power"),
        ("Part.power = 3", "type(part).power"),
        ("Base.shift = lambda self, x: x", ".shift"),
        ("Part.__call__ = lambda self, x: x", "__call__"),
        ("part.net[1].eps = 1.0", ".eps"),
        ("part.net[0].register_forward_hook(print)", "_forward_hooks"),
        ("part.net.double()", "['weight']"),
        ("part.net[0].weight.data = torch.ones(4, 5)", "['weight']"),
        ("part.net[0].weight.requires_grad_(False).t_()", "['weight']"),
        ("part.table = torch.ones(1)", "part.table"),
        ("part.other = part.table", "part.other"),
        ("part.other = part.table[:]", "part.other"),
        ("part.closed = scaler(3.0)", "part.closed.factor"),
        ("part.bound.keywords['by'] = 0.0", "part.bound.keywords['by']"),
        ("helper.__defaults__ = (0.0,)", "__defaults__"),
        ("OFFSET = 0.0", "mine.OFFSET"),
        ("settings.gain = 1.0", "mine.settings.gain"),
    ],
)
def test_a_change_is_noticed_and_named(change, place):
    module = module_of(SOURCE)
    module.part = module.Part()
    snapshot = snapshots(module.part)
    before = snapshot()
    assert not before.has_changed()
    exec(change, vars(module))
    assert before.has_changed()
    assert place in snapshot().difference(before)


@pytest.mark.parametrize(
    ("change", "moves"),
    [
        ("part.log.append(1)", False),
        ("part.index = 5", False),
        ("part.new = 5", False),
        ("part.scale = float('2')", False),
        ("part.table.mul_(2)", False),
        ("part.table = torch.zeros(4)", True),
        ("part.net[0].weight.data = torch.ones(4, 4)", True),
    ],
)
def test_what_the_build_does_not_hold_may_change(change, moves):
    part = module_of(SOURCE).Part()
    snapshot = snapshots(part)
    before = snapshot()
    exec(change)
    assert snapshot().difference(before) is None
    assert (snapshot().difference(before, same_memory=True) is not None) == moves
    assert before.has_changed() or not moves


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x + by", "x - by"),
        ("x + 1", "x + 2"),
        ("x * factor", "x / factor"),
        ("2 * self.scale", "3 * self.scale"),
        ("return 3.0", "return 4.0"),
        ("OFFSET = 1.0", "OFFSET = 1.5"),
        ("x is None", "len(x) > 8"),
        ("LayerNorm(4)", "RMSNorm(4)"),
    ],
)
def test_an_edit_changes_the_description(old, new):
    assert old in SOURCE
    assert description(SOURCE.replace(old, new)) != description(SOURCE)


def test_an_edit_is_noticed_in_a_function_whose_result_was_cached():
    modules = [module_of(SOURCE), module_of(SOURCE.replace("return 3.0", "return 4.0"))]
    assert [module.cached() for module in modules] == [3, 4]
    first, second = (snapshots(module.Part())() for module in modules)
    assert "cached" in first.difference(second)


def test_an_attribute_whose_name_is_computed_is_watched():
    part = module_of(SOURCE.replace("self.options[", "getattr(self, f'w{1}') + self.options[")).Part()
    part.w1 = 1.0
    snapshot = snapshots(part)
    before = snapshot()
    part.w1 = 2.0
    assert (before.has_changed(), snapshot().difference(before)) == (True, "part.w1")


def test_comments_and_the_process_do_not_change_the_description():
    code = f"from {__name__} import SOURCE, description; print(ascii(description(SOURCE)))"
    elsewhere = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert elsewhere.strip() == ascii(description("\n\n" + SOURCE.replace("# a comment", "# another")))


def test_a_debuggers_tracer_is_put_back():
    def tracer(frame, event, argument):
        return None

    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        with pytest.raises(ZeroDivisionError):
            observe(lambda: 1 / 0, [])
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)


OTHER_WAYS = """
import dataclasses, enum, functools, os, weakref

SCALE = 2.0

@functools.cache
def cached():
    return SCALE

def helper():
    return helper.scale
helper.scale = 2.0

class Mode(enum.Enum):
    SOFT = functools.partial(helper)
Mode.SOFT.scale = 2.0

@dataclasses.dataclass
class Settings:
    factor: float = 2.0

class Part:
    scale_a = 2.0

    def __init__(self):
        self.mode, self.kind, self.ready, self.late = "a", Mode.SOFT, False, 2.0
        self.settings, self.values = Settings(), {"k": 2.0}
        self.ref, self.get = weakref.ref(self.settings), self.values.get
        self.sparse = torch.eye(4).to_sparse()
        cached()

    def __call__(self, x):
        if not self.ready:
            self.ready = True
            return x
        BODY
"""


@pytest.mark.parametrize(
    ("body", "change"),
    [
        ("return x * self.late", "part.late = 3.0"),
        ("from knobs import GAIN; return x * GAIN", "knobs.GAIN = 3.0"),
        ("return x * float(os.getenv('OMNIRUN_TEST_GAIN', 1))", "patch.setenv('OMNIRUN_TEST_GAIN', '3')"),
        ("return x * sum(dataclasses.asdict(self.settings).values())", "part.settings.factor = 3.0"),
        ("return x * getattr(self, f'scale_{self.mode}')", "Part.scale_a = 3.0"),
        ("return x * cached()", "SCALE = 3.0"),
        ("return x * helper()", "helper.scale = 3.0"),
        ("return x * self.kind.scale", "Mode.SOFT.scale = 3.0"),
        ("return x * self.ref().factor", "part.settings.factor = 3.0"),
        ("return x * self.get('k')", "part.values['k'] = 3.0"),
        ("return x @ self.sparse * self.late", "part.late = 3.0"),
    ],
)
def test_a_value_that_is_read_in_a_roundabout_way_is_watched(body, change, monkeypatch):
    knobs = types.ModuleType("knobs")
    knobs.GAIN = 2.0
    monkeypatch.setitem(sys.modules, "knobs", knobs)
    module = module_of("import torch" + OTHER_WAYS.replace("BODY", body))
    vars(module).update(part=module.Part(), knobs=knobs, patch=monkeypatch)
    snapshot = snapshots(module.part)
    before = snapshot()
    assert "0x" not in str(before.description)
    monkeypatch.setenv("OMNIRUN_TEST_OTHER", "1")
    module.late = "a global that only has the name of an attribute"
    assert snapshot().difference(before) is None
    exec(change, vars(module))
    assert before.has_changed()
    assert snapshot().difference(before)


class TakesNotes(parts.GumbelSampler):
    def __init__(self, config, context):
        super().__init__(config, context)
        self.counts, self.seeds = {}, {}

    def __call__(self, logits, slots, positions):
        return super().__call__(-logits, slots, positions)


def test_a_parts_notes_may_have_names_that_the_default_part_reads_elsewhere(text_assembly):
    sampler = TakesNotes(TakesNotes.Config(), text_assembly.loop.runner.context)
    zero = torch.zeros(1, dtype=torch.int64)
    _, reads = observe(sampler, [torch.zeros(1, 300), zero, zero])
    before = State({"sampler": (sampler, None)}, reads)
    sampler.counts[0] = sampler.seeds[0] = 1
    assert not before.has_changed()
    assert {"counts", "seeds"} <= {path.rpartition(".")[2] for path in before.description}
