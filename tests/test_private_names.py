"""Tests and benchmarks use no private name of omnirun's, so its insides can change without them."""

import ast
import re

import pytest

from tests.helpers.support import ROOT

NAMED_TUPLE = {"_asdict", "_fields", "_replace"}  # These are public in spite of their underscores.
# The private names of other packages that are in use. Any that is written as `torch.….name` needs no entry.
FOREIGN = {
    *("_can_decompose", "_cdata", "_op_dk", "_schema", "_to_copy", "_unsafe_view", "_pin_memory"),  # torch
    *("_create_symbolic_sizes_strides_storage_offset", "_foreach_copy_"),  # torch
    "_patch_lang_tensor",  # Triton
    *("_from_config", "_keys_to_ignore_on_load_unexpected"),  # transformers
    *("_encode_audio", "_estimate_max_gen_len", "_generate_audio_stream_short_text"),  # pocket-tts
    "_logger",  # llama-cpp-python
    "_lib",  # ik-llama-cpp-python
    *("_http_vsn", "_http_vsn_str"),  # Python's own modules
}
BY_NAME = {"getattr", "setattr", "delattr", "object"}  # The last is `mock.patch.object`.
DOTTED = re.compile(r"\bomnirun(?:\.\w+)*\.(_[^\W_]\w*)")


def names_in(node):
    """The names that a node takes from an object or a module that may be omnirun's."""
    match node:
        case ast.Attribute(value=owner, attr=name) if not re.match(r"(self|cls)$|torch\b", ast.unparse(owner)):
            return [name]
        case ast.ImportFrom(module=str(module), names=aliases) if module.startswith("omnirun"):
            return [*module.split("."), *(alias.name for alias in aliases)]
        case ast.Call(func=function, args=[_, ast.Constant(value=str(name)), *_]):
            return [name] if ast.unparse(function).rpartition(".")[2] in BY_NAME else []
        case ast.Constant(value=str(text)):
            return DOTTED.findall(text)
    return []


def private_names(source):
    """Each with its line's number."""
    return [
        (node.lineno, name)
        for node in ast.walk(ast.parse(source))
        for name in names_in(node)
        if re.match(r"_[^_]", name) and name not in NAMED_TUPLE | FOREIGN
    ]


@pytest.mark.parametrize(
    "use",
    [
        "engine.{}.step()",
        "self.engine.{} = None",
        "from omnirun.api.call import {}",
        "monkeypatch.setattr(call, '{}', 1)",
        "mock.patch.object(call, '{}')",
        "mock.patch('omnirun.api.call.{}')",
    ],
)
def test_each_way_to_a_private_name_is_found(use):
    assert private_names(use.format("_inside")) == [(1, "_inside")]
    assert private_names(use.format("outside")) == []


def test_no_private_name_is_used():
    paths = [path for folder in ("tests", "benchmarks") for path in sorted((ROOT / folder).rglob("*.py"))]
    uses = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path in paths
        for line, name in private_names(path.read_text(encoding="utf-8"))
    ]
    assert not uses, "\n".join(uses)
