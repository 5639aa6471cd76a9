"""torch.compile's cache outlives crowds, kills and damage."""

import contextlib
import fcntl
import os
import shutil

import pytest

from omnirun.runner.compile.build_guard import guarded_build


def test_what_a_broken_build_wrote_is_discarded_and_nothing_else(tmp_path):
    with guarded_build(tmp_path):
        (tmp_path / "sound.so").touch()
        os.utime(tmp_path / "sound.so", (1, 1))
    with contextlib.suppress(KeyboardInterrupt), guarded_build(tmp_path):
        (tmp_path / "half.so").touch()
        with guarded_build(tmp_path):  # a second start leaves a live build alone
            assert (tmp_path / "half.so").exists()
        raise KeyboardInterrupt
    with guarded_build(tmp_path):
        (tmp_path / "new.so").touch()
    with guarded_build(tmp_path):
        assert sorted(file.name for file in tmp_path.glob("*.so")) == ["new.so", "sound.so"]


def test_a_damaged_file_is_discarded_and_a_copied_one_is_kept(tmp_path):
    cache = tmp_path / "cache"
    with guarded_build(cache):
        (cache / "triton").mkdir()
        for name in "cut.cubin", "zeroed.cubin", "sound.so":
            (cache / "triton" / name).write_bytes(b"code")
    assert not (cache / "triton" / "sound.so").stat().st_mode & 0o222

    copy = shutil.copytree(cache, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "triton" / "cut.cubin").write_bytes(b"co")
    (copy / "triton" / "zeroed.cubin").write_bytes(bytes(4))
    with guarded_build(copy):
        assert os.listdir(copy / "triton") == ["sound.so"]


def test_a_start_does_not_wait_for_a_live_build_that_has_written_a_file_again(tmp_path, monkeypatch):
    with guarded_build(tmp_path):
        (tmp_path / "kernel.json").write_text("first")
    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, mode: flock(descriptor, mode | fcntl.LOCK_NB))
    with guarded_build(tmp_path):
        (tmp_path / "kernel.json").write_text("second")
        with guarded_build(tmp_path):
            assert (tmp_path / "kernel.json").read_text() == "second"


def test_a_dead_build_does_not_excuse_damage_in_a_read_only_cache(tmp_path, monkeypatch):
    with guarded_build(tmp_path):
        (tmp_path / "kernel.cubin").write_bytes(b"code")
    with contextlib.suppress(KeyboardInterrupt), guarded_build(tmp_path):
        (tmp_path / "kernel.cubin").write_bytes(b"co")
        raise KeyboardInterrupt
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(OSError, match="is damaged"), guarded_build(tmp_path):
        pass
