"""The manual's own code, so that tests run what a reader would copy."""

import importlib.util
import re
import sys

from tests.helpers.support import ROOT


def import_example(page, marker, path, monkeypatch):
    """Saves the page's one Python block that holds `marker` as `path`, and imports it until the patch is undone."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    [code] = [block for block in blocks if marker in block]
    path.write_text(code)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module
