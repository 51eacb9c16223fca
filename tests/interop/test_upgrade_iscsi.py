"""An iSCSI host notices neither an upgrade, nor one that fails after it has been paused."""
import itertools
import os
import re
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import peer
from harness import IQN, KIB, MIB, PATIENCE_S, SOAK, await_taken, ferry
from iscsi_peer import (COMMAND, CONFLICT, CONTINUE, FINAL, GOOD, LOGOUT, NO_TAG, NOP,
                        READ, TASK_ABORTED, TEST_UNIT_READY, TEXT, TO_OPERATIONAL, WRITE,
                        WRITE_SAME, Session, blocks, check, text)
from test_config import member, write
from test_copy_targets import PULL, account, configure
from test_iscsi import ABORT_TASK, UNIT_RESET
from test_iscsi_login import challenged
from test_protection import tagged
from test_scsi import copy, designators, select
from test_scsi_medium import EJECT, PREVENT, PREVENTED, WRITE_ATOMIC

CARRIERS = ["iscsi", "iser"]
RESERVE_6, FORMAT_UNIT, ORDERED = b"\x16", b"\x04", 2
FORMATTING, WAS_RESET = check(0x020404), check(0x062903)
COPY_STATUS = struct.pack(">BxB7xI", 0x84, 9, 12)


def upgrade_twice(server):
    """The second has the state come from a server that was itself handed it."""
    assert not server.upgrade()["reconnecting"] and not server.upgrade()["reconnecting"]


@pytest.fixture(params=["succeeds", "fails"])
def upgrade(request):
    return upgrade_twice if request.param == "succeeds" else lambda server: server.fail_upgrade()


def play(scenes, upgrade, server):
    """Each scene is a generator that yields once, for the upgrade that all of them share."""
    for scene in scenes:
        next(scene)
    upgrade(server)
    assert [next(scene, "ended") for scene in scenes] == ["ended"] * len(scenes)
    assert "closing" not in server.log


def settle(session):
    await_taken(session.wire.socket)


def await_output(session):
    assert session.wire.socket.recv(1, socket.MSG_PEEK)


def withheld(session, action):
    """The PDUs that `action` would send."""
    pdus, wire = [], session.wire
    wire.send = lambda header, data, keys=None: pdus.append((header, data))
    action()
    del wire.send
    return pdus


def cut_request(server, digests, kind, at, lba):
    session = Session(server, InitialR2T="No", HeaderDigest=digests, DataDigest=digests)
    data, wire = os.urandom(512 if "data" in kind else 21), session.wire
    if kind == "immediate data":
        (header, _), = withheld(session, lambda: session.submit(blocks(WRITE, lba, 1), data,
                                                                immediate=21))
        pdu = wire.frame(header[:4] + b"\1" + header[5:] + bytes(4), data[:21])  # With an AHS.
    elif kind in ("unsolicited data", "solicited data"):
        tag = session.submit(blocks(WRITE, lba, 1), data, immediate=100,
                             final=FINAL * (kind == "solicited data"))
        transfer_tag = wire.read().word(20) if kind == "solicited data" else NO_TAG
        first, last = withheld(session, lambda: session.data_out(tag, transfer_tag, 100, 412, 391))
        wire.send(*first)
        pdu = wire.frame(*last)
    elif kind == "outside the window":
        session.cmd_sn -= 1
        pdu = wire.frame(session.header(NOP, FINAL, 1101), bytes(1101))
    else:
        data = data if kind == "ping" else text(Unknown="a" * 12)
        pdu = wire.frame(session.header(NOP if kind == "ping" else TEXT, FINAL, 21), data)
    wire.socket.sendall(pdu[:at])
    settle(session)
    yield
    wire.socket.sendall(pdu[at:])
    if "data" in kind:
        assert session.wait(session.tag).outcome == GOOD and session.read(lba, 1) == data
    elif kind != "outside the window":
        assert session.wait(session.tag).data == (data if kind == "ping" else
                                                  text(Unknown="NotUnderstood"))
    assert session.outcome(TEST_UNIT_READY) == GOOD and not session.replies
    assert session.max_cmd_sn == session.cmd_sn + 127 & NO_TAG


