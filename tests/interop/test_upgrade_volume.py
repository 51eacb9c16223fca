"""What a volume holds in memory and in descriptors outlasts an upgrade, and one that fails."""
import json
import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import storage
from disks import BLOCK, attach
from harness import FERRY, KIB, MIB, PATIENCE_S, SOAK, await_true, ferry, needs_root, refusal
from iscsi_peer import GOOD, TEST_UNIT_READY, Session
from peer import Host
from test_scsi_medium import EJECT, NO_MEDIUM, extents
from test_snapshots import STATE, changed, content, filled, scribble, states

each_outcome = pytest.mark.parametrize("outcome", ["succeed", "fail"])


@contextmanager
def standby(server, outcome="succeed"):
    """Runs the block while the next server is ready and the old one still serves."""
    for name in "ready", "go":
        Path(name).unlink(missing_ok=True)
    command = [FERRY, "ctl", "upgrade", "--program", Path(__file__).with_name("relay.py")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as client:
        try:
            await_true(lambda: Path("ready").exists() or client.poll() is not None)
            assert client.poll() is None
            successor, = (int(pid) for path in Path(f"/proc/{server.pid}/task").glob("*/children")
                          for pid in path.read_text().split())
            yield successor
        finally:
            Path("draft").write_text(outcome)
            Path("draft").rename("go")
        assert client.wait(PATIENCE_S) == (outcome != "succeed")
    if outcome == "succeed":
        server.pid = successor


def traces(*paths):
    """What any write to these files, or in these folders, would change."""
    return {each: (about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns)
            for path in map(Path, paths) for each in [path, *path.rglob("*")]
            for about in [each.lstat()]}


def usage():
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(STATE / "control"))
        client.sendall(b'{"command": "usage"}\n')
        return json.loads(client.makefile().readline())["volumes"][0]["usage"]


def memory_bytes(server):
    return sum(path.stat().st_blocks * 512 for path in Path(f"/proc/{server.pid}/fd").iterdir()
               if "ferry-mem" in os.path.realpath(path))


def test_standby_writes_nothing_and_the_file_stays_locked_wherever_it_goes(serve):
    before = filled("disk.img")
    server = serve("--protection", 1, "disk.img")
    server.ctl("snapshot", "disk@a")
    assert attach(server, "tcp").write(0, b"a" * BLOCK) == 0
    os.rename("disk.img", "renamed.img")
    found = traces("renamed.img", "disk.img.tags", STATE)
    with standby(server):
        assert traces("renamed.img", "disk.img.tags", STATE) == found
    assert "it is locked" in refusal("serve", "--state-dir", "other", "renamed.img", status=1)
    assert "renamed" in server.listed()["disk"]["problem"]
    disk = attach(server, "tcp")
    assert disk.write(1, b"b" * BLOCK) == 0 and disk.read(0, 2) == b"a" * BLOCK + b"b" * BLOCK
    os.remove("renamed.img")
    server.upgrade()
    assert "deleted" in server.listed()["disk"]["problem"] and content("disk@a") == before
    assert attach(server, "tcp").read(1) == b"b" * BLOCK
    server.stop_damaged()


@needs_root
def test_a_device_stays_exclusive_and_keeps_its_snapshot(serve, keep):
    before = filled("backing")
    device = keep(storage.loop_device("backing"))
    server = serve(f"disk={device}")
    server.ctl("snapshot", "disk@a")
    scribble(Host(server), 4)
    server.upgrade()
    pytest.raises(OSError, os.open, device, os.O_RDONLY | os.O_EXCL)
    scribble(Host(server), 4, 5)
    assert server.stop() == 0
    serve(f"disk={device}").ctl("snapshot", "disk@b")
    assert content("disk@a") == before and changed("disk@b", "a") == {4, 5}


def test_a_flush_that_fails_and_a_cut_during_standby_are_final(serve):
    server = serve("--size", "1M", "disk.img", "cut.img", nqn=None, faults={})
    with standby(server):
        with server.fault("fail-sync"):
            assert attach(server, "tcp").flush()
    os.truncate("cut.img", 0)
    os.truncate("cut.img", MIB)
    server.upgrade()
    assert attach(server, "tcp").flush() and attach(server, "tcp", "cut").try_read(0).status
    assert server.stop_damaged() == 1


def test_memory_keeps_its_data_tags_holes_identity_and_size(serve):
    server = serve("--protection", 1, "disk=mem:1M", nqn=None)
    server.ctl("add", "void=null:1M")
    for name in "disk", "void":
        server.ctl("resize", name, "2M")
    before, data = server.listed(), os.urandom(4 * KIB)
    with standby(server):
        assert attach(server, "tcp").write(3000, data) == 0
        holes = extents(attach(server, "iscsi").session)
    server.disks.clear()
    await_true(lambda: server.listed() == before)
    assert attach(server, "tcp").read(3000, 8) == data
    assert extents(attach(server, "iscsi").session) == holes and len(holes) == 3
    server.ctl("resize", "disk", "64M")
    assert attach(server, "tcp").write(100_000, data) == 0


@pytest.mark.parametrize("size", ["8M", "64M"], ids=["small pages", "huge pages"])
def test_memory_is_taken_only_by_writes_and_given_back_by_discards(serve, size):
    server = serve(f"disk=mem:{size}")
    lent, copied = attach(server, "tcp"), attach(server, "iscsi")
    assert copied.zero(0, 4096) == 0
    for disk in lent, copied:
        assert not any(any(disk.read(lba, 256)) for lba in range(0, 8192, 1024))
    assert memory_bytes(server) < 64 * KIB
    data = os.urandom(128 * KIB)
    assert lent.write(4001, data) == 0 and memory_bytes(server) >= len(data)
    assert lent.read(3901, 256) == copied.read(3901, 256) == (bytes(100 * BLOCK) + data)[:len(data)]
    assert lent.discard(0, 8192) == 0 and memory_bytes(server) < 64 * KIB
    assert not any(lent.read(4001, 256))


