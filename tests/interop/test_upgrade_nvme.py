"""An NVMe host notices neither an upgrade, nor one that fails after it has been paused."""
import hashlib
import hmac
import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import KIB, MIB, NQN, SOAK, Server, await_taken, await_true, each_transport, ferry
from peer import (ACQUIRE, CC, COMPARE, CSTS, DISCOVERY, EVENT, FABRICS, GET, HOST_NQN, KEEP_ALIVE,
                  QUEUES, READ, RELEASE, SET, WRITE, Host, TcpQueue, blocks, command, fused)
from test_abort import ABORTED, abort, arrived
from test_cluster import CLEAR, CONFLICT, FUSED_FAILED, MISCOMPARE, PREEMPT_AND_ABORT, registered
from test_config import write
from test_protection import CHECK_ALL, nvme, tagged
from test_security import authenticate, exchange, key_file

NAMESPACE_EVENT, RESERVATION_EVENT, DISCOVERY_EVENT = 0x040002, 0x800006, 0x70F002
INTERRUPTED, INVALID_NAMESPACE = 0x1B, 0x0B


@pytest.fixture(params=["succeeds", "fails"])
def upgrade(request):
    """The second success has the state pass through a server that was itself handed it."""
    def twice(server):
        assert not server.upgrade()["reconnecting"] and not server.upgrade()["reconnecting"]

    return twice if request.param == "succeeds" else Server.fail_upgrade


def await_request_for_data(queue):
    assert queue.socket.recv(1, socket.MSG_PEEK)


def withheld(queue, action):
    """Returns the bytes that `action` would send."""
    class Recorder:
        recv, sent = queue.socket.recv, b""

        def sendall(self, data):
            self.sent += data

    real, queue.socket = queue.socket, Recorder()
    action()
    sent, queue.socket = queue.socket.sent, real
    return sent


