"""Regenerates the tables in docs/performance.md, and the README's plot.

The page itself says what to run. Each generated part stands between two comments, right after the block of commands
that prints it. This runs those commands, and ends their output with the machine and the commit.
"""

import argparse
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.helpers.paths import ROOT
from omnirun.system import machine

PAGE = ROOT / "docs" / "performance.md"
PART = re.compile(
    r"```sh\n(?P<commands>[^`]*)```\n\n<!-- figures: (?P<name>[\w-]+) -->\n(?P<figures>.*?)<!-- end -->", re.DOTALL
)
# The instruction sets that change our kernels' speed, by their flags in /proc/cpuinfo.
INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx_vnni": "AVX-VNNI",
    "avx512_vnni": "VNNI",
    "avx512_bf16": "BF16",
    "asimddp": "NEON dot products",
}


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def provenance() -> str:
    instructions = ", ".join(name for flag, name in INSTRUCTIONS.items() if flag in machine.cpu_flags())
    commit = git("rev-parse", "--short", "HEAD")
    if git("status", "--porcelain", "--", "src", "conf", "benchmarks"):
        commit += " with uncommitted changes"
    processor = f"{machine.processor()} ({instructions})"
    return f"*{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}, commit {commit}.*"


def output_of(commands: str) -> str:
    """Each command is `python` and its arguments. Raises CalledProcessError if one fails."""
    outputs = []
    for command in commands.splitlines():
        print(command, file=sys.stderr)
        _, *arguments = shlex.split(command)
        output = subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)
        outputs.append(output.strip())
    return "\n\n".join(outputs)


def regenerate(page: Path, names: list[str], caption: str) -> list[str]:
    """Saves the page after each part. Returns the names of the parts that failed, which keep their old figures."""
    failed = []
    for name in names:
        started = time.monotonic()
        try:
            output = output_of(parts_of(page)[name]["commands"])
        except subprocess.CalledProcessError as error:
            print(f"{error.output}{name} failed with status {error.returncode}", file=sys.stderr)
            failed.append(name)
            continue
        part = parts_of(page)[name]  # the page may have been edited in the meantime
        start, end = part.span("figures")
        page.write_text(f"{part.string[:start]}\n{output}\n\n{caption}\n\n{part.string[end:]}", encoding="utf-8")
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return failed


def parts_of(page: Path) -> dict[str, re.Match[str]]:
    return {part["name"]: part for part in PART.finditer(page.read_text(encoding="utf-8"))}


def main() -> None:
    names = list(parts_of(PAGE))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    if failed := regenerate(PAGE, args.only, provenance()):
        sys.exit(f"These parts failed, and keep their old figures: {', '.join(failed)}")


if __name__ == "__main__":
    main()
