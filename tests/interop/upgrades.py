"""Puts a test between the two servers of an upgrade, with a wrapper as the new program."""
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
from pathlib import Path

from harness import FERRY, PATIENCE_S, await_end, await_true

MESSAGES = ["offer", "ready", "state", "serving"]
HEADER = struct.Struct("<8sIIQ")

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


def frame(document, data, fds):
    """A message up to its descriptors."""
    text = json.dumps(document).encode()
    return HEADER.pack(b"ferry-up", len(text), len(fds), len(data)) + text + data


def receive(sender):
    """Returns the document, the bytes and the descriptors, of which there is at most one batch."""
    header = sender.recv(HEADER.size, socket.MSG_WAITALL)
    _, text_bytes, fd_count, data_bytes = HEADER.unpack(header)
    body = sender.recv(text_bytes + data_bytes, socket.MSG_WAITALL)
    return (json.loads(body[:text_bytes]), body[text_bytes:],
            socket.recv_fds(sender, 1, fd_count)[1] if fd_count else [])


def is_locked():
    with open("disk.img", "r+b") as file:
        wanted = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
        return struct.unpack_from("h", fcntl.fcntl(file, fcntl.F_OFD_GETLK, wanted))[0] != \
            fcntl.F_UNLCK


class Upgrade:
    """It has got as far as the message `step`, which is held back from its receiver."""

    def __init__(self, server, step):
        self.server, self.fds = server, []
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
        self.document, self.data, self.fds = receive(sender)
        self.held = frame(self.document, self.data, self.fds)
        return self.document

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
