"""The command that regenerates the figures in the manual."""

import importlib.util
import shlex

from benchmarks.reports import figures

PAGE = """\
Before.

```sh
python -c "print('| 1 |')"
python -c "print(6 * 7)"
```

<!-- figures: good -->
old
<!-- end -->

```sh
python -c "print('half'); exit(3)"
```

<!-- figures: bad -->
kept
<!-- end -->

After.
"""


def test_a_part_gets_its_output_and_one_that_fails_keeps_its_figures(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    assert figures.regenerate(page, ["bad", "good"], "*Here.*") == ["bad"]
    assert page.read_text() == PAGE.replace("old\n", "\n| 1 |\n\n42\n\n*Here.*\n\n")


def test_every_part_of_the_manual_is_found_and_names_reports_that_exist():
    parts = figures.parts_of(figures.PAGE)
    assert len(parts) == figures.PAGE.read_text().count("<!-- figures") > 0
    for part in parts.values():
        for command in part["commands"].splitlines():
            python, flag, module, *_ = shlex.split(command)
            assert (python, flag) == ("python", "-m")
            assert importlib.util.find_spec(module)
