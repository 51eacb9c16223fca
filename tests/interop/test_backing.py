"""Another program cuts, deletes, replaces or moves the file or device under a served volume."""
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from disks import BLOCK, assert_served, attach, stored
from harness import MIB, WAYS, await_true, each_way, ferry, needs_root, run
from storage import Fuse, loop_device

SIZE = 32 * MIB
LAST = SIZE // BLOCK - 1
KEPT, NEW = b"k" * BLOCK, b"n" * BLOCK
PROTECTED = ["--protection", 1]

CUT = "its source has been cut short, so data is lost and all I/O fails"
DELETED = "its file has been deleted or moved to another file system"
REPLACED = "its file has been replaced by another"
RENAMED = "its file has been renamed or moved; hosts are still served"
GONE = "its device or file system has gone"


@pytest.fixture
def in_memory(keep):
    """A folder on tmpfs, which is another file system than the test's own."""
    folder = Path(keep(tempfile.TemporaryDirectory(dir="/dev/shm")))
    assert folder.stat().st_dev != Path().stat().st_dev
    return folder


def serve_and_flush(serve, way, source="disk.img", options=()):
    """Returns the server, and a host that has flushed KEPT to blocks 0 and 40,000."""
    server = serve("--size", SIZE, *options, f"disk={source}", "other.img", nqn=None)
    disk = attach(server, way)
    assert disk.write(0, KEPT) == disk.write(40000, KEPT) == disk.flush() == 0
    assert disk.read(40000) == KEPT
    return server, disk


def await_logged(server, *causes):
    await_true(lambda: any(line.startswith("ferry: disk") and cause in line
                           for line in server.log.splitlines() for cause in causes))


def assert_all_io_fails(server, *causes):
    for way in WAYS:
        disk = attach(server, way)
        statuses = [disk.try_read(0).status, disk.write(0, NEW), disk.flush(), disk.zero(0, 8),
                    disk.discard(0, 8)]
        assert all(statuses), (way, statuses)
    assert_served(attach(server, "tcp", "other"))
    await_logged(server, *causes)
    server.stop_damaged()


# What happens between the cut and the read. Those writes may succeed, as a cache's would.
AFTER_THE_CUT = {
    "nothing": lambda disk, path, size: None,
    "a write past the block": lambda disk, path, size: disk.write(50000, NEW),
    "a write of the last block": lambda disk, path, size: disk.write(LAST, NEW),
    "a durable write of the last block": lambda disk, path, size: disk.write(LAST, NEW, fua=True),
    "zeroing of the last blocks": lambda disk, path, size: disk.zero(LAST - 7, 8),
    "growing it again": lambda disk, path, size: os.truncate(path, size),
}