@pytest.mark.parametrize("digests", [0, 3])
def test_a_pdu_can_be_cut_anywhere(serve, upgrade, digests):
    server = serve("mem:4M")
    host, cases = Host(server, digests=digests, hpda=3), []
    # A capsule's header ends at 72 and a data PDU's at 24, and a digest has 4 bytes.
    cuts = [(True, at) for at in (1, 23, 24, 71, 72, 74, 76, 77, 600, -5, -4, -2, -1)]
    cuts += [(False, at) for at in (0, 8, 24, 26, 28, 20023, 20024, 20030, 20032, 20040, -4, -1)]
    for qid, (in_capsule, at) in enumerate(cuts, 2):
        queue, data = host.io_queue(qid), os.urandom(KIB if in_capsule else 48 * KIB)
        wire = withheld(queue, lambda: queue.submit(blocks(WRITE, 128 * qid, len(data) // 512),
                                                    data, in_capsule=in_capsule))
        if not in_capsule:
            queue.socket.sendall(wire)
            wire = withheld(queue, queue.step)
        queue.socket.sendall(wire[:at])
        cases.append((qid, queue, data, wire[at:]))
    await_taken(*(case[1].socket for case in cases))
    upgrade(server)
    for qid, queue, data, rest in cases:
        queue.socket.sendall(rest)
        reply = queue.wait(queue.cid)
        assert (reply.status, reply.head) == (0, 2)
        assert queue.ok(blocks(READ, 128 * qid, len(data) // 512), length=len(data)).data == data
        assert queue.offsets == {0, 32}


def test_a_wrong_digest_from_before_still_fails_its_write(serve, upgrade):
    server = serve("mem:1M")
    host = Host(server, digests=3)
    cid = host.io.submit(blocks(WRITE, 0, 64), b"x" * 32 * KIB)
    wire = withheld(host.io, host.io.step)
    host.io.socket.sendall(wire[:100] + b"y" + wire[101:-100])
    await_taken(host.io.socket)
    upgrade(server)
    host.io.socket.sendall(wire[-100:])
    assert host.io.wait(cid).status == 0x22 and host.read(0, 64) == bytes(32 * KIB)


@each_transport
def test_commands_wait_for_data_for_buffers_and_to_be_read(serve, upgrade, transport):
    server = serve("mem:32M")
    host = Host(server, transport, attributes=4)
    old, new = os.urandom(512 * KIB), [os.urandom(256 * KIB) for _ in range(6)]
    assert host.write(0, old) == 0
    reader = host.io_queue(2)
    reads = [reader.submit(blocks(READ, 0, 1024), length=len(old)) for _ in range(20)]
    writes = [host.io.submit(blocks(WRITE, 1024 + 512 * i, 512), new[i % 6]) for i in range(20)]
    await_taken(reader.socket, host.io.socket)
    upgrade(server)
    assert all(reader.wait(cid).data == old for cid in reads)
    assert {host.io.wait(cid)[::3] for cid in writes} == {(0, 0xFFFF)}
    assert all(host.read(1024 + 512 * i, 512) == new[i % 6] for i in range(20))
    assert reader.ok(blocks(READ, 0, 1), length=512).head == 22


@each_transport
def test_a_fused_pair_stays_a_pair(serve, upgrade, transport):
    server = serve("--protection", 1, "mem:1M")
    host, cases = Host(server, transport), []
    for qid, (in_capsule, second_sent, tag) in enumerate([
            (True, False, 0), (False, False, 0), (True, True, 0), (False, True, 0),
            (True, False, 1)], 2):
        queue, lba = host.io_queue(qid), 8 * qid
        old = tagged(lba)
        new = old[520:1032] + old[1032:1036] + old[516:520] + old[520:]
        queue.ok(nvme(WRITE, lba, CHECK_ALL, lba), old)
        first = queue.submit(fused(nvme(COMPARE, lba, CHECK_ALL, lba), 1), new if tag else old,
                             in_capsule=in_capsule)
        second = withheld(queue, lambda: queue.submit(fused(nvme(WRITE, lba, CHECK_ALL, lba), 2),
                                                      new))
        queue.socket.sendall(second if second_sent else b"")
        cases.append((queue, lba, first, b"" if second_sent else second,
                      ([MISCOMPARE, FUSED_FAILED], old) if tag else ([0, 0], new)))
    await_taken(*(case[0].socket for case in cases))
    upgrade(server)
    for queue, lba, first, rest, (statuses, data) in cases:
        queue.socket.sendall(rest)
        assert [queue.wait(cid).status for cid in (first, first + 1)] == statuses
        assert queue.ok(nvme(READ, lba, CHECK_ALL, lba), length=len(data)).data == data


@each_transport
def test_a_controller_keeps_its_features_logs_and_events(serve, upgrade, transport):
    server = serve("--size", "1M", "disk=disk.img")
    host = Host(server, transport, kato=90000, hostid=b"a" * 16, host_nqn="nqn.2026-01.test:é")
    other, admin = registered(server, 2), host.admin
    features = {(0, 0x01): 7, (0, 0x04): 400, (0, 0x06): 0, (0, 0x0A): 1, (0, 0x0B): 0x900,
                (0, 0x0F): 70000, (1, 0x05): 9, (1, 0x82): 4}
    for (nsid, fid), value in features.items():
        admin.ok(command(SET, nsid, fid, value))
    assert host.io.status(blocks(READ, 1 << 20, 1), length=512) == 0x80
    assert host.reserve(0x0D, 0, 0, 1) == other.reserve(RELEASE, CLEAR, 2) == 0
    assert admin.ok(command(EVENT)).result == RESERVATION_EVENT
    for size in ("2M", "3M"):  # The second is pending, and masked until the log has been read.
        server.ctl("resize", "disk", size)
        assert size == "3M" or admin.ok(command(EVENT)).result == NAMESPACE_EVENT
    held = [admin.submit(command(EVENT)) for _ in range(4)]

    def seen():
        return (admin.get(CC), admin.get(CSTS), host.identify(1), admin.ok(command(GET, 0, 7))[:3],
                [host.log(page, 64, retain=True) for page in (0x01, 0x04, 0x0C)])

    before = seen()
    upgrade(server)
    assert seen() == before and not admin.replies
    assert {key: admin.ok(command(GET, *key)).result for key in features} == features
    assert host.log(0x04, 8) == struct.pack("<II", 1, 0)
    assert admin.wait(held[0]).result == NAMESPACE_EVENT
    assert host.log(0x80, 16) == struct.pack("<QBB2xI", 1, 3, 0, 1)
    assert host.log(0x04, 8) == bytes(8)
    server.ctl("resize", "disk", "4M")
    assert admin.wait(held[1]).result == NAMESPACE_EVENT
    assert host.io_queue(2).ok(blocks(READ, 8191, 1), length=512).data == bytes(512)
    assert Host(server).id == other.id % 0xFFEF + 1
    assert admin.wait(admin.set_cc(0)).status == 0 and host.io.ending() is None


@each_transport
def test_a_write_that_was_fenced_or_aborted_never_lands(serve, upgrade, transport):
    server = serve("--size", "1M", "disk.img")
    loser, winner = registered(server, 1, transport), registered(server, 2, transport)
    assert loser.reserve(ACQUIRE, 1 << 8, 1) == 0
    fenced = loser.io.submit(blocks(WRITE, 0, 1), b"x" * 512)
    await_request_for_data(loser.io)
    assert winner.reserve(ACQUIRE, PREEMPT_AND_ABORT | 1 << 8, 2, 1) == 0
    aborted = winner.io.submit(blocks(WRITE, 1, 1), b"x" * 512)
    await_request_for_data(winner.io)
    asking = winner.admin.submit(abort(aborted))
    arrived(winner.admin)
    upgrade(server)
    assert winner.admin.wait(asking).status == 0 and winner.io.wait(aborted).status == ABORTED
    assert winner.report() == (1, {2: True})
    assert loser.io_queue(2).status(blocks(WRITE, 2, 1), b"x" * 512) == CONFLICT
    assert winner.reserve(RELEASE, CLEAR, 2) == 0 and loser.io.wait(fenced).status == INTERRUPTED
    assert not any(Path("disk.img").read_bytes())


@each_transport
def test_a_host_goes_on_from_each_step_of_connecting(serve, upgrade, transport):
    key = key_file("key", "DHHC-1", 0)
    server = serve("--dhchap-key-file", "key", "mem:1M")
    io, fresh, fetching, admin, challenged, guesser = (
        QUEUES[transport](server.port, qid) for qid in (1, 0, 0, 0, 0, 0))
    silent = TcpQueue(server.port, greet=False)
    greeting = silent.pdu(0, bytes(120))
    silent.socket.sendall(greeting[:30])
    await_taken(silent.socket)
    connecting = fetching.submit(command(FABRICS, 1, 0, 31), struct.pack(
        "<16xH238x256s256s256x", 0xFFFF, NQN.encode(), b"nqn.2026-01.test:\xff"))
    await_request_for_data(fetching)
    cntlid = admin.connect().result & 0xFFFF
    assert authenticate(admin, key) == 3 and admin.wait(admin.set_cc(0x460001)).status == 0
    assert io.connect(1, cntlid).status == challenged.connect().status == 0
    assert guesser.connect().status == 0
    challenge = exchange(challenged, struct.pack("<4xHxBBxBB30s30s", 7, 1, 1, 1, 1, b"\1", b"\1"))
    upgrade(server)
    silent.socket.sendall(greeting[30:])
    assert silent.read_pdu()[0] == 1 and silent.connect().status == fresh.connect().status == 0
    assert fetching.wait(connecting).status == 0 and admin.get(CSTS) == 1
    assert io.status(blocks(READ, 0, 1), length=512) == 0x191
    assert authenticate(io, key) == 3 and io.status(blocks(READ, 0, 1), length=512) == 0
    # The host's Diffie-Hellman exponent is 1, so the shared secret is the target's own value.
    value = hmac.digest(hashlib.sha256(challenge[48:304]).digest(), challenge[16:48], "sha256")
    response = hmac.digest(key, value + challenge[12:16] + b"\7\0\0HostHost"
                           + f"{HOST_NQN}\0{NQN}".encode(), "sha256")
    assert exchange(challenged, struct.pack("<BB2xHB3xH4x", 1, 2, 7, 32, 256) + response
                    + bytes(32) + (2).to_bytes(256, "big"))[1] == 3
    assert authenticate(guesser, bytes(32)) == 0xF1
    assert not server.upgrade()["reconnecting"] and challenged.get(CSTS) == 0


def test_time_outs_still_end_a_silent_host(serve, upgrade):
    server = serve("mem:1M", faults={"FAULT_CLOCK": "20"})
    host, unconnected = Host(server, kato=8000), TcpQueue(server.port)
    host.admin.ok(command(KEEP_ALIVE))
    upgrade(server)
    assert host.admin.ending() is host.io.ending() is unconnected.ending() is None
    assert "keep-alive has stopped" in server.log and "did not connect" in server.log


def test_a_discovery_controller_hears_only_of_a_real_change(serve):
    volumes = [{"name": name, "source": "mem:1M"} for name in "ab"]
    server = serve("--config", write(*volumes), nqn=None)
    host = Host(server, nqn=DISCOVERY, kato=90000)
    host.admin.ok(command(SET, 0, 0x0B, 1 << 31))
    event, log = host.admin.submit(command(EVENT)), host.log(0x70, 8 * KIB)
    server.upgrade()
    assert host.log(0x70, 7 * KIB, KIB) == log[KIB:] and host.log(0x70, KIB) == log[:KIB]
    assert not host.admin.replies
    write(*volumes, advertise="192.0.2.9")
    server.upgrade()
    assert host.admin.wait(event).result == DISCOVERY_EVENT
    changed = host.log(0x70, 2 * KIB)
    assert struct.unpack_from("<Q", changed) > struct.unpack_from("<Q", log)
    assert b"192.0.2.9" in changed


@pytest.mark.parametrize("transport, options", [("tcp", []), ("tcp", ["--digests"]),
                                                ("rdma", ["--crc"])])
def test_soak_our_client_copies_and_verifies_through_upgrades(serve, upgrade, transport, options):
    server, done = serve("--size", "16M", "disk.img"), threading.Event()

    def copy():
        Path("source").write_bytes(os.urandom(16 * MIB))
        assert "reconnect" not in ferry("copy", "--verify", "--yes", "--reconnect", 0, *options,
                                        "source", server.url(transport)).stderr
        assert Path("disk.img").read_bytes() == Path("source").read_bytes()

    def keep_copying():
        copy()
        while not done.is_set():
            copy()

    with ThreadPoolExecutor() as pool:
        copying = pool.submit(keep_copying)
        try:
            await_true(lambda: copying.done() or server.ctl("sessions")["sessions"])
            for _ in range(20 if SOAK else 1):
                upgrade(server)
        finally:
            done.set()
        copying.result()
