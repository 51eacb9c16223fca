"""Storage that fails or lies in each kind of call. Hosts get right data or an error."""
import os
import re
import struct
from pathlib import Path

import pytest

from disks import BLOCK, assert_served, attach, stored
from harness import MIB, WAYS, each_way, ferry, needs_root
from iscsi_peer import each_carrier
from storage import loop_device

DATA = os.urandom(MIB)
COUNT = 8
ZEROS = bytes(COUNT * BLOCK)

each_file = pytest.mark.parametrize("file, options", [
    ("disk.img", []), ("disk.img", ["--protection", 1]), ("disk.img.tags", ["--protection", 1])],
    ids=["plain", "protected", "tags"])


def original(lba, count=COUNT):
    return DATA[lba * BLOCK:][:count * BLOCK]


def serve_faulty(serve, file="disk.img", options=()):
    Path("disk.img").write_bytes(DATA)
    return serve("--size", "1M", *options, "disk.img", "other.img", nqn=None,
                 faults={"FAULT_FILES": f"*/{file}"})


@each_file
def test_short_counts_are_carried_on_from(serve, file, options):
    """The requests are long enough for their tags to be cut short too."""
    server = serve_faulty(serve, file, options)
    for index, way in enumerate(WAYS):
        disk, lba, data = attach(server, way), 256 * index + 1, os.urandom(128 * BLOCK)
        with server.fault("short-read"):
            assert disk.read(lba, 128) == original(lba, 128), way
        with server.fault("short-write"):
            assert disk.write(lba, data) == 0, way
        around = original(lba - 1, 1) + data + original(lba + 128, 1)
        assert stored("disk.img", lba - 1, 130) == around and disk.read(lba, 128) == data, way


@pytest.mark.parametrize("fault", ["fail", "refuse", "empty"])
@each_file
def test_a_read_or_write_that_moves_nothing_is_an_error(serve, file, options, fault):
    server = serve_faulty(serve, file, options)
    for index, way in enumerate(WAYS):
        disk, neighbour, lba = attach(server, way), attach(server, way, "other"), 64 * index
        with server.fault(f"{fault}-write"):
            assert disk.write(lba, ZEROS) != 0 and disk.write(lba, ZEROS, fua=True) != 0, way
            assert_served(neighbour)
        after = disk.try_read(lba, COUNT)
        assert after.status or after.data in (original(lba), ZEROS), way
        assert disk.write(lba, original(lba)) == 0 and disk.read(lba, COUNT) == original(lba), way
    disks = [attach(server, way) for way in WAYS]
    with server.fault(f"{fault}-read"):
        assert all(disk.try_read(0, COUNT).status for disk in disks)
        assert_served(neighbour)
    for disk in disks:
        after = disk.try_read(0, COUNT)
        # A count of zero means the end of the file, so the volume may be taken for cut.
        assert after == (0, original(0)) or fault == "empty" and after.status
    assert re.search("ferry: disk('s tags)?: ", server.log)
    server.stop_damaged()


@pytest.mark.parametrize("file, options, fault", [
    ("disk.img", [], "once"), ("disk.img.tags", ["--protection", 1], "once"),
    ("disk.img", [], "refuse")], ids=["plain", "tags", "unsupported"])
@each_way
def test_no_flush_succeeds_after_a_sync_has_failed(serve, transport, file, options, fault):
    """Linux reports a failed write-back once, and drops the data."""
    server = serve_faulty(serve, file, options)
    disk = attach(server, transport)
    with server.fault(f"{fault}-sync"):
        assert disk.write(0, ZEROS) != 0 or disk.flush() != 0
    for number in (1, 2):
        # Tags are synced before their data is written, so with them it is the write that fails.
        assert disk.write(8 * number, ZEROS) != 0 and options or disk.flush() != 0
        assert disk.write(32 * number, ZEROS, fua=True) != 0
        disk = attach(server, transport, number=2)
    assert disk.read(128, COUNT) == original(128)
    assert_served(attach(server, transport, "other"))
    assert server.stop_damaged() == 1 and "cannot flush" in server.log


