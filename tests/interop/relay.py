#!/usr/bin/python3
"""A program for `ctl upgrade`: ferry, behind a relay that keeps it on standby.

The relay makes the file "ready" when ferry has said so, and passes that on once there is a file
"go". If that says "fail", it hangs up when the old server has paused its hosts and sends its state.
"""
import os
import select
import socket
import sys
import time
from pathlib import Path

UPGRADE_FD = 3
PATIENCE_S = 60


def await_verdict():
    Path("ready").touch()
    deadline = time.monotonic() + PATIENCE_S
    while not Path("go").exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    return Path("go").read_text()


def relay(old, new):
    verdict = None
    while True:
        source = select.select([old, new], [], [])[0][0]
        data, fds, _, _ = socket.recv_fds(source, 1 << 20, 253)
        if not data or (source is old and verdict == "fail"):
            return
        if source is new and verdict is None:
            verdict = await_verdict()
        sink = new if source is old else old
        if fds:
            sink.sendall(data[:-1])
            socket.send_fds(sink, [data[-1:]], fds)
        else:
            sink.sendall(data)
        for fd in fds:
            os.close(fd)


if __name__ == "__main__":
    near, far = socket.socketpair()
    if os.fork():
        program = os.readlink(f"/proc/{os.getppid()}/exe")
        os.dup2(far.fileno(), UPGRADE_FD)
        os.execv(program, [program, *sys.argv[1:]])
    far.close()
    relay(socket.socket(fileno=UPGRADE_FD), near)