def test_a_pdu_can_be_cut_anywhere(serve, upgrade):
    server, cuts = serve("mem:1M"), []
    for kind in ("immediate data", "unsolicited data", "solicited data", "outside the window",
                 "ping", "text"):
        places = [1, 48, 50, 52, 56, 60, -7, -5, -1] if kind == "immediate data" else [52, 60, -5]
        cuts += [("CRC32C", kind, at) for at in (range(-8, 85) if SOAK else places)]
        cuts += [("None", kind, at) for at in (range(-4, 76) if SOAK else [48, -1])]
    play([cut_request(server, *cut, lba) for lba, cut in enumerate(cuts)], upgrade, server)


def long_write(server, carrier, lba):
    """Its first chunk is on the disk, and an ordered read and a simple write wait for it."""
    session, data = Session(server, carrier), os.urandom(3 * MIB)
    tag = session.submit(blocks(WRITE, lba, 6144), data, immediate=1000)
    for _ in range(1 if session.iser else 5):
        session.step()
    read = session.submit(blocks(READ, lba + 6143, 1), length=512, attribute=ORDERED)
    later = session.submit(blocks(WRITE, lba + 6143, 1), b"l" * 512, immediate=512)
    await_output(session)
    settle(session)
    yield
    assert session.wait(tag)[::2] == (GOOD, 0) and session.wait(read).data == data[-512:]
    assert session.wait(later).outcome == GOOD
    r2ts = [pdu.word(36) for pdu in session.data_pdus if pdu.header[0] == 0x31]
    assert r2ts == list(range(len(r2ts))) and session.read(lba, 6144) == data[:-512] + b"l" * 512


def writes_beyond_the_quota(server, carrier, lba):
    session, data = Session(server, carrier), [os.urandom(MIB) for _ in range(6)]
    tags = [session.submit(blocks(WRITE, lba + 2048 * i, 2048), data[i], immediate=4096 * (i % 2))
            for i in range(6)]
    settle(session)
    yield
    assert [session.wait(tag).outcome for tag in tags] == [GOOD] * 6
    assert Path("disk.img").read_bytes()[512 * lba:][:6 * MIB] == b"".join(data)


def unread_reads(server, carrier, lba):
    session, data = Session(server, carrier), os.urandom(3 * MIB)
    with open("disk.img", "r+b") as disk:
        os.pwrite(disk.fileno(), data, 512 * lba)
    tags = [session.submit(blocks(READ, lba, 6144), length=3 * MIB) for _ in range(5)]
    await_output(session)
    settle(session)
    yield
    assert all(session.wait(tag)[:3] == (GOOD, data, 0) for tag in tags)
    numbers = [pdu.word(36) for pdu in session.data_pdus if pdu.word(16) == tags[0]]
    assert numbers == list(range(len(numbers)))


def aborted_write(server, carrier, lba):
    """Over iSER, the abort has to wait for the answer to an RDMA Read."""
    session = Session(server, carrier)
    tag = session.submit(blocks(WRITE, lba, 8), b"x" * 4096)
    await_output(session)
    abort = session.manage(ABORT_TASK, tag) if session.iser else None
    settle(session)
    yield
    assert session.wait(abort or session.manage(ABORT_TASK, tag)).header[2] == 0
    assert session.read(lba, 8) == bytes(4096) and not session.replies


def logout_behind_a_write(server, carrier, lba):
    session = Session(server, carrier)
    session.submit(blocks(WRITE, lba, 8), b"x" * 4096)
    await_output(session)
    logout = session.send(LOGOUT) if session.iser else None
    settle(session)
    yield
    assert session.wait(logout or session.send(LOGOUT)).header[:3] == b"\x26\x80\0"
    assert Session(server).read(lba, 8) == bytes(4096)


