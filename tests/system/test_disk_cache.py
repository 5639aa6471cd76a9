"""The cache of packed weights, and the limit on the whole cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import omnirun
from omnirun import ConfigError, Request
from omnirun.config.schema import CompileConfig
from omnirun.kernels import native
from omnirun.runner.compile import aot
from omnirun.runner.compile.kernel_choice import choose_kernels
from omnirun.runner.compile.policy import BuildPolicy
from omnirun.system import disk_cache
from tests.helpers.support import copy_checkpoint, load

READ = Request(token_ids=list(range(3, 43)), max_tokens=0, export=["hidden"])


@pytest.fixture
def cache(tmp_path, monkeypatch, text_engine):
    """An empty one, but for the CPU kernels."""
    kernels = native.library_path()
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path / "cache"))
    native.library_path().parent.mkdir(parents=True)
    shutil.copy(kernels, native.library_path())
    return tmp_path / "cache"


def hidden(folder, *overrides, mode="kernels"):
    return load("ar", folder, *overrides, mode=mode).generate([READ])[0].tensors["hidden"]


def test_a_warm_start_packs_nothing_and_a_changed_checkpoint_is_seen(cache, tiny_llama, tmp_path):
    folder = copy_checkpoint(tiny_llama, tmp_path / "model")
    cold = hidden(folder)
    matrices = {path: path.stat() for path in cache.glob("weights/*/*")}
    assert torch.equal(hidden(folder), cold)
    assert len(matrices) == 9
    assert all(path.stat().st_ino == before.st_ino for path, before in matrices.items())
    assert all(x.stat().st_mode & 0o44 == x.parent.stat().st_mode & 0o44 for x in cache.glob("weights/*/*"))
    assert not torch.equal(hidden(folder, "model.dtype=bfloat16"), cold)

    # In place, with the same size and the same modification time, as `cp -p` would leave it.
    path, tensors = folder / "model.safetensors", load_file(tiny_llama / "model.safetensors")
    before = path.stat()
    tensors["model.layers.1.mlp.up_proj.weight"] *= 2
    save_file(tensors, tmp_path / "changed", {"format": "pt"})
    path.write_bytes((tmp_path / "changed").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    torch.testing.assert_close(hidden(folder), hidden(folder, mode="pytorch"), atol=1e-4, rtol=1e-4)
    assert (hidden(folder) - cold).abs().max() > 0.01


def test_a_library_is_read_only(tmp_path):
    (tmp_path / "one.cpp").write_text("int one() { return 1; }")
    native.link(tmp_path / "one.so", [tmp_path / "one.cpp"])
    assert not (tmp_path / "one.so").stat().st_mode & 0o222


def cut_in_half(content):
    return content[: len(content) // 2]


def with_a_hole(content):
    return content[:8192] + bytes(4096) + content[8192 + 4096 :]


@pytest.mark.parametrize("damage", [cut_in_half, with_a_hole, lambda content: b""])
def test_damaged_kernels_are_built_again(cache, monkeypatch, damage):
    library = native.library_path()
    whole = library.read_bytes()
    builds = []
    monkeypatch.setattr(native, "build", lambda path, report: builds.append(path.write_bytes(whole)))
    for content, count in (whole, 0), (damage(whole), 1):
        library.unlink()
        library.write_bytes(content)
        assert choose_kernels(BuildPolicy(CompileConfig(), torch.device("cpu")), torch.float32).fuses
        assert (len(builds), library.read_bytes()) == (count, whole)


@pytest.mark.parametrize("damage", [cut_in_half, with_a_hole])
def test_a_damaged_build_never_reaches_the_systems_loader(cache, monkeypatch, damage):
    """The compiler discards a build whose loading raises OSError, and makes it again."""
    library = cache / "builds" / "function.so"
    library.write_bytes(damage(native.library_path().read_bytes()))
    monkeypatch.setattr(torch.ops, "load_library", pytest.fail)
    with pytest.raises(OSError, match="is damaged"):
        aot.load(library)


@pytest.mark.parametrize("damage", [cut_in_half, with_a_hole])
def test_a_large_table_is_mapped_from_the_cache_and_made_again_if_damaged(cache, large_table_llama, damage):
    def load_and_read():
        engine = load("ar", large_table_llama, "scheduler.max_batch=1", mode="kernels")
        return engine, engine.generate([READ])[0].tensors["hidden"]

    expected = hidden(large_table_llama, "scheduler.max_batch=1", mode="pytorch")
    engine, cold = load_and_read()
    torch.testing.assert_close(cold, expected, atol=1e-4, rtol=1e-4)
    [table] = [path for path in cache.glob("weights/*/*") if str(path) in Path("/proc/self/maps").read_text()]
    assert not table.stat().st_mode & 0o222
    whole = table.read_bytes()
    table.unlink()
    table.write_bytes(damage(whole))

    engine, actual = load_and_read()
    assert torch.equal(actual, cold)
    assert table.read_bytes() == whole
    assert f"{table}\n" in Path("/proc/self/maps").read_text()
    shutil.rmtree(cache / "weights")
    assert torch.equal(engine.generate([READ])[0].tensors["hidden"], cold)


def test_a_hub_file_keeps_its_version_in_a_copy_of_the_cache_and_not_when_it_is_rewritten(tmp_path):
    blob = tmp_path / "hub" / "blobs" / ("a" * 64)
    blob.parent.mkdir(parents=True)
    blob.write_bytes(b"one")
    os.utime(blob, (1.5, 1.5))
    version = disk_cache.file_version(blob)
    copy = shutil.copytree(tmp_path / "hub", tmp_path / "copy") / "blobs" / blob.name
    os.utime(copy, (1, 1))
    assert disk_cache.file_version(copy) == version
    blob.write_bytes(b"two")
    assert disk_cache.file_version(blob) != version


def test_a_large_files_digest_is_noted_and_a_damaged_note_is_not_believed(cache, tmp_path):
    path = tmp_path / "large"
    path.touch()
    os.truncate(path, 65 << 20)
    digest = disk_cache.file_digest(path)
    [note] = cache.glob("weights/*.sha256")
    note.write_text("a" * 64)
    assert disk_cache.file_digest(path) == "a" * 64  # The file is not read again.
    for damaged in b"", bytes(64):
        note.write_bytes(damaged)
        assert disk_cache.file_digest(path) == digest


def test_the_least_recently_used_entries_go_and_nothing_that_is_not_an_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path))
    monkeypatch.setenv("OMNIRUN_CACHE_GB", "0.0035")
    entries = {name: disk_cache.entry("weights", name) for name in ("used", "oldest", "old", "newer", "new")}
    strangers = [tmp_path / "weights" / "mine", tmp_path / "peers" / "0123456789abcdef", tmp_path / "torch-notes"]
    for age, folder in enumerate([*strangers, *entries.values()]):
        folder.mkdir(parents=True)
        (folder / "file").write_bytes(bytes(1_000_000))
        os.utime(folder, (age, age))
    with disk_cache.within_limit():
        disk_cache.entry("weights", "used")
        disk_cache.entry("weights", "added").mkdir()
    assert [name for name, folder in entries.items() if folder.exists()] == ["used", "newer", "new"]
    assert all(folder.exists() for folder in strangers)


def test_loading_keeps_to_the_limit(cache, tiny_llama, tmp_path, monkeypatch):
    expected = hidden(tiny_llama)
    [first] = (cache / "weights").iterdir()
    os.utime(first, (1, 1))
    monkeypatch.setenv("OMNIRUN_CACHE_GB", "0.0001")  # half of one model
    assert torch.equal(hidden(copy_checkpoint(tiny_llama, tmp_path / "copy")), expected)
    [second] = (cache / "weights").iterdir()
    assert second != first
    assert 0 < sum(x.nbytes for file in second.iterdir() for x in load_file(file).values()) <= 100_000
    assert native.library_path().exists()

    monkeypatch.setenv("OMNIRUN_CACHE_GB", "10GB")
    with pytest.raises(ConfigError, match="OMNIRUN_CACHE_GB is '10GB'"):
        hidden(tiny_llama)


def test_only_a_change_at_or_below_the_runner_changes_the_keys(tmp_path):
    package = shutil.copytree(
        Path(omnirun.__file__).parent, tmp_path / "omnirun", ignore=shutil.ignore_patterns("demo")
    )

    def digest():
        command = [sys.executable, "-c", "from omnirun.system.disk_cache import SOURCE; print(SOURCE)"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.strip()

    for name in "narrator/text/markdown.py", "serve/app.py", "engine/step/loop.py":
        (package / name).write_text((package / name).read_text() + "\n")
    digests = [digest()]
    for name in "kernels/norm.py", "kernels/cpu/common.h", "models/layers/decoder.py", "runner/compile/prelude.h":
        with (package / name).open("a") as file:
            file.write("\n")
        digests.append(digest())
    assert (digests[0], len(set(digests))) == (disk_cache.SOURCE, 5)
