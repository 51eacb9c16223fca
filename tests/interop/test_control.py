"""The control socket, and what hosts hear of path states and sizes."""
import json
import os
import socket
import struct

import pytest

import iscsi_peer as scsi
import rnbd_peer
from harness import MIB, PATIENCE_S, ferry_json, refusal
from peer import Host
from test_scsi import designators

LISTENERS = ["--listen", "127.0.0.1", "--listen", "127.0.0.2"]


def connect():
    client = socket.socket(socket.AF_UNIX)
    client.connect("state/ferry/control")
    client.settimeout(PATIENCE_S)
    return client


def send(**request):
    """Returns the socket on which the reply will come."""
    client = connect()
    client.sendall(json.dumps(request).encode() + b"\n")
    return client


def ask(*lines):
    with connect() as caller:
        caller.sendall(b"".join(line + b"\n" for line in lines))
        answers = caller.makefile("rb")
        return [json.loads(answers.readline()) for _ in lines]


def ana_state(host):
    groups, group, namespaces, state, nsid = struct.unpack("<8xH6xII8xB15xI", host.log(0x0C, 52))
    assert (groups, group, namespaces, nsid) == (1, 1, 1, 1)
    return state


@pytest.mark.parametrize("word, ana, alua, sense", [
    ("Non-Optimized\r", 2, 1, 0), ("standby", 3, 2, 0x02040B), ("inaccessible", 3, 3, 0x02040C)])
def test_a_path_state_shows_as_ana_and_alua_on_its_listener_alone(serve, word, ana, alua, sense):
    server = serve(*LISTENERS, "disk=mem:1M")
    hosts = [Host(server, host=address) for address in LISTENERS[1::2]]
    sessions = [scsi.Session(server, host=address) for address in LISTENERS[1::2]]
    event = hosts[1].await_events()
    server.ctl("path", "disk", "127.0.0.2", word)
    assert hosts[1].admin.wait(event).result == 0x0C0302
    assert [ana_state(host) for host in hosts] == [1, ana]
    assert [host.write(0, bytes(512)) for host in hosts] == [0, 0x302 if sense else 0]
    for group, session in enumerate(sessions, 1):
        assert session.outcome(scsi.TEST_UNIT_READY) == scsi.check(0x062A06)
        assert designators(session)[0x15] == struct.pack(">I", group)
        groups = session.ok(struct.pack(">BB4xI", 0xA3, 0x0A, 99), length=99)
        assert list(struct.iter_unpack(">BxH6xH", groups[4:])) == [(0, 1, 1), (alua, 2, 2)]
    assert [session.write(0, bytes(512)) for session in sessions] == [0, sense
                                                                      and scsi.check(sense)]
    server.ctl("path", "disk", "127.0.0.2", "optimized")
    assert ana_state(hosts[1]) == 1 and hosts[1].write(0, bytes(512)) == 0


@pytest.mark.parametrize("source", [["--size", "1M", "disk.img"], ["disk=mem:1M"],
                                    ["--protection", 1, "--size", "1M", "disk.img"]])
def test_connected_hosts_hear_that_a_volume_has_grown(serve, source):
    server = serve(*source)
    host, session = Host(server), scsi.Session(server)
    event = host.await_events()
    assert session.write(2048, bytes(512)) == scsi.check(0x052100)
    assert server.ctl("resize", "disk", "3m") == server.ctl("resize", "DISK",
                                                            "3 MiB") == {"ok": True}
    assert host.admin.wait(event).result == 0x040002 and host.log(4, 8) == struct.pack("<II", 1, 0)
    assert struct.unpack_from("<Q", host.identify(0, 1))[0] == 6144
    assert session.outcome(scsi.TEST_UNIT_READY) == scsi.check(0x062A09)
    assert session.write(6143, b"x" * 512) == 0 and session.read(6142, 2) == bytes(512) + b"x" * 512
    path = rnbd_peer.Path(server)
    assert path.open() == 0 and path.sectors == 6144
    if "disk.img" in source:
        assert server.stop() == 0 and serve("disk.img").volumes[0]["size_bytes"] == 3 * MIB


@pytest.mark.parametrize("arguments, status, cause", [
    (["resize", "disk", "512"], 2, "does not shrink"),
    (["resize", "disk", "2000001"], 2, "multiple"),
    (["resize", "other", "2M"], 1, "no volume is named 'other'"), (["resize", "disk"], 2, "usage"),
    (["path", "disk", "127.0.0.9", "standby"], 1, "like 127.0.0.1"), (["fly"], 2, "--help"),
    (["path", "disk", "::1", "asleep"], 2, "non-optimized"), ([], 2, "--help"),
    (["--state-dir", "none", "resize", "disk", "2M"], 1, "no server is running on none")])
def test_a_mistake_is_named_and_changes_nothing(serve, arguments, status, cause):
    server = serve("disk=mem:1M")
    assert cause in refusal("ctl", *arguments, status=status)
    assert ferry_json("info", server.url())["size_bytes"] == MIB


def test_the_socket_is_the_owners_and_takes_a_request_a_line(serve):
    serve("disk=mem:1M")
    assert os.stat("state/ferry/control").st_mode & 0o777 == 0o600
    replies = ask(b"{", b"[]", b'{"command": "resize", "name": 3}', b"\xff" * 100000,
                  b'{"command": "resize", "name": "disk", "size_bytes": 2097152, "more": 1}',
                  b'{"command": "resize", "name": "disk", "size_bytes": 2097152}\r')
    assert [reply["ok"] for reply in replies] == [False] * 5 + [True]
    with pytest.raises((ConnectionError, json.JSONDecodeError)):
        ask(b" " * 17 * MIB)


def test_a_second_server_leaves_the_first_its_socket(serve):
    first = serve("disk=mem:1M")
    second = serve("other=mem:1M")
    assert "another ferry has its control socket" in second.log and second.stop() == 0
    assert first.ctl("resize", "disk", "2M")["ok"]


def test_a_state_directory_may_be_deep(serve):
    folder = "é " * 60 + "state"
    assert serve("--state-dir", folder, "disk=mem:1M").ctl("--state-dir", folder, "resize", "disk",
                                                           "2M")["ok"]