def failed_write(server, carrier, lba):
    """Its data is out of order, which it is told only when its sequence ends."""
    session = Session(server, InitialR2T="No")
    tag = session.submit(blocks(WRITE, lba, 3), b"x" * 1536, final=0)
    first, second, last = withheld(session, lambda: session.data_out(tag, NO_TAG, 0, 1536, 512))
    session.wire.send(*second)
    settle(session)
    yield
    session.wire.send(*last)
    assert session.wait(tag).outcome == check(0x0B4B00) and session.read(lba, 3) == bytes(1536)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_commands_go_on_from_where_they_were(serve, upgrade, carrier):
    server = serve("--size", "36M", "disk.img")
    scenes = (long_write, writes_beyond_the_quota, unread_reads, aborted_write,
              logout_behind_a_write, failed_write)
    play([scene(server, carrier, 12288 * i) for i, scene in enumerate(scenes)], upgrade, server)


def attentions_and_settings(server):
    first, second = Session(server), Session(server, "iser")
    page = bytearray(first.ok(b"\x1a\x08\x0a\0\xff", length=255)[4:])
    page[2] |= 4
    page[4] |= 8
    first.ok(*select(bytes(page)))
    fresh = Session(server, login=False)
    fresh.finish_login(**fresh.names)
    yield
    reply = first.execute(blocks(WRITE, 0, 1), bytes(512))
    assert (reply.outcome, reply.sense[0]) == (check(0x072702), 0x72)
    assert [second.outcome(TEST_UNIT_READY) for _ in range(2)] == [check(0x062A01), GOOD]
    assert [fresh.outcome(TEST_UNIT_READY) for _ in range(2)] == [check(0x062900), GOOD]


def reservation_lock_and_copy_result(server, target):
    holder, other = Session(server, target=target), Session(server, target=target)
    holder.ok(*copy([designators(holder)[3]], (0, 0, 2, 0, 8)))
    holder.ok(PREVENT)
    holder.ok(RESERVE_6)
    yield
    assert other.outcome(TEST_UNIT_READY) == CONFLICT and holder.outcome(EJECT) == PREVENTED
    assert holder.ok(COPY_STATUS, length=12) == struct.pack(">IBHBI", 8, 1, 1, 0, 1024)


def write_from_before_a_reset(server, target):
    writer, other = Session(server, target=target), Session(server, target=target)
    tag = writer.submit(blocks(WRITE, 0, 1), b"x" * 512)
    await_output(writer)
    assert other.managed(UNIT_RESET) == 0
    yield
    assert writer.wait(tag).outcome == TASK_ABORTED and writer.outcome(TEST_UNIT_READY) == WAS_RESET
    assert writer.read(0, 1) == bytes(512)


def writes_that_split_atomic_ones(server, target):
    """One is overlapped before the upgrade, and the other after it."""
    slow, quick = Session(server, target=target), Session(server, target=target)
    tags = [slow.submit(blocks(WRITE, lba, 2050), bytes(1025 * KIB)) for lba in (0, 4096)]
    settle(slow)
    quick.ok(blocks(WRITE_ATOMIC, 2047, 2), bytes(1024))
    yield
    quick.ok(blocks(WRITE_ATOMIC, 4096 + 2047, 2), bytes(1024))
    assert [slow.wait(tag).outcome for tag in tags] == [check(0x0B0023)] * 2


def protected_write(server, target):
    session, data = Session(server, target=target), tagged(5)
    tag = session.submit(blocks(WRITE, 5, 3, 0x20), data, immediate=100)
    await_output(session)
    yield
    assert session.wait(tag)[::2] == (GOOD, 0)
    assert session.ok(blocks(READ, 5, 3, 0x20), length=len(data)) == data


def log_in(server, **who):
    """Returns a new session and its TSIH."""
    session = Session(server, login=False, **who)
    return session, session.login(**session.names).word(12) & 0xFFFF


def session_identity(server, target):
    old, tsih = log_in(server, target=target)
    yield
    assert log_in(server, target=target, isid=old.isid)[1] == tsih + 1
    old.ends()


