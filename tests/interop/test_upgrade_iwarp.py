"""The embedded iWARP, and RTRS with RNBD on it, through an upgrade."""

import errno
import os
import socket
import struct
import subprocess
import time
from pathlib import Path as File

import pytest

import peer
from harness import FERRY, KIB, MIB, SOAK, await_taken, await_true, needs_root
from peer import Closed, Host, blocks
from rnbd_peer import (FENCE, PROBE, PROBE_ANSWER, READ, WRITE, Path, Rejected, Relay, connect,
                       greeting, io_message)
from test_cluster import registered
from test_config import write
from test_tshark import capturing, fpdu_starts, packets_sent, segment_cuts

DISK = ["--size", "1M", "disk.img"]
LISTEN = ["--listen", "127.0.0.1", "--listen", "127.0.0.2"]


def upgrade_after_a_failure(server):
    server.fail_upgrade()
    assert server.upgrade()["reconnecting"] == []


def opened(server, mode=1, volume=b"disk", **options):
    path = Path(server, **options)
    assert path.open(volume, mode) == 0
    return path


def read_request(path, sector):
    """All that a client sends to read 512 bytes: a Write with a pad, and a Send in two FPDUs."""
    message = io_message(path.device, READ, sector, 512)
    header = struct.pack("<4HQII", 3, len(message), 0, 1, 0, 1, 512)
    signal = struct.pack(">I4x", 512 + len(message))
    sent = (path.conn.tagged(message + header + b"!", 0, path.key, path.address + 512)
            + path.conn.untagged(signal[:3], ddp=0x01) + path.conn.untagged(signal[3:], offset=3))
    path.conn.msn += 1
    path.buffers[0] = bytearray(512)
    return sent


def test_a_request_may_be_cut_at_any_byte(serve):
    server = serve("--crc", *DISK)
    writer, data = opened(server), os.urandom(512)
    assert writer.write(7, data) == 0
    paths = [opened(server, 0) for _ in read_request(writer, 7)]
    rests = []
    for cut, path in enumerate(paths):
        request = read_request(path, 7)
        path.conn.socket.sendall(request[:cut])
        rests.append(request[cut:])
    await_taken(paths[-1].conn.socket)
    upgrade_after_a_failure(server)
    server.upgrade()
    for path, rest in zip(paths, rests):
        path.conn.socket.sendall(rest)
        assert path.wait() == (0, False, data) and path.read(7, 512) == data


def test_a_session_keeps_its_paths_chunks_name_and_devices(serve):
    server = serve(*LISTEN, *DISK, "closed.img", "other.img", nqn=None)
    first = opened(server, volume=b"closed", name=b"\xff host")
    closed = first.device
    assert first.open(b"other", 0) == 0
    read_only = first.device
    assert first.open() == 0
    second = Path(server, "127.0.0.2", b"\xff host", session=first.session, first=0)
    second.device, first.device = first.device, closed
    assert first.close_device() == 0
    data, message = os.urandom(64 * KIB), io_message(second.device, WRITE, 0, 64 * KIB)
    second.place(3, 0, data + message + struct.pack("<HH", 2, len(message)))
    await_taken(second.conn.socket)

    upgrade_after_a_failure(server)
    second.buffers[3] = b""
    second.signal(0, 3 << second.bits | len(data) + len(message))
    assert second.wait(3).errno == 0 and second.read(0, len(data)) == data
    for first.device, refusal in ((closed, errno.ENOTCONN), (read_only, errno.EROFS),
                                  (second.device, 0)):
        assert first.write(0, bytes(512)) == refusal
    first.signal(PROBE, cid=0)
    assert first.conns[0].read_fpdu()[3] == struct.pack(">I4x", PROBE_ANSWER << 28)
    assert Path(server).open() == errno.EPERM
    with pytest.raises(Closed):
        Path(server, name=b"\xff host")
    with pytest.raises(Rejected, match=str(errno.EEXIST)):
        connect(server, greeting(session=first.session))
    second.signal(FENCE, int.from_bytes(first.id[:4], "big") & 0xFFFFFFF)
    assert first.has_ended() and second.close_device() == 0
    opened(server)


def test_a_path_that_is_joining_goes_on(serve, monkeypatch):
    server = serve(*DISK)

    def connect_and_upgrade(*arguments):
        conn = connect(*arguments)
        server.upgrade()
        return conn

    monkeypatch.setattr("rnbd_peer.connect", connect_and_upgrade)
    assert opened(server).write(0, bytes(512)) == 0


def test_a_client_that_reads_nothing_holds_no_upgrade_up(serve):
    server = serve("--crc", "--rtrs-depth", "256", *DISK)
    path, data = opened(server), os.urandom(64 * KIB)
    assert path.write(0, data) == 0
    for chunk in range(path.depth):
        path.post(io_message(path.device, READ, 0, len(data)), length=len(data), chunk=chunk)
    await_taken(path.conn.socket)
    upgrade_after_a_failure(server)
    assert all(path.wait(chunk) == (0, False, data) for chunk in range(path.depth))


def test_a_session_keeps_its_depth_when_the_setting_changes(serve):
    volume = {"source": "disk.img", "size": "1M"}
    server = serve("--config", write(volume), nqn=None)
    path = opened(server)
    write(volume, **{"rtrs-depth": 8})
    server.upgrade()
    assert path.write(0, bytes(512), chunk=31) == 0 and Path(server).depth == 8


