"""Either server is killed, stopped or crashed at each step of an upgrade, while a host writes."""
import itertools
import os
import signal
import struct
import threading
from collections import deque
from pathlib import Path

import pytest

from disks import BLOCK, attach, stored
from harness import PATIENCE_S, SOAK, await_end, await_true
from peer import Closed
from upgrades import MESSAGES, Upgrade, is_locked

PLACES, DEPTH, BLOCKS = 32, 8, 16  # A write of that many blocks waits to be asked for its data.


def stamp(number):
    return struct.pack("<Q", number) * (BLOCKS * BLOCK // 8)


class Writer(threading.Thread):
    """Write number N goes to place N % PLACES. It never reconnects."""

    def __init__(self, server):
        super().__init__()
        self.disk = attach(server, "tcp")
        self.sent = self.acknowledged = 0
        self.is_ending, self.failure = False, None
        self.start()
        await_true(lambda: self.acknowledged > PLACES)

    def run(self):
        tags = deque()
        try:
            while tags or not self.is_ending:
                while len(tags) < DEPTH and not self.is_ending:
                    self.sent += 1
                    tags.append(self.disk.start_write(self.sent % PLACES * BLOCKS,
                                                      stamp(self.sent)))
                assert self.disk.wait(tags.popleft()).status == 0
                self.acknowledged += 1
                last = self.acknowledged
                assert last % 5 or self.disk.read(last % PLACES * BLOCKS, BLOCKS) == stamp(last)
        except Exception as failure:
            self.failure = failure

    def await_progress(self):
        goal = self.acknowledged + PLACES
        await_true(lambda: self.acknowledged > goal or self.failure)
        assert not self.failure

    def check(self, read):
        """Each block has the last write that was acknowledged, or one that was sent later."""
        self.is_ending = True
        self.join()
        for number in range(self.acknowledged - PLACES + 1, self.acknowledged + 1):
            allowed = {stamp(each)[:BLOCK] for each in range(number, self.sent + 1, PLACES)}
            data = read(number % PLACES * BLOCKS, BLOCKS)
            assert {data[at:at + BLOCK] for at in range(0, len(data), BLOCK)} <= allowed, number


@pytest.fixture
def start(serve):
    """A server that has had an upgrade has a keeper. Until then it is its own."""
    writers = []

    def start_both(has_keeper):
        server = serve("--size", "1M", "disk.img")
        if has_keeper:
            server.upgrade()
        writers.append(Writer(server))
        return server, writers[-1]

    yield start_both
    for writer in writers:
        writer.is_ending = True


def assert_goes_on(server, writer):
    writer.await_progress()
    writer.check(writer.disk.read)
    assert not writer.failure and is_locked() and server.listed()


def assert_restarts(serve, server, writer, upgrade, status):
    """Both servers have ended, as one would have."""
    assert server.process.wait(PATIENCE_S) == status
    for pid in upgrade.pids.values():
        await_end(pid)
    upgrade.hang_up()
    # A new server that has taken over may answer before the keeper's end takes it along.
    if upgrade.document["step"] != "serving" or upgrade.ctl.wait(PATIENCE_S):
        upgrade.fail()
    writer.join()
    assert isinstance(writer.failure, (Closed, ConnectionError))
    writer.check(lambda lba, count: stored("disk.img", lba, count))
    server.stop()
    await_true(lambda: not is_locked())
    writer.check(attach(serve("disk.img", after=server), "tcp").read)


def cases(quick, *choices):
    """The soak has every combination."""
    return list(itertools.product(*choices)) if SOAK else quick


BOTH, ENDS = [False, True], [signal.SIGKILL, signal.SIGABRT]


@pytest.mark.parametrize("step, number, has_keeper", cases(
    [("offer", signal.SIGKILL, False), ("ready", signal.SIGABRT, False),
     ("state", signal.SIGKILL, True)], MESSAGES[:3], ENDS, BOTH))
def test_soak_the_old_server_goes_on_if_the_new_one_ends(start, step, number, has_keeper):
    server, writer = start(has_keeper)
    upgrade = Upgrade(server, step)
    if step == "ready":
        upgrade.strike("new", number)
        upgrade.deliver()
        upgrade.take()
    else:
        upgrade.deliver_half()
        upgrade.strike("new", number)
    upgrade.hang_up()
    assert f"has ended by a signal ({signal.strsignal(number)})" in upgrade.fail()
    writer.await_progress()
    server.upgrade()
    assert_goes_on(server, writer)


@pytest.mark.parametrize("number, is_heard, has_keeper", cases(
    [(signal.SIGKILL, False, True), (signal.SIGKILL, True, False)], ENDS, BOTH, BOTH))
def test_soak_the_old_server_ends_if_the_new_one_wrote(serve, start, number, is_heard, has_keeper):
    server, writer = start(has_keeper)
    upgrade = Upgrade(server, "serving")
    writer.await_progress()
    upgrade.strike("new", number)
    if is_heard:
        upgrade.deliver()
    upgrade.hang_up()
    assert_restarts(serve, server, writer, upgrade, -number if is_heard else 1)


@pytest.mark.parametrize("step, number, victim", cases(
    [("offer", signal.SIGKILL, "old"), ("ready", signal.SIGABRT, "first"),
     ("state", signal.SIGKILL, "keeper"), ("serving", signal.SIGKILL, "first")],
    MESSAGES, ENDS, ["first", "old", "keeper"]))
def test_soak_ending_the_old_server_or_the_keeper_ends_all(serve, start, step, number, victim):
    server, writer = start(victim != "first")
    upgrade = Upgrade(server, step)
    upgrade.strike("keeper" if victim == "keeper" else "old", number)
    upgrade.hang_up()
    assert_restarts(serve, server, writer, upgrade, -number)


@pytest.mark.parametrize("step, victim, has_keeper", cases(
    [("state", "old", False), ("ready", "new", True)], MESSAGES, ["old", "new"], BOTH))
def test_soak_a_short_hang_only_delays_the_upgrade(start, step, victim, has_keeper):
    server, writer = start(has_keeper)
    upgrade = Upgrade(server, step)
    upgrade.strike(victim, signal.SIGSTOP)
    if (step, victim) == ("state", "old"):  # The new server needs nothing more from it.
        upgrade.relay_from(step)
        writer.await_progress()
        upgrade.strike(victim, signal.SIGCONT)
    else:
        if victim == "new" and step in ("offer", "ready"):
            writer.await_progress()
        upgrade.strike(victim, signal.SIGCONT)
        upgrade.relay_from(step)
    upgrade.succeed()
    assert_goes_on(server, writer)


def test_a_new_server_that_wakes_too_late_cannot_take_over(start):
    """The old server can kill only the wrapper here, so the baton alone keeps the new one out."""
    server, writer = start(True)
    Path("detach").touch()
    upgrade = Upgrade(server, "state")
    upgrade.old.close()
    writer.await_progress()
    upgrade.deliver()
    assert "the old server has gone on by itself" in upgrade.take()["error"]
    assert "has hung up" in upgrade.fail()
    assert_goes_on(server, writer)


@pytest.mark.parametrize("victim", ["keeper", "old"])
def test_a_stop_during_the_pause_reaches_the_new_server(start, victim):
    server, writer = start(True)
    upgrade = Upgrade(server, "state")
    os.kill(upgrade.pids[victim], signal.SIGTERM)
    upgrade.relay_from("state")
    upgrade.succeed()
    assert server.stop(0) == 0
    writer.check(lambda lba, count: stored("disk.img", lba, count))


if SOAK:
    @pytest.mark.parametrize("step", MESSAGES[:3])
    def test_soak_the_old_server_gives_up_on_a_new_one_that_hangs(start, step):
        server, writer = start(False)
        upgrade = Upgrade(server, step)
        upgrade.strike("new", signal.SIGSTOP)
        upgrade.deliver()
        upgrade.ctl.wait(60 + PATIENCE_S)
        assert "has not answered within" in upgrade.fail()
        assert_goes_on(server, writer)

    def test_soak_a_new_server_that_hangs_with_the_baton_is_left_to_go_on(start):
        server, writer = start(False)
        upgrade = Upgrade(server, "serving")
        upgrade.strike("new", signal.SIGSTOP)
        assert upgrade.old.recv(1) == b""
        upgrade.strike("new", signal.SIGCONT)
        upgrade.succeed()
        assert_goes_on(server, writer)