def test_what_a_nexus_and_a_lun_hold_stays(serve, upgrade):
    scenes = {reservation_lock_and_copy_result: {"removable": True}, write_from_before_a_reset: {},
              writes_that_split_atomic_ones: {}, protected_write: {"protection": 1},
              session_identity: {}}
    config = write({"name": "first", "source": "mem:1M", "target": IQN},
                   *({"name": f"v{i}", "source": "mem:4M", "target": f"{IQN}{i}", **settings}
                     for i, settings in enumerate(scenes.values())))
    server = serve("--config", config, nqn=None)
    play([attentions_and_settings(server),
          *(scene(server, f"{IQN}{i}") for i, scene in enumerate(scenes))], upgrade, server)


def login_amid_chap(server, carrier, right):
    session, keys = challenged(server, carrier, 7, secret="secret-of-alice" if right else "a guess")
    yield
    assert session.login(TO_OPERATIONAL, **keys).login_status == (0 if right else 0x201)
    if right:
        session.finish_login()
        assert [session.outcome(*PULL) for _ in range(2)] == [check(0x062900), GOOD]


def proven_account(server, carrier):
    """It opens the other target to a copy."""
    session, keys = challenged(server, carrier, 5, secret="secret-of-alice")
    session.login(TO_OPERATIONAL, **keys)
    session.finish_login()
    yield
    assert [session.outcome(*PULL) for _ in range(2)] == [check(0x062900), GOOD]


def login_without_proof(server, carrier):
    session = Session(server, carrier, login=False)
    assert session.login(0, **session.names).login_status == 0
    yield
    assert session.login(TO_OPERATIONAL).login_status == 0x201


def discovery_amid_texts(server, carrier):
    """One session has sent half of its request, and the other has had a part of the answer."""
    asking, told = (Session(server, carrier, target=None, MaxRecvDataSegmentLength=512)
                    for _ in range(2))
    request = text(SendTargets="All")
    asking.wait(asking.send(TEXT, CONTINUE, request[:5]))
    started = told.wait(told.send(TEXT, data=request))
    assert not started.header[1] & FINAL
    yield
    for session, reply in ((asking, asking.wait(asking.send(TEXT, data=request[5:], word=0))),
                           (told, started)):
        pairs = reply.pairs
        while not reply.header[1] & FINAL:
            reply = session.wait(session.send(TEXT, word=reply.word(20)))
            pairs += reply.pairs
        assert len(reply.data) <= 512 and [key for key, _ in pairs].count("TargetName") == 12


def test_logins_and_discovery_go_on(serve, upgrade):
    alice = account("alice", "secret-of-alice")
    more = [{"name": f"v{i}", "source": "null:1M"} for i in range(10)]
    server = serve("--config", configure(alice, alice, more=more, protocols=CARRIERS), nqn=None)
    play([scene for carrier in CARRIERS for scene in (
        login_amid_chap(server, carrier, True), login_amid_chap(server, carrier, False),
        proven_account(server, carrier), login_without_proof(server, carrier),
        discovery_amid_texts(server, carrier))], upgrade, server)


def test_a_format_and_a_copy_stop_between_their_steps(serve, upgrade):
    """At one request a second they cannot end by themselves, though a pause lifts that limit."""
    def disks(**limit):
        return write(*({**member(name), "size": size, **limit}
                       for name, size in (("a", "16G"), ("b", "1M"))))

    server = serve("--config", disks(), nqn=None)
    session, other, data, last = Session(server), Session(server), os.urandom(512), 32 * MIB - 1
    session.outcome(TEST_UNIT_READY, lun=1)
    assert session.write(last, data) == session.write(0, data, lun=1) == GOOD
    server.ctl("apply", disks(**{"iops-limit": 1}))
    name = designators(session, lun=1)[3]
    reader = peer.Host(server).io  # Zeroing costs nothing, but waits in line behind these reads.
    for _ in range(100):
        reader.submit(peer.blocks(peer.READ, 0, 1), length=512)
    await_taken(reader.socket)
    tags = [session.submit(FORMAT_UNIT)]
    cdb, steps = copy([name], *((0, 0, 1, lba, lba + 1) for lba in range(64)))
    tags += [session.submit(cdb, steps, lun=1, immediate=len(steps))]
    session.ping()
    assert other.outcome(TEST_UNIT_READY) == FORMATTING
    upgrade(server)
    status = session.ok(COPY_STATUS, length=12, lun=1)
    assert status[4] == 0 and status[6] > 1
    server.ctl("apply", disks())
    assert [session.wait(tag).outcome for tag in tags] == [GOOD] * 2
    assert session.ok(COPY_STATUS, length=12, lun=1) == struct.pack(">IBHBI", 8, 1, 64, 0, 32 * KIB)
    assert session.read(0, 65, lun=1) == data * 65 and other.read(last, 1) == bytes(512)


