"""NVMe/TCP's framing."""
import os
import socket
import struct

import pytest

from harness import await_true
from peer import READ, WRITE, Host, TcpQueue, blocks, command, plain_sgl


def header(kind, flags, hlen, pdo, plen):
    return struct.pack("<BBBBI", kind, flags, hlen, pdo, plen).ljust(256, b"\0")


def capsule(entry, length):
    return entry[:24] + plain_sgl(1, length) + entry[40:]


@pytest.mark.parametrize("digests", range(4))
@pytest.mark.parametrize("attributes", [0, 4])
def test_digests_alignment_and_no_flow_control(server, digests, attributes):
    host, data = Host(server, digests=digests, hpda=15, attributes=attributes), os.urandom(65536)
    assert host.write(0, data[:4096], in_capsule=True) == host.write(8, data[4096:]) == 0
    reply = host.io.ok(blocks(READ, 0, 128), length=len(data))
    assert reply.data == data and host.io.offsets == {0, 64}
    assert (reply.head == 0xFFFF) == bool(attributes)


def test_a_pdu_may_arrive_a_byte_at_a_time(server):
    host, data = Host(server, digests=3), os.urandom(512)
    host.io.buffers[0] = b""
    for byte in host.io.pdu(4, capsule(blocks(WRITE, 3, 1), 512), data):
        host.io.socket.send(bytes([byte]))
    assert host.io.wait(0).status == 0 and host.read(3, 1) == data


@pytest.mark.parametrize("in_capsule", [False, True])
def test_data_with_a_wrong_digest_is_not_written(server, in_capsule):
    host = Host(server, digests=3)
    sound = host.io.pdu
    host.io.pdu = lambda *arguments: sound(*arguments).replace(b"xxxx", b"xxxy", 1)
    reply = host.io.execute(blocks(WRITE, 0, 1), b"x" * 512, in_capsule=in_capsule)
    assert (reply.status, reply.final) == (0x22, False)
    assert host.read(0, 1) == bytes(512)


def test_a_wrong_header_digest_terminates(server):
    queue = Host(server, digests=1).io
    queue.socket.sendall(queue.pdu(4, command(0, 1))[:-1] + b"!")
    assert queue.ending() == 3


@pytest.mark.parametrize("pdu, status", [
    (header(8, 0, 24, 0, 24), 1), (header(255, 0, 24, 0, 24), 1), (header(7, 0, 24, 24, 28), 1),
    (header(0, 0, 128, 0, 128), 2), (header(4, 0, 71, 0, 72), 1), (header(4, 0, 72, 0, 71), 1),
    (header(4, 0, 72, 8, 600), 1), (header(4, 0, 72, 200, 100), 1), (header(4, 1, 72, 0, 76), 1),
    (header(4, 0, 72, 72, 2**32 - 1), 5), (header(6, 0, 24, 24, 536), 1),
    (header(2, 0, 24, 0, 24), None),
], ids=lambda value: value[:8].hex() if isinstance(value, bytes) else None)
def test_a_malformed_header_ends_that_connection(server, pdu, status):
    queue = Host(server).io
    queue.socket.sendall(pdu)
    assert queue.ending() == status


@pytest.mark.parametrize("request_fields, status", [(b"\1\0\0\0", 6), (b"\0\0\x20\0", 1)])
def test_a_bad_ic_request(server, request_fields, status):
    queue = TcpQueue(server.port, greet=False)
    queue.send_pdu(0, request_fields + bytes(116))
    assert queue.ending() == status


@pytest.mark.parametrize("tag_error, offset, stated, sent, status", [
    (1, 0, 1024, 1024, 1), (0, 512, 512, 512, 4), (0, 0, 1028, 1028, 4), (0, 0, 512, 1024, 1),
    (0, 2**32 - 512, 1024, 1024, 4)])
def test_data_other_than_was_asked_for(server, tag_error, offset, stated, sent, status):
    queue = Host(server).io
    cid = queue.submit(blocks(WRITE, 0, 2), bytes(1024))
    tag = struct.unpack_from("<H", queue.read_pdu()[2], 2)[0]
    queue.send_pdu(6, struct.pack("<HHII4x", cid, tag + tag_error, offset, stated), b"x" * sent)
    assert queue.ending() == status
    assert Host(server).read(0, 2) == bytes(1024)


def test_more_commands_than_entries(server):
    queue = Host(server).io_queue(2, entries=4)
    for _ in range(5):
        queue.submit(blocks(WRITE, 0, 1), bytes(512))
    queue.step = queue.read_pdu
    assert queue.ending() == 2


def test_a_peer_can_neither_flood_nor_forge_the_log(server):
    for _ in range(200):
        TcpQueue(server.port).connect(nqn="nqn.x\nferry: forged")
        with socket.create_connection(("127.0.0.1", server.port)) as stranger:
            stranger.send(b"GET / HTTP/1.0\r\n\r\n")
    assert "nqn.x\\x0aferry: forged" in server.log and server.log.count("\n") < 100


def test_silent_connections_are_capped_and_lock_nobody_out(server):
    baseline = server.descriptors()
    silent = [socket.create_connection(("127.0.0.1", server.port), 60) for _ in range(600)]
    assert silent[0].recv(1) == b""
    assert Host(server).flush() == 0
    assert server.descriptors() < baseline + 530
    for connection in silent:
        connection.close()
    await_true(lambda: server.descriptors() <= baseline + 2)


def test_running_out_of_descriptors_passes(serve):
    server = serve("mem:1M", prefix=["prlimit", "--nofile=40"])
    host = Host(server)
    crowd = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(60)]
    await_true(lambda: "ulimit -n" in server.log)
    assert host.flush() == 0
    for connection in crowd:
        connection.close()
    assert Host(server).flush() == 0
