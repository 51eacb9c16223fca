"""A log that nobody takes holds up neither hosts nor ctl, and says what it has dropped."""
import contextlib
import os
import re
import socket
from pathlib import Path

import pytest

from harness import PATIENCE_S, await_true, needs_root
from peer import Host
from test_control import ask
from test_stuck_changes import frozen, mount  # noqa: F401
from test_watching import scrape

NAME = "v" * 64
CLEAR = b'{"command": "clear-reservations", "name": "%s"}' % NAME.encode()
CLEARED = f"ferry: cleared the reservations of {NAME}\n"
LINES = 6000  # More than the server queues.
GAP = r"ferry: dropped (\d+) lines of this log, because standard error did not take them\n"


@pytest.fixture
def serve_logging_to(serve):
    def start(target):
        """Its standard error is this path, or else this file, passed as standard input."""
        saved = os.dup(0)
        if not isinstance(target, str):
            os.dup2(target.fileno(), 0)
        try:
            redirect = f"2>{target}" if isinstance(target, str) else "2>&0"
            return serve("--metrics", "127.0.0.1:0", f"{NAME}=mem:1M",
                         prefix=["sh", "-c", f'exec "$@" {redirect}', "-"])
        finally:
            os.dup2(saved, 0)
            os.close(saved)

    return start


@pytest.fixture(params=["pipe", "socket"])
def channel(request):
    """A pipe, or a socket such as the journal's: its reading end and its writing end."""
    reading, writing = os.pipe() if request.param == "pipe" else (
        end.detach() for end in socket.socketpair())
    with open(reading, encoding="utf-8") as reader, open(writing, "wb") as writer:
        yield reader, writer


def fill(writer):
    descriptor = writer.fileno()
    os.set_blocking(descriptor, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(descriptor, b"\n" * 4096)
    os.set_blocking(descriptor, True)


def log_lines(count):
    for done in range(0, count, 50):
        assert all(reply["ok"] for reply in ask(*[CLEAR] * min(50, count - done)))


def dropped_lines(server):
    return int(re.search(r"\nferry_log_lines_dropped_total (\d+)\n", scrape(server))[1])


def check_that_a_loop_logs_and_goes_on(server):
    host = Host(server)
    with socket.create_connection(("127.0.0.1", server.iscsi_port), PATIENCE_S) as stranger:
        stranger.sendall(bytes(48))  # This is no login, so the loop logs it.
        with contextlib.suppress(ConnectionResetError):
            while stranger.recv(999):
                pass
    assert host.write(0, b"x" * 512) == 0


def test_lines_are_dropped_and_counted_while_nobody_reads(serve_logging_to, channel):
    reader, writer = channel
    server = serve_logging_to(writer)
    fill(writer)
    log_lines(LINES)
    check_that_a_loop_logs_and_goes_on(server)
    dropped = dropped_lines(server)
    assert dropped and os.get_blocking(writer.fileno()), "O_NONBLOCK is not set"
    kept = 0
    while not (gap := re.fullmatch(GAP, line := reader.readline())):
        kept += line == CLEARED
    assert int(gap[1]) == dropped and kept + dropped == LINES + 1
    server.ctl("remove", NAME)
    assert reader.readline() == f"ferry: removed {NAME}\n" and dropped_lines(server) == dropped


def test_a_stalled_log_does_not_prevent_an_exit(serve_logging_to, channel):
    server = serve_logging_to(channel[1])
    fill(channel[1])
    log_lines(1)
    assert server.stop() == 0


def test_queued_lines_are_written_before_an_exit(serve_logging_to, channel):
    reader, writer = channel
    server = serve_logging_to(writer)
    fill(writer)
    log_lines(2000)
    server.process.terminate()
    await_true(lambda: not Path("state/ferry/control").exists())
    writer.close()
    assert reader.read().count(CLEARED) == 2000
    server.process.wait(PATIENCE_S)


def test_lines_that_cannot_be_written_are_counted(serve_logging_to):
    server = serve_logging_to("/dev/full")
    before = dropped_lines(server)
    log_lines(3)
    await_true(lambda: dropped_lines(server) == before + 3)


@needs_root
def test_a_log_file_on_a_frozen_file_system(mount, serve_logging_to):  # noqa: F811
    server = serve_logging_to(f"{mount}/log")
    with frozen(mount):
        log_lines(3)
        check_that_a_loop_logs_and_goes_on(server)
    await_true(lambda: Path(f"{mount}/log").read_text().count(CLEARED) == 3)