def test_a_host_that_reads_nothing_costs_little_memory(serve):
    server = serve("null:1G")
    session = Session(server)
    for _ in range(128):
        session.wire.send(session.header(COMMAND, FINAL | 0x41, word=32 * MIB,
                                         rest=blocks(READ, 0, 65536)), b"")
    settle(session)
    upgrade_twice(server)
    status = Path(f"/proc/{server.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s+(\d+)", status)[1]) < 128 * KIB


def test_a_command_that_outlasts_the_pause_is_named(serve):
    """Its rate limit keeps its second write from the storage until hosts are paused."""
    server = serve("--config", write(member("a", size="8M", **{"bandwidth-limit": 1})), nqn=None,
                   faults={"FAULT_CLOCK": "4", "FAULT_FILES": "*/a.img"})
    session = Session(server)
    tag = session.submit(blocks(WRITE_SAME, 0, 16 * KIB), b"x" * 512, immediate=512)
    session.ping()
    server.stall("write")
    said = ferry("ctl", "upgrade", status=1).stderr
    assert "still serving: a WRITE SAME command of 127.0.0.1 has not finished" in said
    server.release()
    server.ctl("apply", write(member("a", size="8M")))
    assert session.wait(tag).outcome == GOOD


def under_load(server, one_round):
    """Repeats a round of verified I/O while upgrades fail and succeed in turns."""
    def upgrades():
        for _ in range(20 if SOAK else 1):
            server.fail_upgrade()
            assert not server.upgrade()["reconnecting"]

    one_round(0)
    with ThreadPoolExecutor() as pool:
        upgrading = pool.submit(upgrades)
        for number in itertools.takewhile(lambda _: not upgrading.done(), itertools.count(1)):
            one_round(number)
        upgrading.result()


def test_qemu_keeps_its_session_and_its_data(serve):
    server = serve("--size", "16M", "disk.img")
    sizes = [4 * KIB, 64 * KIB, 300 * KIB, 2 * MIB] * 2

    def ask(command):
        """qemu-io takes a line only after its prompt, and prints nothing else unless it fails."""
        assert qemu.stdout.read(len("qemu-io> ")) == "qemu-io> "
        print(command, file=qemu.stdin, flush=True)

    def one_round(number):
        for verb in "write", "read":
            for i, size in enumerate(sizes):
                ask(f"aio_{verb} -q -P {(number + i) % 256} {2 * i}M {size}")
            ask("aio_flush")

    with subprocess.Popen(["timeout", str(PATIENCE_S), "qemu-io", "-f", "raw", server.url("iscsi")],
                          text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT) as qemu:
        under_load(server, one_round)
        ask("quit")
    assert qemu.returncode == 0 and log_in(server)[1] == 2


@pytest.mark.parametrize("carrier", CARRIERS)
def test_soak_our_initiator_copies_and_verifies(serve, carrier):
    server = serve("--size", "32M", "disk.img")

    def one_round(number):
        Path("source").write_bytes(os.urandom(32 * MIB))
        ferry("copy", "--verify", "--yes", "--reconnect", 0, "source", server.url(carrier))
        assert Path("disk.img").read_bytes() == Path("source").read_bytes()

    under_load(server, one_round)
