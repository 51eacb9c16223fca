"""ferry ctl upgrade: what the server as a whole carries over, refuses, and lets change."""
import json
import os
import shutil
import signal
import socket
import threading
import urllib.request
from pathlib import Path

import pytest

import iscsi_peer as scsi
from harness import FERRY, IQN, await_true, ferry, refusal, run
from peer import READ, WRITE, Host, TcpQueue, blocks
from test_config import member, write
from test_control import connect, send

DATA = b"upgrade!" * 64


def script(text):
    Path("program").write_text(f"#!/bin/sh\n{text}\n")
    os.chmod("program", 0o755)
    return ["--program", "program"]


def gated():
    """A ferry that starts once the FIFO `gate` has been opened for writing, and closed."""
    os.mkfifo("gate")
    return str(Path(script(f'cat gate; exec {FERRY} "$@"')[1]).resolve())


def reply(client):
    return json.loads(client.makefile("rb").readline())


def stored():
    return {path: path.read_bytes() for path in Path("state").rglob("*") if path.is_file()}


def test_the_default_program_is_the_one_that_is_installed_now(serve):
    os.symlink(FERRY, "installed")
    server = serve("--size", "1M", "disk.img", program="./installed")
    host, listed = Host(server), server.ctl("list")
    assert host.write(0, DATA) == 0
    shutil.copy(FERRY, "newer")
    os.remove("installed")
    os.symlink("newer", "installed")
    for _ in range(2):
        before = server.pid
        assert server.upgrade()["reconnecting"] == [] and server.pid != before
        assert os.readlink(f"/proc/{server.pid}/exe") == os.path.abspath("newer")
    assert host.read(0, 1) == DATA
    assert server.ctl("list")["volumes"][0]["urls"] == listed["volumes"][0]["urls"]
    assert "hosts waited" in ferry("ctl", "upgrade").stdout


def test_a_dry_run_tries_the_program_and_changes_nothing(serve):
    server = serve("--size", "1M", "disk.img")
    host, before = Host(server), stored()
    descriptors = server.descriptors()
    assert "every host stays connected" in ferry("ctl", "upgrade", "--dry-run").stdout
    assert "status 7" in refusal("ctl", "upgrade", "--dry-run", *script("exit 7"), status=1)
    assert host.write(0, DATA) == 0 and stored() == before
    await_true(lambda: server.descriptors() <= descriptors + 1)


def test_a_program_that_cannot_take_over_is_named(server):
    assert "cannot run /missing" in refusal("ctl", "upgrade", "--program", "/missing", status=1)
    assert "Segmentation" in refusal("ctl", "upgrade", *script("kill -SEGV $$"), status=1)
    assert "cannot talk" in refusal("ctl", "upgrade", *script("yes >&3"), status=1)
    assert "usage" in refusal("ctl", "list", "--program", "x", status=2)
    server.ctl("add", "more=mem:1M")


def test_a_server_that_is_too_old_is_to_be_restarted():
    os.makedirs("state/ferry")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("state/ferry/control")
        listener.listen()

        def answer_as_released():
            with listener.accept()[0] as client:
                client.recv(4096)
                client.sendall(json.dumps({
                    "ok": False, "invalid": True, "error": "a request is a JSON object on one "
                    'line, with a known "command"'}).encode() + b"\n")

        threading.Thread(target=answer_as_released).start()
        assert "too old" in refusal("ctl", "upgrade", status=3)


def test_settings_that_a_reload_refuses_change(serve):
    server = serve("--config", write(member("a"), protocols=["nvme-tcp"]), nqn=None)
    host, before = Host(server), stored()
    write(member("a"), member("b"), protocols=["nvme-tcp", "iscsi"], metrics="127.0.0.1:0")
    assert "ferry ctl upgrade" in refusal("ctl", "reload", status=2)
    server.upgrade("--dry-run")
    assert stored() == before
    assert "reload" in server.upgrade()["warnings"][0]
    assert IQN.encode() in Path("state/ferry/exports/a.json").read_bytes()
    listed = server.ctl("list")
    server.iscsi_port = listed["iscsi_port"]
    assert [volume["name"] for volume in listed["volumes"]] == ["a"]
    assert host.write(0, DATA) == 0 and scsi.Session(server).read(0, 1) == DATA
    assert [change["name"] for change in server.ctl("reload")["changes"]] == ["b"]
    assert "warnings" not in server.upgrade()
    with urllib.request.urlopen(f"http://127.0.0.1:{listed['metrics_port']}/metrics") as page:
        assert b'volume="b"' in page.read()


