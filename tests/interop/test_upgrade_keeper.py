"""Whoever started the server sees one process through its upgrades, and they leave nothing over."""
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from disks import assert_served, attach
from harness import (BUILD, FERRY, PATIENCE_S, SOAK, await_end, await_true, needs_root, refusal,
                     run)
from test_config import write

AS_A_SERVICE = ["sh", "-c", 'SYSTEMD_EXEC_PID=$$ exec "$@"', "-"]


def listing(pid, folder):
    return os.listdir(f"/proc/{pid}/{folder}")


def children(pid):
    return [int(word) for word in run("ps", "-o", "pid=", "--ppid", pid).stdout.split()]


def await_taken_signals(pid):
    await_true(lambda: re.search(r"ShdPnd:\s0+\n", Path(f"/proc/{pid}/status").read_text()))


def test_the_first_process_keeps_nothing_and_passes_on_signals(serve):
    server = serve("--config", write({"source": "mem:1M"}), nqn=None)
    keeper = server.process.pid
    for _ in range(2):
        server.upgrade()
        await_true(lambda: children(keeper) == [server.pid])
    assert len(listing(keeper, "task")) == 1 and len(listing(keeper, "fd")) == 5
    assert "memfd" not in Path(f"/proc/{keeper}/maps").read_text()
    assert Path(f"/proc/{keeper}/comm").read_text() == "ferry\n"
    write({"source": "mem:1M"}, {"source": "null:1M"})
    server.process.send_signal(signal.SIGHUP)
    await_true(lambda: "null" in server.listed())
    assert server.stop(signal.SIGINT) == 0


def test_a_wrapper_runs_once_and_a_killed_server_is_seen_as_such(serve):
    server = serve("mem:1M")
    Path("wrapper").write_text(f'#!/bin/sh\necho run >>runs\nexec {FERRY} "$@"\n')
    Path("wrapper").chmod(0o755)
    server.upgrade("--program", "wrapper")
    assert Path(f"/proc/{server.process.pid}/comm").read_text() != "wrapper\n"
    os.kill(server.pid, signal.SIGKILL)
    assert server.stop(0) == -signal.SIGKILL and Path("runs").read_text() == "run\n"


def test_killing_the_keeper_kills_even_a_stopped_server_after_a_dry_run(serve):
    server = serve("mem:1M")
    server.upgrade()
    server.upgrade("--dry-run")
    os.kill(server.pid, signal.SIGSTOP)
    await_true(lambda: "\tT " in Path(f"/proc/{server.pid}/status").read_text())
    assert server.stop(signal.SIGKILL) == -signal.SIGKILL


@pytest.mark.parametrize("receivers, status", [
    (["keeper", "server"], 0), (["server", "keeper"], 0),
    (["keeper", "keeper"], -signal.SIGINT), (["server", "server"], -signal.SIGINT)], ids=str)
def test_a_signal_to_both_counts_once_and_a_second_skips_the_flush(serve, receivers, status):
    server = serve("--size", "1M", "disk.img", faults={})
    server.upgrade()
    assert attach(server, "tcp").write(0, bytes(512)) == 0
    server.stall("sync")
    first, second = ({"keeper": server.process.pid, "server": server.pid}[who] for who in receivers)
    os.kill(first, signal.SIGINT)
    server.await_stall()
    os.kill(second, signal.SIGINT)
    if status:
        server.process.wait(PATIENCE_S)
    else:
        await_taken_signals(second)
    assert server.stop(0) == status


@needs_root
def test_the_first_process_of_a_container(serve):
    server = serve("mem:1M", program=BUILD / "ferry",
                   prefix=["unshare", "--pid", "--mount-proc", "--kill-child"])
    (keeper,) = children(server.process.pid)
    for _ in range(2):
        server.ctl("upgrade")
    await_true(lambda: len(children(keeper)) == 1)
    os.kill(children(keeper)[0], signal.SIGKILL)
    assert server.stop(0) == 128 + signal.SIGKILL


