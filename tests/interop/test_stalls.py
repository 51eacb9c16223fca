"""Storage that stalls holds up only its own volume, even when there is a single loop.

Nothing here is timed: neighbours have to be served while the stall still holds.
"""
import os
import signal
from pathlib import Path

import pytest

from disks import BLOCK, assert_served, attach, stored
from harness import KIB, MIB, WAYS, await_true, each_way, needs_root
from storage import Fuse, ext4, frozen, loop_device

DATA = os.urandom(MIB)
NEW = b"n" * BLOCK
FAULTY_DISK = {"FAULT_FILES": "*/disk.img"}


def one_loop(serve, *sources, **options):
    """Serves the sources beside two healthy volumes, "file" and "mem"."""
    return serve("--threads", 1, "--size", "1M", *sources, "file.img", "mem=mem:1M", nqn=None,
                 **options)


def assert_the_rest_goes_on(server):
    """Hosts log in and are served by every way, and the control socket adds a volume."""
    for way in WAYS:
        for name in ("file", "mem"):
            assert_served(attach(server, way, name))
    name = f"added{len(server.volumes)}"
    server.ctl("add", "--size", "1M", f"{name}.img")
    assert name in server.listed()
    assert_served(attach(server, "tcp", name))


def await_blocked_threads(server, count):
    """A thread that writes to a frozen file system sleeps uninterruptibly."""
    def is_blocked(thread):
        try:
            return (thread / "stat").read_text().rpartition(") ")[2][0] == "D"
        except (FileNotFoundError, ProcessLookupError):
            return False

    threads = Path(f"/proc/{server.process.pid}/task")
    await_true(lambda: sum(map(is_blocked, threads.iterdir())) >= count)


def assert_unanswered(disk, tag):
    disk.ping()
    assert not disk.answered(tag)


@needs_root
@each_way
def test_a_frozen_file_system_holds_up_only_its_own_volume(serve, keep, transport):
    folder = keep(ext4("cold"))
    server = one_loop(serve, folder / "disk.img")
    disk, neighbour = attach(server, transport), attach(server, transport, "file")
    assert disk.write(8, DATA[:BLOCK]) == 0
    with frozen(folder):
        write = disk.start_write(8, NEW)
        await_blocked_threads(server, 1)
        assert_served(neighbour)
        later = disk.start_write(8, b"l" * BLOCK)
        assert_the_rest_goes_on(server)
        assert_unanswered(disk, write)
        assert stored(folder / "disk.img", 8) == DATA[:BLOCK]
    assert disk.wait(write).status == disk.wait(later).status == disk.flush() == 0
    assert disk.read(8) == stored(folder / "disk.img", 8) == b"l" * BLOCK


@needs_root
def test_many_volumes_freeze_at_once_and_again(serve, keep):
    """Each host has more writes waiting than a volume has workers."""
    folder = keep(ext4("cold"))
    server = one_loop(serve, *(folder / f"{way}.img" for way in WAYS))
    disks = {way: attach(server, way, way) for way in WAYS}
    for data in (DATA, DATA[::-1]):
        with frozen(folder):
            server.freeze()  # So that one turn of the loop finds all of the writes.
            writes = [(disk, disk.start_write(lba, data[lba * BLOCK:][:BLOCK]))
                      for disk in disks.values() for lba in range(0, 48, 2)]
            server.process.send_signal(signal.SIGCONT)
            await_blocked_threads(server, len(WAYS))
            assert_the_rest_goes_on(server)
        assert [disk.wait(tag).status for disk, tag in writes] == [0] * len(writes)
        assert all(stored(folder / f"{way}.img", lba) == data[lba * BLOCK:][:BLOCK]
                   for way in WAYS for lba in range(0, 48, 2))


@needs_root
def test_cold_reads_go_on_beside_a_frozen_volume(serve, keep):
    folder = keep(ext4("cold"))
    with open("source.img", "wb") as file:
        file.write(DATA)
        file.flush()
        os.fsync(file.fileno())
        server = one_loop(serve, folder / "disk.img", "source.img")
        disk, reader = attach(server, "tcp"), attach(server, "rdma", "source")

        def start_cold_reads():
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return [reader.start_read(lba, 128) for lba in range(1920, -1, -128)][::-1]

        with frozen(folder):
            server.freeze()  # So that one turn of the loop finds the reads and then the write.
            reads, write = start_cold_reads(), disk.start_write(0, NEW)
            server.process.send_signal(signal.SIGCONT)
            await_blocked_threads(server, 1)
            assert b"".join(reader.wait(tag).data for tag in reads) == DATA
            assert b"".join(reader.wait(tag).data for tag in start_cold_reads()) == DATA
            assert_unanswered(disk, write)
    assert disk.wait(write).status == 0


