"""torch.compile's cache outlives crowds and kills."""

import contextlib
import os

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
