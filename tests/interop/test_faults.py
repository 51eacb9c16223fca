"""Storage that forgets, fails, fills and stalls, and hosts that vanish or stall."""
import errno
import os
import socket
import struct
from pathlib import Path

import pytest

from harness import KIB, MIB, await_taken, await_true, cached_bytes, each_transport, needs_root
from peer import (CSTS, DSM, EVENT, FLUSH, FUA, KEEP_ALIVE, READ, SET, WRITE, ZEROES, Host, blocks,
                  command)

pytestmark = each_transport


@pytest.fixture
def faulty(serve):
    server = serve("--size", "1M", "disk.img", faults={})
    (server.faults / "durable").write_bytes(bytes(MIB))
    return server


def after_power_cut(server, lba):
    return (server.faults / "durable").read_bytes()[lba * 512:][:512]


def test_what_was_acknowledged_as_durable_survives_a_power_cut(faulty, transport):
    host = Host(faulty, transport)
    assert host.write(0, b"a" * 512) == 0
    assert after_power_cut(faulty, 0) == bytes(512), "the test's storage does forget"
    assert Host(faulty, transport).flush() == 0 and after_power_cut(faulty, 0) == b"a" * 512
    assert host.write(1, b"b" * 512, FUA) == 0 and after_power_cut(faulty, 1) == b"b" * 512
    host.io.ok(blocks(ZEROES, 1, 1, FUA))
    assert after_power_cut(faulty, 1) == bytes(512)

    assert host.write(2, b"c" * 512) == 0
    host.admin.ok(command(SET, 0, 0x06, 0))
    assert after_power_cut(faulty, 2) == b"c" * 512
    assert host.write(3, b"d" * 512) == 0 and after_power_cut(faulty, 3) == b"d" * 512


def test_shutdown_and_sigterm_flush(faulty, transport):
    first, second = Host(faulty, transport), Host(faulty, transport)
    assert first.write(0, b"a" * 512) == 0
    first.admin.wait(first.admin.set_cc(0x464001))
    assert first.admin.get(CSTS) == 0x9 and after_power_cut(faulty, 0) == b"a" * 512
    assert second.write(1, b"b" * 512) == 0
    assert faulty.stop() == 0 and after_power_cut(faulty, 1) == b"b" * 512


def test_a_sync_in_progress_covers_no_later_write_and_holds_up_nothing(faulty, transport):
    host = Host(faulty, transport)
    faulty.stall("sync")
    early = host.io.submit(command(FLUSH, 1))
    faulty.await_stall()
    assert host.write(0, b"a" * 512) == 0
    late = host.io.submit(command(FLUSH, 1))
    host.admin.ok(command(KEEP_ALIVE))
    assert host.read(0, 1) == b"a" * 512 and not host.io.replies
    faulty.release()
    assert host.io.wait(early).status == host.io.wait(late).status == 0
    assert after_power_cut(faulty, 0) == b"a" * 512


def test_a_failed_sync_is_reported_then_and_later(faulty, transport):
    host = Host(faulty, transport)
    host.admin.ok(command(SET, 0, 0x0B, 0x04))
    event = host.admin.submit(command(EVENT))
    (faulty.faults / "fail-sync").touch()
    assert host.flush() == 0x280
    (faulty.faults / "fail-sync").unlink()
    assert Host(faulty, transport).flush() == host.write(0, bytes(512), FUA) == 0x280
    assert host.admin.wait(event).result == 0x020001

    event = host.admin.submit(command(EVENT))
    assert host.flush() == 0x280 and host.log(2, 512, retain=True)[0] == 0x04
    assert not host.admin.replies, "no repeat until the log has been read"
    host.log(2, 512)
    assert host.admin.wait(event).result == 0x020001
    assert faulty.stop() == 1 and faulty.log.count("cannot flush") == 1


@needs_root
def test_a_full_file_system_is_out_of_space_until_there_is_space(full_server, transport):
    server = full_server
    host = Host(server, transport)
    for _ in range(300):
        assert host.write(0, b"x" * 4096) == 0x81
    assert "No space left" in server.log and server.log.count("\n") < 100
    os.unlink(f"/proc/{server.process.pid}/cwd/small/ballast")
    assert host.write(0, b"x" * 4096, FUA) == 0 and host.read(0, 8) == b"x" * 4096


def test_a_truncated_file_is_a_media_error(serve, transport):
    server = serve("--size", "1M", "disk.img")
    host = Host(server, transport)
    os.truncate("disk.img", 4096)
    assert host.io.status(blocks(READ, 0, 16), length=8192) == 0x281
    assert host.write(0, bytes(512)) == host.flush() == 0x280
    await_true(lambda: "cut short" in server.log)
    server.stop_damaged()