@needs_root
def test_a_read_in_io_uring_ends_while_the_thread_that_began_it_is_frozen(serve, keep):
    """The kernel likes to complete a request on the thread that submitted it."""
    folder, fuse = keep(ext4("cold")), keep(Fuse(DATA).mounted())
    server = one_loop(serve, folder / "disk.img", f"device={keep(loop_device(fuse.path))}")
    disk, reader = attach(server, "tcp"), attach(server, "tcp", "device")
    with frozen(folder):
        with fuse.holding_reads():
            read = reader.start_read(1024, 8)
            fuse.await_held_read()
            write = disk.start_write(0, NEW)
            await_blocked_threads(server, 1)
            assert_unanswered(disk, write)
        assert reader.wait(read) == (0, DATA[512 * KIB:][:4 * KIB])
    assert disk.wait(write).status == 0


@needs_root
@pytest.mark.parametrize("transport", ["tcp", "iser", "rnbd"])
def test_a_slow_read_through_fuse_holds_up_only_its_own_volume(serve, keep, transport):
    fuse = keep(Fuse(DATA).mounted())
    server = one_loop(serve, fuse.path)
    disk = attach(server, transport)
    with fuse.holding_reads():
        read = disk.start_read(1024, 8)
        fuse.await_held_read()
        assert_the_rest_goes_on(server)
        assert_unanswered(disk, read)
    assert disk.wait(read) == (0, DATA[512 * KIB:][:4 * KIB])


@pytest.mark.parametrize("nowait", ["refuse", "ignore"])
@each_way
def test_a_slow_read_without_rwf_nowait_holds_up_only_its_own_volume(serve, transport, nowait):
    Path("disk.img").write_bytes(DATA)
    server = one_loop(serve, faults=FAULTY_DISK)
    (server.faults / f"{nowait}-nowait").touch()
    server.ctl("add", "disk.img")
    server.listed()
    disk, neighbour = attach(server, transport), attach(server, transport, "file")
    server.stall("read")
    read = disk.start_read(8, 8)
    server.await_stall()
    assert_served(neighbour)
    assert "disk" in server.listed()
    assert_unanswered(disk, read)
    server.release()
    assert disk.wait(read) == (0, DATA[4 * KIB:8 * KIB])


# For each call of the seam: a request that makes it, and what blocks 8 to 15 hold afterwards.
STALLS = {
    "write": (lambda disk: disk.start_write(8, NEW * 8), NEW * 8),
    "read": (lambda disk: disk.start_read(8, 8), NEW * 8),
    "sync": (lambda disk: disk.start_write(8, NEW * 8, fua=True), NEW * 8),
    "allocate": (lambda disk: disk.start_discard(8, 8), bytes(8 * BLOCK)),
    "seek": (lambda disk: disk.start_map(8), bytes(8 * BLOCK)),
}


@pytest.mark.parametrize("options", [[], ["--protection", 1]], ids=["plain", "protected"])
@each_way
def test_a_stall_in_each_call_holds_up_only_its_own_volume(serve, transport, options):
    """On the protected volume, the tags are what stalls."""
    server = one_loop(serve, faults={"FAULT_FILES": "*/disk.img" + ".tags" * bool(options)})
    server.ctl("add", "--size", "1M", *options, "disk.img")
    server.listed()
    disk, neighbour = attach(server, transport), attach(server, transport, "file")
    calls = ["write", "read", "sync"]
    if not options:
        calls += ["allocate", "seek"] if transport in ("iser", "iscsi") else ["allocate"]
    for call in calls:
        start, afterwards = STALLS[call]
        server.stall(call)
        tag = start(disk)
        server.await_stall()
        assert_served(neighbour)
        assert "disk" in server.listed()
        assert_unanswered(disk, tag)
        server.release()
        assert disk.wait(tag).status == 0 and disk.read(8, 8) == afterwards, call


@needs_root
def test_a_stalled_discard_on_a_device_holds_up_only_its_own_volume(serve, keep):
    Path("disk.img").write_bytes(DATA)
    device = keep(loop_device("disk.img"))
    server = one_loop(serve, f"disk={device}", faults={"FAULT_FILES": device})
    disks = [attach(server, way) for way in WAYS]
    server.stall("discard")
    discards = [(disk, disk.start_discard(16 * index, 8)) for index, disk in enumerate(disks)]
    server.await_stall(len(WAYS))
    assert_the_rest_goes_on(server)
    for disk, tag in discards:
        assert_unanswered(disk, tag)
    server.release()
    assert [disk.wait(tag).status for disk, tag in discards] == [0] * len(WAYS)
