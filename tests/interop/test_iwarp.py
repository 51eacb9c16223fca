"""The embedded iWARP's start-up and framing, and NVMe/RDMA's private data."""
import os
import struct

import pytest

from peer import FLUSH, WRITE, Closed, Host, RdmaQueue, blocks, command, rdma_request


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
    ((0xC000, 0), (0xC000, 0))], ids=["write", "read", "send"])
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
