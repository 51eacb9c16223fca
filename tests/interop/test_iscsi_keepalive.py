"""The target pings a quiet initiator, and ends the session of a dead one."""
import select
import signal
import subprocess
from contextlib import closing, contextmanager

import pytest

from harness import PATIENCE_S, await_true
from iscsi_peer import CONFLICT, GOOD, NO_TAG, Session
from peer import Closed

RESERVE = b"\x16"
SILENT = "has not answered a ping"
HASTY = {"FAULT_CLOCK": "25"}


def test_a_dead_host_loses_its_reservation_and_a_quiet_one_keeps_it(serve):
    server = serve(*["mem:1M"] * 4, nqn=None, faults=HASTY)
    targets = [volume["iqn"] for volume in server.volumes]
    holders = [Session(server, carrier, target=target)
               for carrier, target in zip(["iscsi", "iser"] * 2, targets)]
    quiet, dead = holders[:2], holders[2:]
    for holder in holders:
        holder.ok(RESERVE)

    def reserve_each():
        for target in targets:
            with closing(Session(server, target=target)) as other:
                yield other.outcome(RESERVE)

    def dead_have_gone():
        for session in quiet:
            if select.select([session.wire.socket], [], [], 0)[0]:
                session.step()
        return server.log.count(SILENT) >= 2

    assert list(reserve_each()) == [CONFLICT] * 4
    await_true(dead_have_gone)
    for session in dead:
        ping = session.wire.read()
        assert (ping.header[:2], ping.word(16), ping.data) == (b"\x20\x80", NO_TAG, b"")
        assert ping.word(20) != NO_TAG and ping.word(24) == session.stat_sn
        with pytest.raises(Closed):
            session.wire.read()
    assert [session.write(0, bytes(512)) for session in quiet] == [GOOD] * 2
    await_true(lambda: list(reserve_each()) == [CONFLICT, CONFLICT, GOOD, GOOD])


@contextmanager
def qemu_that_wrote(server):
    with subprocess.Popen(["qemu-io", "-f", "raw", server.url("iscsi")], text=True,
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as qemu:
        try:
            print("write -P 7 0 4k", file=qemu.stdin, flush=True)
            assert "wrote 4096/4096" in qemu.stdout.readline()
            yield qemu
        finally:
            qemu.kill()


def test_qemu_answers_and_goes_on_after_it_has_been_stopped(serve):
    server = serve("mem:1M", faults=HASTY)
    with qemu_that_wrote(server) as running, qemu_that_wrote(server) as stopped:
        stopped.send_signal(signal.SIGSTOP)
        await_true(lambda: SILENT in server.log)
        stopped.send_signal(signal.SIGCONT)
        for qemu in (running, stopped):
            output = qemu.communicate("read -P 7 0 4k\n", PATIENCE_S)[0]
            assert "read 4096/4096" in output and "failed" not in output
    assert server.log.count(SILENT) == 1
