"""A request that waits behind a rate limit ends at once when it is given up, and never lands."""
import signal
import struct
from pathlib import Path

import pytest

import peer
import rnbd_peer
from harness import KIB, each_transport
from iscsi_peer import VERIFY, WRITE, WRITE_SAME, Session, blocks, each_carrier

ABORT_TASK, ABORT_TASK_SET = 1, 2
BLOCKS = 64
ABORTED, NOT_ABORTED, FUSED_FAILED = 0x07, 1, 0x09


@pytest.fixture
def throttled(serve):
    """The first write uses up hours of its limit. None of the blocks behind it is ever written."""
    server = serve("--size", "1M", "--bandwidth-limit", 1, "disk.img")
    assert Session(server).write(0, bytes(BLOCKS * 512)) == 0
    yield server
    assert server.stop() == 0 and not any(Path("disk.img").read_bytes())


@each_carrier
@pytest.mark.parametrize("function", [ABORT_TASK, ABORT_TASK_SET])
@pytest.mark.parametrize("cdb", [blocks(WRITE, BLOCKS, 1), blocks(WRITE_SAME, BLOCKS, 8),
                                 blocks(VERIFY, BLOCKS, 1, 2)], ids=["write", "same", "verify"])
def test_an_aborted_task_does_not_wait_for_the_limit(throttled, carrier, function, cdb):
    session = Session(throttled, carrier)
    tag = session.submit(cdb, b"x" * 512, immediate=512)
    session.ping()
    assert session.managed(function, tag) == 0 and tag not in session.replies


def test_a_server_stops_while_rnbd_requests_wait_for_the_limit(throttled):
    path = rnbd_peer.Path(throttled)
    assert path.open() == 0
    path.post(rnbd_peer.io_message(path.device, rnbd_peer.WRITE, BLOCKS, 512), b"x" * 512, chunk=1)
    assert path.open() == 0
    assert throttled.stop() == 0


def abort(cid, queue_id=1):
    return peer.command(peer.ABORT, 0, cid << 16 | queue_id)


def arrived(queue):
    """The queue's earlier commands have been parsed, and those with data in the capsule started."""
    assert queue.status(peer.command(0x7E, 1)) == 0x01


@each_transport
def test_nvme_aborts_each_kind_of_command_on_any_queue(throttled, transport):
    host = peer.Host(throttled, transport)
    for queue_id, queue in ((1, host.io), (2, host.io_queue(2))):
        for entry, data in (
                (peer.blocks(peer.WRITE, BLOCKS, 1), b"x" * 512),
                (peer.blocks(peer.COMPARE, BLOCKS, 1), b"x" * 512),
                (peer.blocks(peer.VERIFY, BLOCKS, 1), b""),
                (peer.command(peer.COPY, 1, BLOCKS), bytes(32))):
            cid = queue.submit(entry, data, in_capsule=bool(data))
            arrived(queue)
            assert host.admin.ok(abort(cid, 9)).result == NOT_ABORTED
            assert host.admin.ok(abort(cid, queue_id)).result == 0
            assert queue.wait(cid).status == ABORTED
            assert host.admin.ok(abort(cid, queue_id)).result == NOT_ABORTED


@each_transport
@pytest.mark.parametrize("which", [0, 1])
def test_nvme_aborts_either_half_of_a_fused_pair(throttled, transport, which):
    host = peer.Host(throttled, transport)
    pair = [host.io.submit(peer.fused(peer.blocks(opcode, BLOCKS, 1), half), data, in_capsule=True)
            for half, opcode, data in ((1, peer.COMPARE, bytes(512)), (2, peer.WRITE, b"x" * 512))]
    arrived(host.io)
    assert host.admin.ok(abort(pair[which])).result == 0
    assert [host.io.wait(pair[i]).status for i in (which, 1 - which)] == [ABORTED, FUSED_FAILED]


@each_transport
def test_nvme_aborts_a_read_that_waits_for_a_buffer(throttled, transport):
    host = peer.Host(throttled, transport)
    queue = host.io_queue(2, entries=256)
    reads = [queue.submit(peer.blocks(peer.READ, 0, 256), length=128 * KIB) for _ in range(250)]
    arrived(queue)
    assert host.admin.ok(abort(reads[-1], 2)).result == 0
    assert queue.wait(reads[-1]).status == ABORTED and not queue.replies


def test_an_nvme_write_that_is_aborted_before_its_data_comes_never_lands(serve):
    host = peer.Host(serve("mem:1M"))
    cid = host.io.submit(peer.blocks(peer.WRITE, 0, 1), b"x" * 512)
    tag = struct.unpack_from("<H", host.io.read_pdu()[2], 2)[0]
    waiting = host.admin.submit(abort(cid))
    assert host.admin.ok(abort(cid)).result == NOT_ABORTED, "the first one has it"
    host.io.send_pdu(6, struct.pack("<HHII4x", cid, tag, 0, 512), b"x" * 512, 4)
    assert host.io.wait(cid).status == ABORTED and host.admin.wait(waiting).status == 0
    assert host.read(0, 1) == bytes(512)


def test_nvme_aborts_are_limited_and_do_not_wait_for_stalled_storage(serve):
    server = serve("--size", "1M", "disk.img", faults={"FAULT_CLOCK": "4"})
    host = peer.Host(server)
    limit = host.identify(1)[258] + 1
    server.stall("write")
    writes = [host.io.submit(peer.blocks(peer.WRITE, 64 * i, 1), b"x" * 512, in_capsule=True)
              for i in range(limit + 1)]
    arrived(host.io)
    server.await_stall()
    server.freeze()  # So that the Aborts arrive together.
    aborts = [host.admin.submit(abort(cid)) for cid in writes]
    server.process.send_signal(signal.SIGCONT)
    replies = [host.admin.wait(cid) for cid in aborts]
    assert [reply.status for reply in replies] == [0] * limit + [0x103]
    assert replies[0].result == NOT_ABORTED
    server.release()
    assert host.io.wait(writes[0]).status == 0 and host.read(0, 1) == b"x" * 512
    assert host.admin.ok(abort(writes[0])).result == NOT_ABORTED


def test_a_host_may_leave_while_its_abort_waits(serve):
    server = serve("mem:1M")
    host = peer.Host(server)
    cid = host.io.submit(peer.blocks(peer.WRITE, 0, 1), b"x" * 512)
    host.io.read_pdu()
    host.admin.submit(abort(cid))
    assert host.admin.ok(abort(cid)).result == NOT_ABORTED
    host.admin.socket.close()
    assert host.io.ending() is None and server.stop() == 0