@pytest.mark.parametrize("options", [[], ["--protection", 1]], ids=["plain", "protected"])
def test_zeroing_that_is_acknowledged_has_happened(serve, options):
    """A file's discards are advertised as reading back zeros, so they are held to that too."""
    server = serve_faulty(serve, options=options)
    places = iter(range(8, 2048, 16))
    for way in WAYS:
        disk = attach(server, way)
        for clear in (disk.zero, disk.discard):
            with server.fault("refuse-allocate"):
                lba = next(places)
                assert clear(lba, COUNT) == 0, way
                assert disk.read(lba - 1, COUNT + 2) == (
                    original(lba - 1, 1) + ZEROS + original(lba + COUNT, 1)), way
                with server.fault("fail-write"):
                    assert clear(next(places), COUNT) != 0, way
            with server.fault("fail-allocate"):
                lba = next(places)
                assert clear(lba, COUNT) != 0 or disk.read(lba, COUNT) == ZEROS, way
                assert_served(attach(server, way, "other"))


@needs_root
def test_a_device_that_cannot_discard_or_zero(serve, keep):
    Path("disk.img").write_bytes(DATA)
    device = keep(loop_device("disk.img"))
    server = serve(f"disk={device}", faults={"FAULT_FILES": device})
    for index, way in enumerate(WAYS):
        disk, lba = attach(server, way), 64 * index
        with server.fault("refuse-discard"):
            assert disk.discard(lba, COUNT) == 0, "a discard is only a hint to a device"
        with server.fault("fail-discard"):
            assert disk.discard(lba, COUNT) != 0, way
        with server.fault("fail-allocate"):
            assert disk.zero(lba, COUNT) != 0, way
        assert disk.read(lba, COUNT) == original(lba), way
        with server.fault("refuse-allocate"):
            assert disk.zero(lba, COUNT) == 0 and disk.read(lba, COUNT) == ZEROS, way


SEEK_FAULTS = ["fail", "refuse", "still", "behind", "beyond"]


@pytest.mark.parametrize("fault", SEEK_FAULTS)
@each_carrier
def test_data_is_never_reported_as_a_hole(serve, carrier, fault):
    """A host that copies a disk skips its holes."""
    server = serve_faulty(serve)
    disk = attach(server, carrier)
    with server.fault(f"{fault}-seek"):
        results = {lba: disk.call(disk.start_map, lba) for lba in (0, 1, 1000, 2047)}
    for lba, result in results.items():
        assert result.status == 0 or fault == "fail"
        if result.status == 0:
            assert len(result.data) > 8
            for first, count, deallocated in struct.iter_unpack(">QIB3x", result.data[8:]):
                assert first == lba and 0 < count <= 2048 - lba and not deallocated
                lba += count


@pytest.mark.parametrize("fault", SEEK_FAULTS)
def test_protecting_a_file_tags_all_of_its_data_or_is_refused(serve, fault):
    """Tags are made only for what seeks show to be data."""
    Path("disk.img").write_bytes(DATA * 2)
    server = serve("other=mem:1M", nqn=None, faults={"FAULT_FILES": "*/disk.img"})
    with server.fault(f"{fault}-seek"):
        added = ferry("ctl", "add", "--protection", 1, "disk.img", status=None)
    assert added.returncode in (0, 1, 2) and ("disk" in server.listed()) == (added.returncode == 0)
    if added.returncode == 0:
        disk = attach(server, "tcp")
        assert b"".join(disk.read(lba, 128) for lba in range(0, 4096, 128)) == DATA * 2
        with open("disk.img", "r+b") as file:
            os.pwrite(file.fileno(), bytes([DATA[-1] ^ 1]), 2 * MIB - 1)
        assert disk.try_read(4095).status != 0, "the last block has no tag"