@pytest.mark.parametrize("change, cause", [
    ({"thredas": 2}, "thredas"), ({"state-dir": "/elsewhere"}, "state-dir"),
    ({"metrics": "192.0.2.1:9100"}, "cannot listen")])
def test_a_mistake_in_the_file_cancels_it(serve, change, cause):
    server = serve("--config", write(member("a")), nqn=None)
    host = Host(server)
    write(member("a"), **change)
    assert cause in refusal("ctl", "upgrade", status=1)
    assert host.write(0, DATA) == 0


def test_what_requests_have_changed_stays_and_a_waiting_volume_waits_on(serve):
    server = serve("--config", write(member("a"), {"source": "late.img"}), "gone=mem:1M", nqn=None)
    server.ctl("remove", "gone")
    server.ctl("add", "--iops-limit", "5000", "added=mem:1M")
    server.ctl("resize", "added", "2M")
    server.ctl("path", "a", "127.0.0.1", "standby")
    before = server.listed()
    server.upgrade()
    assert server.listed() == before and before["late"]["state"] == "waiting"
    Path("late.img").write_bytes(bytes(4096))
    await_true(lambda: server.listed()["late"]["state"] == "serving")


def test_requests_and_connections_that_come_meanwhile_are_served_by_the_new_server(server):
    upgrade = send(command="upgrade", program=gated())
    with open("gate", "w"):
        idle, half = connect(), connect()
        half.sendall(b'{"command": "li')
        change = send(command="add", volume={"name": "more", "source": "mem:1M"})
        silent = TcpQueue(server.port, greet=False)
        assert list(server.listed()) == ["disk"]
        server.process.send_signal(signal.SIGHUP)
    server.pid = reply(upgrade)["pid"]
    idle.sendall(b'{"command": "sessions"}\n')
    half.sendall(b'st"}\n')
    assert reply(change)["volume"]["name"] == "more"
    assert reply(idle)["sessions"] and reply(half)["volumes"]
    silent.send_pdu(0, bytes(120))
    assert silent.read_pdu()
    await_true(lambda: "reloaded" in server.log)


def test_a_change_that_has_waited_for_a_failed_upgrade_is_made(server):
    os.mkfifo("gate")
    upgrade = send(command="upgrade", program=os.path.abspath(script("cat gate")[1]))
    with open("gate", "w"):
        change = send(command="add", volume={"name": "more", "source": "mem:1M"})
        assert list(server.listed()) == ["disk"]
    assert not reply(upgrade)["ok"] and reply(change)["ok"]


def test_a_stop_does_not_wait_for_a_program_that_hangs(serve):
    server = serve("mem:1M")
    script("touch ran; exec sleep 99")
    upgrade = send(command="upgrade", program=os.path.abspath("program"))
    await_true(Path("ran").exists)
    assert server.stop() == 0 and "stopping" in reply(upgrade)["error"]


def test_a_stuck_volume_is_named_and_holds_up_no_other(serve):
    server = serve("--config", write(member("stuck"), member("well")), nqn=None,
                   faults={"FAULT_FILES": "*stuck.img"})
    host, other = Host(server), Host(server, hostid=b"o" * 16)
    server.stall("write")
    held = host.io.submit(blocks(WRITE, 0, 1), DATA, in_capsule=True)
    server.await_stall()
    assert "stuck: its storage has not finished" in refusal("ctl", "upgrade", status=1)
    assert other.write(0, DATA, nsid=2) == 0
    server.release()
    assert host.io.wait(held).status == 0
    server.upgrade()
    assert host.read(0, 1) == DATA


def test_commands_behind_a_rate_limit_do_not_hold_it_up(serve):
    server = serve("--iops-limit", 1, "mem:1M")
    host = Host(server)
    queued = [host.io.submit(blocks(READ, 0, 1), length=512) for _ in range(30)]
    server.upgrade()
    assert [host.io.wait(cid).status for cid in queued] == [0] * 30


def test_it_is_refused_while_a_temporary_snapshot_is_in_use(server):
    with send(command="snapshot", snapshots=["disk@backup"], temporary=True) as backup:
        assert reply(backup)["ok"]
        assert "temporary snapshot" in refusal("ctl", "upgrade", status=1)
    await_true(lambda: not server.ctl("snapshots")["snapshots"])
    server.upgrade()


def test_a_listener_is_never_closed(serve):
    server = serve("mem:1M")

    def listening():
        sockets = run("ss", "-Hltne", f"sport = {server.port}").stdout.split()
        return sorted(word for word in sockets if word.startswith("ino:"))

    before = listening()
    server.upgrade()
    assert listening() == before != []
    assert Host(server).flush() == 0
