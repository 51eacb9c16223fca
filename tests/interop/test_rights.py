"""A denied path is explained: who lacks which right to what, and how to grant it."""
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import FERRY, needs_root, run

pytestmark = needs_root
NOBODY = 65534


@pytest.fixture
def folder(keep):
    """Unlike pytest's own, this is a folder that another user can enter."""
    path = Path(keep(tempfile.TemporaryDirectory()))
    path.chmod(0o755)
    shutil.copy(FERRY, path)
    for name, mode, owner in [("state", 0o700, NOBODY), ("shut", 0o700, 0), ("own", 0o500, NOBODY)]:
        (path / name).mkdir(mode)
        os.chown(path / name, owner, owner)
    for name in ("disk.img", "it's.img", "shut/disk.img"):
        (path / name).touch(0o600)
    run("install", "-o", NOBODY, "/dev/null", path / "mine.img")
    os.truncate(path / "mine.img", 1 << 20)
    (path / "link").symlink_to("shut/disk.img")
    return path


@pytest.mark.parametrize("arguments, lack, remedy", [
    ("disk.img", "read and write {}/disk.img", "setfacl -m u:nobody:rw {}/disk.img"),
    ("--read-only it's.img", "read {}/it's.img", "setfacl -m u:nobody:r '{}/it'\\''s.img'"),
    ("link", "enter {}/shut", "setfacl -m u:nobody:x {}/shut"),
    ("--size 1M new.img", "create files in {}", "install -d -m 700 -o nobody {}/nobody"),
    ("--size 1M own/new.img", "create files in {}/own", "chmod u+rwx {}/own"),
    ("--protection 1 mine.img", "create files in {}", "-o nobody {}/nobody"),
    ("--config disk.img", "read {}/disk.img", "setfacl -m u:nobody:r {}/disk.img"),
    ("--chap-user a --chap-secret-file shut/hunter2 mem:1M", "enter {}/shut", "x {}/shut")])
def test_a_denial_names_the_user_the_right_and_the_remedy(folder, arguments, lack, remedy):
    done = run("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "./ferry",
               "serve", "--state-dir", "state", *arguments.split(), cwd=folder, status=None)
    assert done.returncode and f"the user nobody may not {lack.format(folder)};" in done.stderr
    assert remedy.format(folder) in done.stderr and "hunter2" not in done.stderr