def cut_and_read(disk, path, then):
    size = os.path.getsize(path)
    os.truncate(path, size // 32)
    AFTER_THE_CUT[then](disk, path, size)
    assert disk.try_read(40000).status != 0


@each_way
def test_a_block_that_was_cut_off_is_an_error_and_never_zeros(serve, transport):
    server, disk = serve_and_flush(serve, transport)
    cut_and_read(disk, "disk.img", "a write past the block")
    assert_all_io_fails(server, CUT)


@pytest.mark.parametrize("then", AFTER_THE_CUT)
@pytest.mark.parametrize("what", ["file", "tmpfs", "tags"])
def test_nothing_hides_a_cut(serve, in_memory, what, then):
    source = in_memory / "disk.img" if what == "tmpfs" else "disk.img"
    server, disk = serve_and_flush(serve, "tcp", source, PROTECTED * (what == "tags"))
    cut_and_read(disk, "disk.img.tags" if what == "tags" else source, then)
    assert_all_io_fails(server, CUT)


@pytest.mark.parametrize("then", ["nothing", "a write of the last block", "growing it again"])
def test_the_first_flush_after_a_cut_fails(serve, then):
    server, disk = serve_and_flush(serve, "tcp")
    os.truncate("disk.img", MIB)
    AFTER_THE_CUT[then](disk, "disk.img", SIZE)
    assert disk.flush() != 0
    assert_all_io_fails(server, CUT)


def test_growing_a_volume_does_not_hide_a_cut(serve):
    server, disk = serve_and_flush(serve, "tcp")
    os.truncate("disk.img", MIB)
    ferry("ctl", "resize", "disk", 2 * SIZE, status=None)
    assert disk.try_read(40000).status != 0
    assert_all_io_fails(server, CUT)


def replace(path, elsewhere):
    os.truncate(shutil.copyfile("/dev/null", "new"), os.path.getsize(path))
    os.rename("new", path)


def rename_and_replace(path, elsewhere):
    os.rename(path, "old")
    Path(path).touch()


# How a file is lost, and the causes that the log may give. One that is overwritten is both.
LOSSES = {
    "mv": (lambda path, elsewhere: run("mv", path, elsewhere), [DELETED]),
    "rm": (lambda path, elsewhere: os.unlink(path), [DELETED]),
    "overwritten": (replace, [REPLACED, DELETED]),
    "set aside": (rename_and_replace, [REPLACED]),
}


@pytest.mark.parametrize("transport, loss, file, first", [
    *((way, "mv", "disk.img", "flush") for way in WAYS),
    *((way, loss, "disk.img", "fua") for way, loss in zip(WAYS, [*LOSSES, "rm"])),
    *(("tcp", loss, "disk.img", "flush") for loss in ("rm", "overwritten", "set aside")),
    *(("tcp", loss, "disk.img.tags", "flush") for loss in LOSSES)])
def test_nothing_is_made_durable_in_a_lost_file(serve, in_memory, transport, loss, file, first):
    server, disk = serve_and_flush(serve, transport, options=PROTECTED * file.endswith(".tags"))
    lose, causes = LOSSES[loss]
    lose(file, in_memory)
    if first == "flush":
        disk.write(8, NEW)
        assert disk.flush() != 0
    else:
        assert disk.write(8, NEW, fua=True) != 0
    assert all([disk.write(0, NEW), disk.zero(0, 8), disk.discard(0, 8), disk.flush()])
    assert disk.read(0) == disk.read(40000) == KEPT
    assert_served(attach(server, transport, "other"))
    await_logged(server, *causes)
    server.stop_damaged()


def test_a_loss_is_noticed_without_a_flush(serve, in_memory):
    losses = {**{f"{way}.img": loss for way, loss in zip(WAYS, LOSSES)},
              in_memory / "rnbd.img": "rm"}
    server = serve("--size", "1M", *losses, nqn=None)
    disks = [attach(server, way, way) for way in WAYS]
    assert not any(disk.write(0, KEPT) for disk in disks)
    for path, loss in losses.items():
        LOSSES[loss][0](path, in_memory)
    for disk in disks:
        await_true(lambda: disk.write(8, NEW) != 0)
        assert disk.read(0) == KEPT
    server.stop_damaged()


@pytest.mark.parametrize("old, new, options", [
    ("here/disk.img", "renamed.img", []), ("here", "there", []),
    ("here/disk.img.tags", "renamed.tags", PROTECTED)], ids=["file", "folder", "tags"])
def test_a_renamed_file_is_still_served(serve, old, new, options):
    os.mkdir("here")
    server, disk = serve_and_flush(serve, "tcp", "here/disk.img", options)
    os.rename(old, new)
    assert disk.write(8, NEW) == disk.flush() == 0
    await_logged(server, RENAMED)
    for way in WAYS:
        assert_served(attach(server, way))
    os.rename(new, old)
    assert disk.flush() == server.stop() == 0 and stored("here/disk.img", 8) == NEW


def test_what_loses_nothing_is_not_taken_for_a_loss(serve):
    server, disk = serve_and_flush(serve, "tcp")
    for harmless in (lambda: os.utime("disk.img"), lambda: os.chmod("disk.img", 0o640),
                     lambda: os.link("disk.img", "link"), lambda: os.unlink("link"),
                     lambda: run("cp", "disk.img", "copy"), lambda: disk.discard(LAST - 1023, 1024),
                     lambda: run("fallocate", "--dig-holes", "disk.img"),
                     lambda: os.truncate("disk.img", SIZE + MIB),
                     lambda: server.ctl("resize", "disk", 2 * SIZE)):
        harmless()
        assert_served(disk)
        assert disk.write(LAST, NEW) == 0 and disk.read(40000) == KEPT
    assert not any(cause in server.log for cause in (CUT, DELETED, REPLACED, RENAMED, GONE))


@needs_root
@pytest.mark.parametrize("transport, size, first", [
    ("rdma", MIB, "read"), ("tcp", MIB, "write"), ("iser", MIB, "flush"), ("iscsi", 0, "read"),
    ("rnbd", 0, "flush")])
def test_a_device_that_shrinks_gives_errors(serve, keep, transport, size, first):
    """A device that has been unplugged has a size of 0 for those who still have it open."""
    run("truncate", "-s", SIZE, "disk.img")
    device = keep(loop_device("disk.img"))
    server, disk = serve_and_flush(serve, transport, device)
    os.truncate("disk.img", size)
    run("losetup", "--set-capacity", device)
    assert {"read": lambda: disk.try_read(40000).status, "write": lambda: disk.write(40000, NEW),
            "flush": disk.flush}[first]() != 0
    causes = [CUT] if size else [CUT, GONE]
    await_logged(server, *causes)
    os.truncate("disk.img", SIZE)
    run("losetup", "--set-capacity", device)
    assert_all_io_fails(server, *causes)


@needs_root
def test_a_file_system_that_dies_gives_errors(serve, keep):
    fuse = keep(Fuse(bytes(SIZE)).mounted())
    server, _ = serve_and_flush(serve, "tcp", fuse.path)
    fuse.kill()
    assert_all_io_fails(server, GONE)
