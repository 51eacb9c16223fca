"""The embedded iWARP's start-up and framing, and NVMe/RDMA's private data."""
import os
import socket
import struct
import subprocess
from contextlib import contextmanager

import pytest

from harness import FERRY, NQN, PATIENCE_S
from peer import (FLUSH, WRITE, Closed, Host, RdmaQueue, RdmaResponder, blocks, command,
                  rdma_request)

# RFC 6581's flags in the IRD word, those in the ORD word, and the rest of each.
PEER_TO_PEER, RTR_SEND = 0x8000, 0x4000
RTR_WRITE, RTR_READ = 0x8000, 0x4000
DEPTH = UNSTATED = 0x3FFF


@pytest.mark.parametrize("revision", [1, 2])
@pytest.mark.parametrize("crc", [0, 0x40])
def test_revisions_and_crc(server, revision, crc):
    host, data = Host(server, "rdma", revision=revision, flags=crc), os.urandom(128 * 1024)
    assert (host.io.revision, host.io.flags) == (revision, crc | 0x10 * (revision == 2))
    assert host.io.private == struct.pack("<HH28x", 0, 128)
    assert host.write(0, data) == host.flush() == 0 and host.read(0, 256) == data
    assert host.io.invalidated == [1, 2, 4], "each key once, and none for the flush"


@pytest.mark.parametrize("offered, chosen", [
    ((0x8000, 0xC000), (0x8000, 0x8000)), ((0x8000, 0x4000), (0x8000, 0x4000)),
    ((0xC000, 0), (0xC000, 0)), ((0xC000, 0xC000), (0x8000, 0x8000)),
    ((0x8000, 0), (0x8000, 0x8000))], ids=["irdma", "cxgb4", "send", "qedr", "nothing"])
def test_peer_to_peer_start(server, offered, chosen):
    queue = RdmaQueue(server.port, ird=offered[0] | 4, ord_word=offered[1] | 1)
    assert (queue.ird & 0xC000, queue.ord & 0xC000) == chosen
    if chosen[1] == 0x8000:
        queue.socket.sendall(queue.tagged(b"", 0, 1, 0))
    elif chosen[1] == 0x4000:
        queue.socket.sendall(queue.untagged(struct.pack(">IQIIQ", 7, 8, 0, 1, 0), 1, 1, 1))
        assert queue.read_fpdu() == (2, 7, 8, b"")
    else:
        queue.send_capsule(b"", b"")
    assert queue.connect().status == 0


def irdma_negotiates(ird, ord_word):
    """Whether irdma_negotiate_mpa_v2_ird_ord() of Linux 6.12 takes these words of a reply."""
    return ird & PEER_TO_PEER and (ird & DEPTH if ord_word & RTR_READ else ord_word & RTR_WRITE)


def test_irdma_gets_as_far_as_the_reason_for_a_rejection(server):
    queue = RdmaQueue(server.port, qid=129, flags=0x40, ird=PEER_TO_PEER | 64,
                      ord_word=RTR_WRITE | RTR_READ | 1)
    assert irdma_negotiates(queue.ird, queue.ord)
    assert queue.rejected and queue.private == struct.pack("<HH", 0, 3)


def test_unstated_depths_are_answered_in_kind(server):
    queue = RdmaQueue(server.port, ird=UNSTATED, ord_word=UNSTATED)
    assert (queue.ird, queue.ord) == (UNSTATED, UNSTATED) and queue.connect().status == 0


def test_an_adapter_on_revision_1_begins_with_an_empty_read(server):
    queue = RdmaQueue(server.port, revision=1, flags=0x40)
    queue.socket.sendall(queue.untagged(struct.pack(">IQIIQ", 0xABCD, 0, 0, 0x1234, 0), 1, 1, 1))
    assert queue.read_fpdu() == (2, 0xABCD, 0, b"") and queue.connect().status == 0


