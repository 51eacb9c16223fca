"""Either server is killed, stopped or crashed at each message of an upgrade, while a host writes.

The new program is a wrapper, which puts the test between the two servers.
"""
import contextlib
import fcntl
import itertools
import json
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

import pytest

from disks import BLOCK, attach, stored
from harness import FERRY, PATIENCE_S, SOAK, await_end, await_true
from peer import Closed

MESSAGES = ["offer", "ready", "state", "serving"]
HEADER = struct.Struct("<8sIIQ")
PLACES, DEPTH, BLOCKS = 32, 8, 16  # A write of that many blocks waits to be asked for its data.

WRAPPER = f"""#!{sys.executable} -IS
import os, socket, sys
if os.path.exists("detach") and os.fork():
    os.close(3)
    os.wait()
    sys.exit()
near, far = socket.socketpair()
with socket.socket(socket.AF_UNIX) as test:
    test.connect("relay")
    socket.send_fds(test, [b"%d" % os.getpid()], [3, far.fileno()])
os.dup2(near.fileno(), 3)
os.execv("{FERRY}", sys.argv)
"""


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


def is_locked():
    with open("disk.img", "r+b") as file:
        wanted = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
        return struct.unpack_from("h", fcntl.fcntl(file, fcntl.F_OFD_GETLK, wanted))[0] != \
            fcntl.F_UNLCK


class Upgrade:
    """It has got as far as the message `step`, which is held back from its receiver."""

    def __init__(self, server, step):
        self.server, self.fds, self.sent = server, [], 0
        self.pids = {"keeper": server.process.pid, "old": server.pid}
        Path("wrapper").write_text(WRAPPER)
        Path("wrapper").chmod(0o755)
        with socket.create_server("relay", family=socket.AF_UNIX) as door:
            door.settimeout(PATIENCE_S)
            self.ctl = subprocess.Popen([FERRY, "ctl", "upgrade", "--json", "--program", "wrapper"],
                                        stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            with door.accept()[0] as wrapper:
                pid, ends, _, _ = socket.recv_fds(wrapper, 16, 2)
        self.pids["new"] = int(pid)
        self.old, self.new = (socket.socket(fileno=end) for end in ends)
        self.turns = itertools.cycle([(self.old, self.new), (self.new, self.old)])
        for _ in range(MESSAGES.index(step)):
            self.take()
            self.deliver()
        assert self.take()["step"] == step and is_locked()

    def take(self):
        sender, self.receiver = next(self.turns)
        header = sender.recv(HEADER.size, socket.MSG_WAITALL)
        _, text_bytes, fd_count, data_bytes = HEADER.unpack(header)
        self.held = header + sender.recv(text_bytes + data_bytes, socket.MSG_WAITALL)
        self.fds = socket.recv_fds(sender, 1, fd_count)[1] if fd_count else []
        return json.loads(self.held[HEADER.size:HEADER.size + text_bytes])

    def deliver_half(self):
        half = len(self.held) // 2
        self.receiver.sendall(self.held[:half])
        self.held = self.held[half:]

    def deliver(self):
        with contextlib.suppress(ConnectionError):
            self.receiver.sendall(self.held)
            if self.fds:
                socket.send_fds(self.receiver, [b"\0"], self.fds)
        self.drop()

    def drop(self):
        while self.fds:
            os.close(self.fds.pop())

    def strike(self, victim, number):
        pid = self.pids[victim]
        resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
        os.kill(pid, number)
        if number == signal.SIGSTOP:
            await_true(lambda: all("\tT " in each.read_text()
                                   for each in Path(f"/proc/{pid}/task").glob("*/status")))
        elif number != signal.SIGCONT:
            await_end(pid)

    def relay_from(self, step):
        """Delivers that message, which is the one held, and all that follow it."""
        self.deliver()
        for _ in MESSAGES[MESSAGES.index(step) + 1:]:
            self.take()
            self.deliver()

    def hang_up(self):
        self.drop()
        self.old.close()
        self.new.close()

    def succeed(self):
        assert self.old.recv(1) == b""
        self.hang_up()
        said, complaint = self.ctl.communicate(timeout=PATIENCE_S)
        assert self.ctl.returncode == 0, complaint
        self.server.pid = json.loads(said)["pid"]
        assert self.server.pid == self.pids["new"]

    def fail(self):
        """Returns the cause."""
        complaint = self.ctl.communicate(timeout=PATIENCE_S)[1]
        self.hang_up()
        assert self.ctl.returncode == 1, complaint
        await_end(self.pids["new"])
        return complaint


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
