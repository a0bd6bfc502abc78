"""Atomic saves."""

import os
import stat
import sys

import pytest

from sacnb.core.files import replacing


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_save_keeps_the_files_mode_and_owner(tmp_path, mode):
    (file := tmp_path / "result.json").write_bytes(b"old")
    file.chmod(mode)
    if os.geteuid() == 0:
        os.chown(file, 12, 34)
    before = file.stat()
    with replacing(file) as stream:
        assert stat.S_IMODE(os.fstat(stream.fileno()).st_mode) == mode  # before any content is there to read
        stream.write(b"new")
    after = file.stat()
    assert file.read_bytes() == b"new"
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