@contextmanager
def our_host():
    """Gives the passive end of a connection from ferry, with the MPA request read."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE_S)
        url = f"nvme+rdma://127.0.0.1:{listener.getsockname()[1]}/{NQN}"
        with subprocess.Popen([FERRY, "info", "--fabric", "iwarp", url], text=True,
                              stderr=subprocess.PIPE) as host:
            with listener.accept()[0] as connection:
                yield RdmaResponder(connection)
            assert "Sanitizer" not in host.stderr.read() and host.wait() == 1


def irdma_replies(ird, ord_word):
    """As irdma_negotiate_mpa_v2_ird_ord() and irdma_build_mpa_v2() do in Linux 6.12."""
    assert ird & PEER_TO_PEER and ord_word & (RTR_READ | RTR_WRITE), "irdma resets the connection"
    return PEER_TO_PEER | 64, (ord_word & RTR_READ or RTR_WRITE) | min(ird & DEPTH, 64)


def cxgb4_replies(ird, ord_word):
    """process_mpa_request() prepares for a Write if it may, and send_mpa_reply() names a Read."""
    assert ird & PEER_TO_PEER and ord_word & ~DEPTH == RTR_READ
    return PEER_TO_PEER | ord_word & DEPTH, RTR_READ | 8


def siw_replies(ird, ord_word):
    """siw_accept() raises its IRD to the request's ORD."""
    assert ird & PEER_TO_PEER
    return PEER_TO_PEER | ord_word & DEPTH, (ord_word & RTR_WRITE or RTR_READ) | 8


@pytest.mark.parametrize("reply, opcode", [
    (irdma_replies, 1), (cxgb4_replies, 1), (siw_replies, 1),
    ((PEER_TO_PEER, RTR_WRITE | 8), 0), ((PEER_TO_PEER | RTR_SEND, 8), 3),
    ((PEER_TO_PEER | RTR_SEND | 1, RTR_WRITE | RTR_READ | 8), 0), ((0, 8), 0),
    ((PEER_TO_PEER | UNSTATED, RTR_READ | UNSTATED), 1)],
    ids=["irdma", "cxgb4", "siw", "write", "send", "any", "client-server", "unstated"])
def test_our_host_says_that_it_is_ready_as_the_reply_asks(reply, opcode):
    with our_host() as target:
        target.reply(*(reply(target.ird, target.ord) if callable(reply) else reply))
        kind, _, _, payload = target.read_fpdu()
        assert kind == opcode
        if opcode == 1:
            sink, offset, size = struct.unpack_from(">IQI", payload)
            assert size == 0
            target.socket.sendall(target.tagged(b"", 2, sink, offset))
        else:
            assert payload == b""
        address, key = struct.unpack_from("<Q3xI", target.read_until(3), 24)
        target.socket.sendall(target.untagged(struct.pack(">IQIIQ", 1, 0, 1024, key, address),
                                              1, 1, 1))
        assert NQN.encode() in target.read_until(2), "the data of the Connect command"


@pytest.mark.parametrize("reply, reason", [
    ((PEER_TO_PEER | 1, 8), 0x2007), ((PEER_TO_PEER, RTR_READ | 8), 0x2007),
    ((PEER_TO_PEER | 1, RTR_READ | 129), 0x2006)], ids=["no message", "no IRD", "ORD"])
def test_our_host_terminates_on_a_reply_that_it_cannot_meet(reply, reason):
    with our_host() as target:
        target.reply(*reply)
        with pytest.raises(Closed, match=str(reason)):
            target.read_fpdu()


@pytest.mark.parametrize("options, status", [
    ({"private": bytes(31)}, 1), ({"private": rdma_request(recfmt=1)}, 2), ({"qid": 129}, 3),
    ({"entries": 33}, 4), ({"qid": 1, "entries": 257}, 4), ({"qid": 1, "entries": 1}, 4),
    ({"private": rdma_request(receives=0)}, 5), ({"ird": 0}, 7)])
def test_rejections(server, options, status):
    queue = RdmaQueue(server.port, **options)
    assert queue.rejected and queue.private == struct.pack("<HH", 0, status)
    assert queue.ending() is None