def test_soak_heartbeats_go_on(serve):
    server = serve(*DISK, faults={"FAULT_CLOCK": "5"})
    for upgrade in (server.upgrade, server.fail_upgrade)[:2 if SOAK else 1]:
        path = opened(server, 0)
        upgrade()
        assert path.conns[0].read_fpdu()[3] == struct.pack(">I4x", PROBE << 28)
        if SOAK:
            assert path.has_ended() and "silent for 30 s" in server.log


def fetching(queue, lba, data):
    """Starts an NVMe write. Returns its ID, and the answer to its Read as two FPDUs."""
    cid = queue.submit(blocks(peer.WRITE, lba, len(data) // 512), data)
    opcode, _, _, request = queue.read_fpdu()
    assert opcode == 1
    sink, offset = struct.unpack_from(">IQ", request)
    return cid, (queue.tagged(data[:5], 2, sink, offset, last=False)
                 + queue.tagged(data[5:], 2, sink, offset + 5))


def test_an_answer_to_a_read_may_be_cut_and_come_two_upgrades_late(serve):
    server = serve("--crc", *DISK)
    host, data, waiting = Host(server, "rdma"), os.urandom(512), []
    for lba, cut in enumerate([*range(0, 50, 3), 300, -7, -4, -1]):
        queue = host.io_queue(2 + lba, 8)
        (cid, answer), (next_cid, next_answer) = (fetching(queue, at, data) for at in (lba, 99))
        queue.socket.sendall(answer[:cut])
        waiting.append((queue, cid, next_cid, answer[cut:] + next_answer))
    await_taken(queue.socket)
    upgrade_after_a_failure(server)
    server.upgrade()
    for lba, (queue, cid, next_cid, rest) in enumerate(waiting):
        queue.socket.sendall(rest)
        assert queue.wait(cid).status == queue.wait(next_cid).status == 0
        assert host.read(lba, 1) == data


def test_reads_that_fill_the_send_queue_hold_no_upgrade_up(serve):
    server = serve(*DISK)
    queue = Host(server, "rdma", ird=128).io_queue(2, 256)
    cids, answers = zip(*(fetching(queue, lba, bytes(512)) for lba in range(128)))
    flush = queue.submit(peer.command(peer.FLUSH, 1))
    await_taken(queue.socket)
    server.upgrade()
    assert queue.wait(flush).status == 0
    queue.socket.sendall(b"".join(answers))
    assert not any(queue.wait(cid).status for cid in cids)


def test_a_response_waits_for_the_old_servers_read_of_its_buffer(serve):
    server = serve(*DISK)
    queue, holder = Host(server, "rdma", revision=1).io, registered(server, 2)
    cid, answer = fetching(queue, 0, bytes(512))
    assert holder.reserve(peer.ACQUIRE, 1 << 8, 2) == 0
    server.upgrade()
    # An empty Read is answered at once, so it shows that the write's refusal has not been sent.
    queue.socket.sendall(queue.untagged(struct.pack(">IQIIQ", 1, 0, 0, 1, 0), 1, 1, msn=1))
    assert queue.read_fpdu()[0] == 2
    queue.socket.sendall(answer)
    assert queue.wait(cid).status and queue.invalidated[-1] == cid


@needs_root
def test_segments_still_begin_with_an_fpdu(serve, monkeypatch):
    def with_small_segments(address, timeout):
        stream = socket.socket()
        stream.settimeout(timeout)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
        stream.connect(address)
        return stream

    monkeypatch.setattr(socket, "create_connection", with_small_segments)
    server = serve("--crc", *DISK)
    with capturing(server, ends=1):
        queue = Host(server, "rdma").io
        for stall_s in 0, 0.5:
            cids = [queue.submit(blocks(peer.READ, 0, 127), length=127 * 512) for _ in range(100)]
            await_taken(queue.socket)
            server.upgrade()
            time.sleep(stall_s)
            assert not any(queue.wait(cid).status for cid in cids)
        queue.socket.close()
    sent, packets = max(packets_sent(), key=lambda end: len(end[0]))
    assert len(sent) > 12 * MIB and segment_cuts(packets, 1448) <= fpdu_starts(sent)


def test_soak_our_client_copies_and_verifies_over_two_paths(serve):
    server = serve(*LISTEN, "--size", "16M", "disk.img")
    for _ in range(40 if SOAK else 1):
        relays = [Relay(server, "127.0.0.1", 0.01), Relay(server, "127.0.0.2", 0.01)]
        File("sample").write_bytes(os.urandom(16 * MIB))
        client = subprocess.Popen([FERRY, "copy", "--verify", "sample",
                                   f"rnbd://{relays[0].address}/disk", "--path", relays[1].address],
                                  stderr=subprocess.PIPE, text=True)
        await_true(lambda: all(relay.carried > MIB for relay in relays) or client.poll())
        sockets = [len(relay.sockets) for relay in relays]
        upgrade_after_a_failure(server)
        while client.poll() is None:
            server.upgrade()
        assert client.wait() == 0, client.stderr.read()
        assert sockets == [len(relay.sockets) for relay in relays]
        assert File("disk.img").read_bytes() == File("sample").read_bytes()