def test_systemd_has_heard_of_the_new_main_process_before_the_old_one_exits(serve, monkeypatch,
                                                                            keep):
    manager = keep(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind("")
    manager.settimeout(PATIENCE_S)
    monkeypatch.setenv("NOTIFY_SOCKET", "@" + manager.getsockname()[1:].decode())
    server = serve("mem:1M", prefix=AS_A_SERVICE)
    assert manager.recv(99) == b"READY=1"
    try:
        for _ in range(2):
            with subprocess.Popen([FERRY, "ctl", "upgrade"], stdout=subprocess.DEVNULL) as ctl:
                old = server.pid
                server.pid = int(re.match(rb"MAINPID=(\d+)\n", manager.recv(99))[1])
                message, (barrier,), _, _ = socket.recv_fds(manager, 99, 1)
                assert message == b"BARRIER=1" and server.pid in children(os.getpid())
                os.close(barrier)
            assert ctl.returncode == 0
            await_end(old)
    finally:
        os.kill(server.pid, signal.SIGTERM)
    assert manager.recv(99) == b"STOPPING=1" and server.stop(0) == 0
    assert os.waitpid(server.pid, 0)[1] == 0


def test_the_keeper_of_version_1_speaks_these_words(keep):
    """The test stands in for the servers, which may be of any later version."""
    ours, keepers = (keep(end) for end in socket.socketpair(type=socket.SOCK_SEQPACKET))
    ours.settimeout(PATIENCE_S)
    lifeline, held = (keep(open(end, "rb", buffering=0)) for end in os.pipe())
    start = f"""exec 9<&0; (read _ <&9) & first=$!
        (read _ <&9; exit 7) & echo $!
        kill $first; exec {FERRY} keeper {keepers.fileno()} {held.fileno()} $1"""
    ours.send(b"something new")
    with subprocess.Popen(["bash", "-c", start, "-", str(os.getpid())], stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE,
                          pass_fds=[keepers.fileno(), held.fileno()]) as keeper:
        ours.send(b"follow %d" % int(keeper.stdout.readline()))
        await_true(lambda: "sigtimedwait" in Path(f"/proc/{keeper.pid}/wchan").read_text())
        for number, word in (signal.SIGHUP, b"reload"), (signal.SIGTERM, b"stop"):
            keeper.send_signal(number)
            assert ours.recv(99) == word
    assert keeper.returncode == 7


def test_only_a_server_can_start_a_keeper():
    assert "is no command" in refusal("keeper", 50, 51, 1, status=2)


def footprint(server):
    """Its descriptors by kind, and its own memory in KiB."""
    kinds = (re.sub(r"\d+", "", os.path.realpath(f"/proc/{server.pid}/fd/{fd}"))
             for fd in listing(server.pid, "fd"))
    status = Path(f"/proc/{server.pid}/status").read_text()
    return sorted(kinds), int(re.search(r"RssAnon:\s*(\d+)", status)[1])


def check_that_nothing_is_left_over(serve, upgrades):
    server = serve("--size", "1M", "disk.img", program=BUILD / "ferry")
    server.ctl("add", "mem:1M")
    server.ctl("snapshot", "disk@a")
    disks = [attach(server, way, number=number)
             for number, way in enumerate(["tcp", "rdma", "iscsi", "iser", "rnbd"], 1)]
    for disk in disks:
        assert_served(disk)
    fresh, fresh_kib = footprint(server)
    for _ in range(upgrades):
        server.upgrade()
        for disk in disks:
            assert_served(disk)
    link = [re.sub(r"\d+", "", f"/proc/1/fd/{kind}:[1]") for kind in ("pipe", "socket")]
    await_true(lambda: len(listing(server.pid, "fd")) <= len(fresh) + len(link))
    kinds, kib = footprint(server)
    assert kinds == sorted(fresh + link) and kib < fresh_kib + 1024
    assert children(server.process.pid) == [server.pid]


def test_descriptors_and_memory_are_those_of_a_fresh_start(serve):
    check_that_nothing_is_left_over(serve, 3)


if SOAK:
    def test_soak_of_100_upgrades(serve):
        check_that_nothing_is_left_over(serve, 100)