@pytest.mark.parametrize("refusal", [None, errno.EPERM, errno.ENOSYS])
def test_cold_reads_with_and_without_io_uring(serve, transport, refusal):
    data = os.urandom(2 * MIB)
    with open("disk.img", "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        server = serve("disk.img", faults=refusal and {"FAULT_RING": str(refusal)})
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert cached_bytes("disk.img") < MIB
    queue = Host(server, transport).io
    reads = [queue.submit(blocks(READ, lba, 128), length=64 * KIB) for lba in range(3968, -1, -128)]
    assert b"".join(queue.wait(cid).data for cid in reversed(reads)) == data
    if refusal:
        assert server.log.count("\n") == 1 and os.strerror(refusal) in server.log


def stall_a_write(server, host, data):
    server.stall("io")
    host.io.submit(blocks(WRITE, 0, 1, FUA), data, in_capsule=True)
    server.await_stall()


def leave_half_a_capsule(server, host):
    whole = host.io.socket
    host.io.socket = type("Half", (), {"sendall": lambda data: whole.sendall(data[:200])})
    host.io.submit(blocks(WRITE, 0, 1), bytes(512), in_capsule=True)
    host.io.socket = whole


def stall_under(server, call, submit):
    server.stall(call)
    submit()
    server.await_stall()


def wait_for_buffers(server, host):
    for _ in range(100):
        host.io.submit(blocks(WRITE, 0, 256), bytes(128 * KIB))


def leave_responses_unread(server, host):
    for _ in range(120):
        host.io.submit(blocks(READ, 0, 256), length=128 * KIB)
    host.io.receive(1)


def reset_under_a_write(server, host):
    stall_a_write(server, host, bytes(512))
    host.admin.set_cc(0)


STATES = {
    "idle": lambda server, host: None,
    "half a capsule": leave_half_a_capsule,
    "fetching": lambda server, host: (host.io.submit(blocks(WRITE, 0, 1), bytes(512)),
                                      host.io.receive(1)),
    "waiting for buffers": wait_for_buffers,
    "writing": lambda server, host: stall_a_write(server, host, bytes(512)),
    "flushing": lambda server, host: stall_under(
        server, "sync", lambda: host.io.submit(command(FLUSH, 0xFFFFFFFF))),
    "discarding": lambda server, host: stall_under(server, "allocate", lambda: host.io.submit(
        command(DSM, 1, 255, 4), struct.pack("<4xIQ", 8, 0) * 256, in_capsule=True)),
    "responding": leave_responses_unread,
    "holding an event": lambda server, host: host.admin.submit(command(EVENT)),
    "resetting": reset_under_a_write,
    "shutting down": lambda server, host: stall_under(
        server, "sync", lambda: host.admin.set_cc(0x464001)),
}


@pytest.mark.parametrize("state", STATES)
def test_disconnect_in_every_state_of_a_request(faulty, transport, state):
    bystander = Host(faulty, transport)
    baseline = faulty.descriptors()
    for ending in ("io", "admin", "sigterm"):
        host = Host(faulty, transport)
        STATES[state](faulty, host)
        await_taken(host.io.socket)
        await_taken(host.admin.socket)
        if ending == "sigterm":
            bystander.admin.ok(command(KEEP_ALIVE))
            assert faulty.stop() == 0
            return
        first = getattr(host, ending).socket
        first.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        first.close()
        await_true(lambda: faulty.descriptors() < baseline + 2)
        host.close()
        await_true(lambda: faulty.descriptors() == baseline)
        faulty.release()
        assert bystander.flush() == 0


def test_a_reset_waits_for_its_writes(faulty, transport):
    host = Host(faulty, transport)
    stall_a_write(faulty, host, b"a" * 512)
    reset = host.admin.set_cc(0)
    assert host.io.ending() is None
    assert host.admin.get(CSTS) == 1 and not host.admin.replies
    faulty.release()
    assert host.admin.wait(reset).status == 0 and Path("disk.img").read_bytes()[:512] == b"a" * 512


def test_a_lost_connections_write_never_lands_on_a_later_one(faulty, transport):
    old = Host(faulty, transport)
    faulty.stall_one_write()
    old.io.submit(blocks(WRITE, 0, 1, FUA), b"a" * 512, in_capsule=True)
    faulty.await_stall()
    old.close()
    new = Host(faulty, transport)
    later = new.io.submit(blocks(WRITE, 0, 1), b"b" * 512, in_capsule=True)
    assert new.write(1, b"c" * 512, FUA) == 0 and not new.io.replies
    faulty.release()
    assert new.io.wait(later).status == 0
    assert faulty.stop() == 0 and Path("disk.img").read_bytes()[:512] == b"b" * 512


def test_a_slow_reader_gets_only_right_data_while_the_server_stops(serve, transport):
    data = os.urandom(15 * MIB)
    Path("disk.img").write_bytes(data)
    server = serve("disk.img")
    slow, busy = Host(server, transport).io, [Host(server, transport), Host(server, transport)]
    reads = {slow.submit(blocks(READ, lba, 256), length=128 * KIB): lba * 512
             for lba in range(0, 30720, 256)}
    for turn in range(40):
        assert busy[turn % 2].read(turn, 256) == data[turn * 512:][:128 * KIB]
        slow.step()
    assert server.stop() == 0
    slow.ending()
    assert len(slow.replies) >= 10
    for cid, reply in slow.replies.items():
        assert reply.status == 0 and reply.data == data[reads[cid]:][:128 * KIB]


def test_hosts_that_sit_on_every_buffer_are_closed_for_one_that_works(serve, transport):
    server = serve("mem:1M", "--threads", "1", faults={"FAULT_CLOCK": "2"})
    host = Host(server, transport)
    stalled = [host.io_queue(qid) for qid in range(2, 68)]
    for queue in stalled:
        for _ in range(32):
            queue.submit(blocks(WRITE, 0, 256), length=128 * KIB)
    stalled[0].step = lambda: stalled[0].receive(1)
    data = os.urandom(128 * KIB)

    def is_logged():
        assert host.write(256, data) == 0 and host.read(256, 256) == data
        return "stopped sending or taking" in server.log

    await_true(is_logged)
    assert stalled[0].ending() is None and host.flush() == 0