def test_reservations_counters_paths_and_the_medium_carry_over(serve):
    server = serve("--removable", "disk=mem:1M")
    disk = attach(server, "tcp")
    with standby(server):
        assert (disk.register(7), disk.reserve(7), disk.write(0, bytes(BLOCK))) == (0, 0, 0)
        report = disk.host.report()
    assert attach(server, "tcp").host.report() == report
    assert attach(server, "tcp", number=2).write(0, bytes(BLOCK)) == disk.CONFLICT
    assert attach(server, "tcp").clear(7) == 0 and Session(server).outcome(EJECT) == GOOD
    counted = usage()
    server.upgrade()
    assert usage() == counted and counted[0]["writes"] == 1
    assert Session(server).outcome(TEST_UNIT_READY) == NO_MEDIUM
    server.ctl("path", "disk", "127.0.0.1", "standby")
    server.upgrade()
    assert attach(server, "tcp").try_read(0).status


@each_outcome
@pytest.mark.parametrize("source", ["disk.img", "disk=mem:4M"])
def test_snapshots_and_their_bitmaps_stay_exact(serve, source, outcome):
    filled("disk.img")
    server = serve(source)
    scribble(host := Host(server), 1, 2, 3, 4)
    server.ctl("snapshot", "disk@a")
    first = content("disk@a")
    scribble(host, 1)
    server.ctl("snapshot", "disk@b")
    second = content("disk@b")
    scribble(host, 2)
    with standby(server, outcome):
        scribble(host, 3)
    scribble(Host(server), 1, 2, 3, 4)
    server.ctl("snapshot", "disk@c")
    assert (content("disk@a"), content("disk@b")) == (first, second)
    assert (changed("disk@b", "a"), changed("disk@c", "b")) == ({1}, {1, 2, 3, 4})
    server.ctl("remove-snapshot", "disk@b")
    assert content("disk@a") == first


def test_the_seal_and_the_bitmap_are_right_after_a_stop_or_a_kill(serve):
    server = serve("--size", "64M", "disk.img")
    server.ctl("snapshot", "disk@a")
    with standby(server):
        scribble(Host(server), 3)
    assert server.stop() == 0
    server = serve("disk.img")
    server.ctl("snapshot", "disk@b")
    assert changed("disk@b", "a") == {3}
    before = Path("disk.img").read_bytes()
    with standby(server, "fail") as successor:
        scribble(Host(server), 3)
        os.kill(successor, signal.SIGKILL)
    server.upgrade()
    scribble(Host(server), 600)
    os.kill(server.pid, signal.SIGKILL)
    server.stop(0)
    serve("disk.img").ctl("snapshot", "disk@c")
    assert content("disk@b") == before and changed("disk@c", "b") == {*range(256), *range(512, 768)}


def test_a_snapshot_that_is_lost_during_standby_stays_lost(serve):
    before = filled("disk.img")
    server = serve("disk.img", faults={"FAULT_FILES": "*/snapshots/*/1.data"})
    server.ctl("snapshot", "disk@a")
    server.ctl("snapshot", "disk@b")
    scribble(host := Host(server), 1)
    with standby(server):
        with server.fault("fail-write"):
            scribble(host, 2)
    scribble(Host(server), 1, 2, 3)
    assert states(server) == {"a": "ready", "b": "lost"} and content("disk@a") == before


def test_a_moved_volume_keeps_its_storage_and_the_outcome_of_its_move(serve):
    server = serve("disk=mem:1M")
    assert Host(server).write(0, b"a" * BLOCK) == 0
    ferry("ctl", "move", "disk", "new.img")
    server.admin_queues.clear()
    await_true(lambda: not server.ctl("sessions")["sessions"])
    before = server.listed()
    server.upgrade()
    assert server.listed() == before and before["disk"]["move"]["state"] == "done"
    assert attach(server, "tcp").register(7) == 0 and server.stop() == 0
    assert attach(serve("disk=mem:1M"), "tcp").reserve(7) == 0


def test_an_unfinished_rollback_still_keeps_hosts_out(serve):
    server = serve("--size", "1M", "disk.img")
    server.ctl("snapshot", "disk@a")
    assert server.stop() == 0
    (STATE / "snapshots" / server.uuid / "rollback").write_text("a")
    server = serve("disk.img")
    server.upgrade()
    assert attach(server, "tcp").try_read(0).status
    server.ctl("rollback", "disk@a")
    assert attach(server, "tcp").read(0) == bytes(BLOCK)


if SOAK:
    def test_soak_of_upgrades_leaves_no_descriptor_and_no_memory(serve):
        server = serve("--size", "64M", "--protection", 1, "disk.img", "ram=mem:64M", nqn=None)
        server.ctl("snapshot", "disk@a", "ram@a")

        def footprint():
            status = Path(f"/proc/{server.pid}/status").read_text()
            return server.descriptors(), int(re.search(r"RssAnon:\s*(\d+)", status)[1])

        server.upgrade()
        descriptors, memory_kib = footprint()
        for _ in range(100):
            server.upgrade()
        await_true(lambda: footprint()[0] <= descriptors)
        assert footprint()[1] < memory_kib + 1024
