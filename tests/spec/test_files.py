import os
import resource
import subprocess
import sys

import pytest

from redline.spec.files import decode_text, write_atomically

TEXT = "naïve 嬢 🙂\r\nsecond line\n"


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_reads_alike_in_every_unicode_encoding(encoding, bom):
    assert decode_text((bom + TEXT).encode(encoding)) == TEXT


def test_text_in_another_encoding_is_not_guessed():
    with pytest.raises(UnicodeDecodeError):
        decode_text("naïve".encode("latin-1"))


def test_a_replaced_file_keeps_its_link_and_its_permissions(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_bytes(b"old")
    file.chmod(0o640)
    link.symlink_to(file)
    write_atomically(link, b"new")
    assert link.is_symlink() and file.read_bytes() == b"new"
    assert file.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


@pytest.mark.parametrize("fault", [OSError, KeyboardInterrupt])
def test_a_write_that_fails_leaves_only_the_old_file(tmp_path, monkeypatch, fault):
    def fail(descriptor):
        raise fault

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(fault):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_the_open_file_limit_rises_to_the_hard_limit():
    hard = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] % 2**32, 512)
    program = (
        f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, {hard}))\n"
        "from redline.spec.files import raise_open_file_limit; print(raise_open_file_limit())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) == hard