def test_bad_start_up_frames(server):
    assert RdmaQueue(server.port, flags=0x80).rejected, "markers"
    for options in ({"revision": 3}, {"private": bytes(600)},
                    {"revision": 1, "private": bytes(513)}):
        with pytest.raises(Closed):
            RdmaQueue(server.port, **options)


@pytest.mark.parametrize("offered, agreed", [(1, 1), (8, 8), (255, 128)])
def test_read_depth_is_clamped_and_never_exceeded(server, offered, agreed):
    queue = Host(server, "rdma", ird=offered).io_queue(2, entries=256)
    assert queue.ord == agreed
    writes = [queue.submit(blocks(WRITE, 0, 1), bytes(512)) for _ in range(agreed + 3)]
    reads = [queue.read_fpdu() for _ in range(min(agreed, 127))]
    if agreed < 128:
        # A Send passes the Reads that wait, so one too many would come before this answer.
        queue.submit(command(FLUSH, 1))
        assert queue.read_fpdu()[0] == 3
    for opcode, _, _, request in reads:
        assert opcode == 1
        queue.answer_read(request)
    assert [queue.wait(cid).status for cid in writes] == [0] * len(writes)


VIOLATIONS = {
    "short": (lambda q: q.fpdu(b"\x41\x43\0\0") + bytes(12), 0x2003),
    "ddp version": (lambda q: q.untagged(bytes(64), ddp=0x42), 0x1206),
    "rdmap version": (lambda q: q.untagged(bytes(64), opcode=0x83), 0x0205),
    "opcode": (lambda q: q.untagged(bytes(64), opcode=8), 0x0206),
    "tagged send": (lambda q: q.tagged(bytes(64), 3, 0, 0), 0x0206),
    "queue": (lambda q: q.untagged(bytes(64), queue=1), 0x1201),
    "msn": (lambda q: q.untagged(bytes(64), msn=9), 0x1203),
    "offset": (lambda q: q.untagged(bytes(64), offset=4), 0x1204),
    "too long": (lambda q: q.untagged(bytes(64 + 16385)), 0x1205),
    "write": (lambda q: q.tagged(b"x", 0, 0x10001, 1 << 32), 0x1100),
    "unasked response": (lambda q: q.tagged(b"x", 2, 0xFFFF0001, 0), 0x1100),
    "read": (lambda q: q.untagged(struct.pack(">IQIIQ", 1, 0, 64, 1, 0), 1, 1, 1), 0x1202),
    "invalidate": (lambda q: q.untagged(bytes(64), opcode=4, stag=5), 0x0109),
    "crc": (lambda q: q.untagged(bytes(64))[:-1] + b"!", 0x2002),
    "terminate": (lambda q: q.untagged(bytes(4), 7, 2, 1), None),
    "short capsule": (lambda q: q.untagged(bytes(63)), None),
}


@pytest.mark.parametrize("name", VIOLATIONS)
def test_a_violation_ends_that_connection(server, name):
    queue = Host(server, "rdma", flags=0x40).io
    make, reason = VIOLATIONS[name]
    queue.socket.sendall(make(queue))
    assert queue.ending() == reason


@pytest.mark.parametrize("offset, length", [(0, 516), (0, 508), (4, 508)])
def test_a_read_response_that_does_not_fit(server, offset, length):
    queue = Host(server, "rdma").io
    queue.submit(blocks(WRITE, 0, 1), bytes(512))
    sink, sink_offset = struct.unpack_from(">IQ", queue.read_fpdu()[3])
    queue.socket.sendall(queue.tagged(b"x" * length, 2, sink, sink_offset + offset))
    assert queue.ending() == 0x1101
    assert Host(server).read(0, 1) == bytes(512)


def test_more_sends_than_receives(server):
    queue = Host(server, "rdma").io_queue(2, entries=4)
    for _ in range(9):
        queue.submit(blocks(WRITE, 0, 1), bytes(512))
    queue.step = queue.read_fpdu
    assert queue.ending() == 0x1202
