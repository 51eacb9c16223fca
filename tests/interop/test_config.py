"""The configuration file, and changes to a running server."""
import json
import os
import re
import select
import shutil
import signal
import socket
import struct
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import iscsi_peer as scsi
import rnbd_peer
from disks import attach
from harness import IQN, MIB, NQN, ROOT, await_true, ferry, refusal
from peer import HOST_NQN, READ, WRITE, Closed, Host, TcpQueue, blocks
from test_cluster import registered
from test_control import ask
from test_scsi import designators

SAMPLES = ROOT / "tests/samples"


def write(*volumes, **top):
    Path("ferry.yaml").write_text(yaml.safe_dump({**top, "volumes": list(volumes)}))
    return "ferry.yaml"


def member(name, **more):
    return {"source": f"{name}.img", "size": "1M", "subsystem": NQN, "target": IQN, **more}


def plan(server, *arguments):
    return [(change["action"], change["name"], *change["what"])
            for change in server.ctl("apply", *arguments)["changes"]]


def namespaces(host):
    return [nsid for nsid, in struct.iter_unpack("<I", host.identify(2)) if nsid]


@pytest.mark.parametrize("save", [
    str.encode, lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    lambda text: text.replace("size:", "Size:").replace("\n", "  \n").encode("utf-16")])
def test_the_sample_gives_what_it_says_however_it_is_saved(serve, save):
    os.mkdir("dé jà")
    Path("dé jà/ferry.yaml").write_bytes(save((SAMPLES / "config.yaml").read_text()))
    server = serve("--config", "dé jà/ferry.yaml", nqn=None)
    one, other = server.volumes
    assert os.path.getsize("dé jà/café one.img") == 2 * MIB
    assert (other["name"], other["block_size"], other["read_only"]) == ("mem", 4096, True)
    host, session = Host(server, host="127.0.0.2"), scsi.Session(server)
    assert host.identify(1)[4:64].split() == [b"0123", b"A", b"model"] and namespaces(host) == [7]
    assert host.identify(3, 7)[:36].hex() == "010800000011223344556677031000000e1c6e0a52d54f0c" \
        "9a0b1c1f0f6d2a1100000000"
    assert session.ok(b"\x12\0\0\0\x24", length=36)[8:32].split() == [b"LIO-ORG", b"one"]
    assert designators(session)[3].hex() == "6001405" + "a" * 25 and len(session.vpd(0x80)) == 40
    # Its subsystem and its target have lists of their own, so there is no third way in.
    assert TcpQueue(server.port).connect(host_nqn="nqn.2026-01.test:other").status == 0x184
    assert rnbd_peer.Path(server).open(one["name"].encode()) == 2
    assert one["urls"] and not any("rnbd" in url for url in one["urls"])


@pytest.mark.parametrize("text, line, cause", [
    ("volumes:\n- source: mem:1M\n  readonly: yes", 3, "the nearest is 'read-only'"),
    ("lissen: ::1", 1, "the nearest is 'listen'"), ("\nvolume: []", 2, "the nearest is 'volumes'"),
    ("volumes:\n- source: mem:1M\nsize: 1M", 3, "check the indentation"),
    ("volumes:\n  - source: mem:1M\n   size: 1M", 3, "check the indentation"),
    ("volumes:\n\t- source: mem:1M", 2, "no tabs"), ("listen: *", 1, "quotes"),
    ("volumes:\n- source: mem:1M\n  source: mem:2M", 3, "given twice"),
    ("volumes:\n- source: [a, b]", 2, "one value"), ("volumes:\n- disk.img", 2, "key: value"),
    ("volumes:\n- name: a", 2, "needs a 'source'"), ("threads: many", 1, "whole number"),
    ("volumes:\n- {source: 'mem:1M', naa: 12}", 2, "32 hexadecimal"), ("", 1, "volumes: []"),
    ("volumes:\n- {source: 'mem:1M', nqn: nqn.a}\n- {source: 'null:1M', nqn: nqn.a}", 3, "both"),
    ("volumes:\n- {source: 'mem:1M', subsystem: nqn.a, allow: any}", 2, "under 'subsystems'"),
    ("volumes:\n- {source: 'mem:1M', tls-key-file: none}", 2, "cannot read that file"),
    ("allow: &a [any]\nlisten: *b", 2, "anchor"), ("volumes: []\n---\na: b", 2, "second document"),
    ("listen: 0.0.0.0\nvolumes:\n- source: mem:1M", 3, "say who may connect"),
    ("allow: " + "[" * 100000, 1, "one value"), ("allow: caf\udce9", 1, "UTF-8"),
    ("volumes:\n- source:\u00a0mem:1M", 2, "no-break space")], ids=range(23))
def test_a_mistake_is_refused_with_its_line_and_changes_nothing(serve, text, line, cause):
    Path("bad.yaml").write_text(text, errors="surrogateescape")
    message = refusal("serve", "--config", "bad.yaml", status=2)
    assert f"bad.yaml:{line}: " in message and cause in message
    server = serve("--config", write(member("a")), nqn=None)
    assert cause in refusal("ctl", "apply", "bad.yaml", status=2)
    assert list(server.listed()) == ["a"]


def test_what_is_too_much_or_cannot_be_done_now_changes_nothing(serve):
    server = serve("--config", write(member("a")), nqn=None)
    Path("big.yaml").write_bytes(b"#" * (8 * MIB + 1))
    assert "more than 8 MiB" in refusal("ctl", "apply", "big.yaml", status=1)
    Path("many.yaml").write_text("volumes:\n" + "- source: a\n" * 20000)
    assert "up to 16384 volumes" in refusal("ctl", "apply", "many.yaml", status=2)
    assert "only with a restart" in refusal("ctl", "apply", write(crc=True), status=2)
    assert "No such file" in refusal("ctl", "apply", write({"source": "typo.img"}), status=1)
    assert "192.0.2.99" in refusal("ctl", "apply", write(listen="192.0.2.99", allow="any"),
                                   status=1)
    assert "usage" in refusal("ctl", "--dry-run", "clear-reservations", "a", status=2)
    assert list(server.listed()) == ["a"] and Host(server).flush() == 0


def test_apply_changes_only_what_differs_and_hosts_hear_of_it(serve):
    server = serve("--config", write(member("a"), member("b"), member("c")), nqn=None)
    host, session = Host(server), scsi.Session(server)
    event = host.await_events()
    assert plan(server, "ferry.yaml") == []
    write(member("d"), member("c", size="2M", **{"iops-limit": 900}), member("a"),
          listen=["localhost", "127.0.0.2"])
    expected = [("listen", "127.0.0.2"), ("add", "d"), ("change", "c", "iops-limit", "size"),
                ("remove", "b")]
    assert plan(server, "--dry-run", "ferry.yaml") == expected and not os.path.exists("d.img")
    assert plan(server, "ferry.yaml") == expected and plan(server, "ferry.yaml") == []
    assert host.admin.wait(event).result == 0x040002
    added = server.listed()["d"]
    await_true(lambda: added["nsid"] in namespaces(host))
    assert uuid.UUID(added["uuid"]).bytes in host.identify(3, added["nsid"])
    assert namespaces(host) == sorted([1, 3, added["nsid"]])
    assert host.write(0, b"a" * 512) == 0 and host.write(4000, b"c" * 512, nsid=3) == 0
    assert session.outcome(scsi.TEST_UNIT_READY) == scsi.check(0x063F0E)
    assert session.read(0, 1) == Host(server, host="127.0.0.2").read(0, 1) == b"a" * 512
    assert serve("b.img").stop() == 0  # It has been let go.
    write(member("a", **{"read-only": True}), listen="127.0.0.1")
    server.process.send_signal(signal.SIGHUP)
    await_true(lambda: "reloaded" in server.log)
    assert list(server.listed()) == ["a"] and Host(server).write(0, bytes(512)) == 0x20
    with pytest.raises(ConnectionRefusedError):
        Host(server, host="127.0.0.2")
    Path("ferry.yaml").write_text("")
    server.process.send_signal(signal.SIGHUP)
    await_true(lambda: "nothing has changed" in server.log)
    assert list(server.listed()) == ["a"]


def test_a_host_that_is_no_longer_allowed_is_turned_out(serve):
    other = "nqn.2026-01.test:other"
    server = serve("--config", write(member("a"), allow=[HOST_NQN, other]), nqn=None)
    staying, leaving = Host(server), Host(server, host_nqn=other)
    server.ctl("apply", write(member("a"), allow=[HOST_NQN]))
    leaving.io.ending()
    assert staying.flush() == 0 and TcpQueue(server.port).connect(host_nqn=other).status == 0x184


def test_a_restart_with_the_file_reordered_keeps_identities_and_numbers(serve):
    def facts(*names):
        server = serve("--config", write(*map(member, names)), nqn=None)
        serial = Host(server).identify(1)[4:24]
        server.stop(signal.SIGKILL)
        return {each["name"]: (each["uuid"], each["nsid"], each["lun"], serial)
                for each in server.volumes}

    before, after = facts("a", "b", "c"), facts("d", "c", "b")
    assert (after["b"], after["c"]) == (before["b"], before["c"]) and after["d"][1:3] == (4, 3)


def test_a_volume_that_is_absent_at_the_start_comes_up_by_itself(serve):
    serve("--config", write(member("a"), member("b")), nqn=None).stop()
    os.rename("a.img", "away")
    server = serve("--config",
                   write(member("a"), member("b"), {"source": "/dev/none", "size": "1M"}),
                   nqn=None)
    host = Host(server)
    assert namespaces(host) == [2] and not os.path.exists("a.img") and \
        not os.path.exists("/dev/none")
    assert re.search(r"\ba: .*a\.img", ferry("doctor", status=1).stdout)
    os.rename("away", "a.img")
    await_true(lambda: namespaces(host) == [1, 2])
    assert server.log.count("is not being served") == 2


def test_parallel_creates_sent_twice_exist_once_after_a_kill(serve):
    server = serve("--state-dir", "state/ferry/.", nqn=None)

    def create(number):
        return ask(json.dumps({"command": "add", "volume": {
            "name": f"v{number // 2}", "source": f"{os.getcwd()}/{number // 2}.img", "size": "1M",
            "subsystem": NQN}}).encode())[0]["volume"] | {"used_bytes": None}

    with ThreadPoolExecutor(100) as pool:
        created = list(pool.map(create, range(200)))
    server.stop(signal.SIGKILL)
    assert created[0::2] == created[1::2]
    assert sorted((each["name"], each["uuid"], each["nsid"])
                  for each in serve(nqn=None).volumes) == \
        sorted((each["name"], each["uuid"], each["nsid"]) for each in created[0::2])


def test_what_ctl_changes_is_idempotent_and_survives_a_kill(serve):
    server = serve("mem:1M", nqn=None)
    Path("ferry.yaml").write_text("volumes: [{name: filed, source: 'null:1M'}]")
    for _ in range(2):
        assert "nvme connect" in ferry("ctl", "add", "--size", "1M",
                                       "Café \"1\"=é $(x).img\r").stdout
        server.ctl("add", "--allow", "any", "scratch=mem:1M")
        server.ctl("resize", "scratch", "2M")
        server.ctl("path", "café-1", "127.0.0.1", "standby")
        server.ctl("add", "gone=mem:1M")
        server.ctl("apply", "ferry.yaml")
    assert [server.ctl("remove", "gone")["removed"] for _ in range(2)] == [True, False]
    assert "another volume named" in refusal("ctl", "add", "scratch=mem:4M", status=1)
    assert "locked" in refusal("ctl", "add", "again=é $(x).img", status=1)
    assert "returns with a reload" in ferry("ctl", "remove", "mem").stderr
    server.stop(signal.SIGKILL)
    os.remove("ferry.yaml")
    volumes = serve(nqn=None).listed()
    assert sorted(volumes) == ["café-1", "filed", "scratch"] and \
        "é $(x).img" in ferry("ctl", "list").stdout
    assert volumes["scratch"]["size_bytes"] == 2 * MIB
    assert volumes["café-1"]["paths"]["127.0.0.1"] == "standby"


def test_stored_notes_of_version_1_open_and_bad_ones_are_kept(serve):
    os.makedirs("state/ferry/exports")
    shutil.copy(SAMPLES / "note-v1.json", "state/ferry/exports/kept.json")
    shutil.copy(SAMPLES / "applied-v1.json", "state/ferry/applied.json")
    (newer := Path("state/ferry/exports/newer.json")).write_text('{"version": 2}')
    server = serve(nqn=None)
    applied, kept = server.volumes
    assert (applied["name"], kept["nsid"], kept["size_bytes"]) == ("applied", 5, 2 * MIB)
    assert kept["paths"]["127.0.0.1"] == "non-optimized" and "a newer ferry" in server.log
    assert "a newer ferry" in refusal("ctl", "add", "newer=mem:1M", status=1)
    assert newer.read_text() == '{"version": 2}'


def test_a_removal_does_not_wait_for_peers_and_leaves_no_descriptor(serve):
    def open_files():
        """By name, so that a socket which is about to close cannot stand in for a leaked one."""
        names = Counter()
        for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                names[os.readlink(link)] += 1
        return names

    server = serve("--threads", 1, "--size", "1M", "other.img", nqn=None)
    ferry("info", server.url())
    before = open_files()
    server.ctl("add", "--size", "1M", "--nqn", NQN, "--iqn", IQN, "disk.img")
    silent, half, path = Host(server), scsi.Session(server, login=False), rnbd_peer.Path(server)
    silent.io.submit(blocks(WRITE, 0, 8), bytes(4096))
    assert half.login(0x01, **half.names).login_status == 0 and path.open() == 0
    assert server.ctl("remove", "disk")["removed"] and serve("disk.img").stop() == 0
    assert path.write(0, bytes(512)) != 0
    with suppress(Closed, ConnectionError):
        assert half.login().login_status != 0
    for conn in path.conns:
        conn.socket.close()
    await_true(lambda: not open_files() - before)


def test_a_stuck_disk_holds_up_neither_reports_nor_other_hosts(serve):
    server = serve("--size", "1M", "--subsystem", NQN, "disk.img", "mem:1M", nqn=None, faults={})
    host = Host(server)
    server.stall("sync")
    host.io.submit(blocks(WRITE, 0, 1, 1 << 30), bytes(512), in_capsule=True)
    server.await_stall()
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect("state/ferry/control")
        caller.sendall(b'{"command": "remove", "name": "disk"}\n')
        await_true(lambda: list(server.listed()) == ["mem"])
        assert Host(server).write(0, bytes(512), nsid=2) == 0
        assert not select.select([caller], [], [], 0)[0], "the removal waits for the write"
        server.release()
        assert json.loads(caller.makefile().readline())["ok"]


def test_sessions_and_reservations_are_shown_and_ended(serve):
    server = serve("--size", "1M", "disk.img")
    host, session, path = registered(server, 10), scsi.Session(server,
                                                               "iser"), rnbd_peer.Path(server)
    assert path.open() == 0 and host.reserve(0x11, 1 << 8, 10) == 0
    assert [(each["protocol"], each["host"], each["connections"], each["volumes"])
            for each in server.ctl("sessions")["sessions"]] == [
        ("nvme-tcp", HOST_NQN, 2, ["disk"]), ("iser", scsi.INITIATOR, 1, ["disk"]),
        ("rnbd", "127.0.0.1", 1, ["disk"])]
    assert ferry("ctl", "reservations", "disk").stdout.split()[4:7] == ["0xa", "write-exclusive",
                                                                        "nvme"]
    assert session.write(0, bytes(512)) == scsi.CONFLICT and server.listed()["disk"]["reserved"]
    server.ctl("clear-reservations", "disk")
    assert session.write(0, bytes(512)) == 0 and host.report() == (0, {})
    assert HOST_NQN in ferry("ctl", "drop", HOST_NQN.upper()).stdout
    host.io.ending()
    assert len(server.ctl("drop", "127.0.0.1")["sessions"]) == 2 and path.has_ended()
    session.ends()
    server.stop(signal.SIGKILL)
    assert serve("disk.img").ctl("reservations", "disk")["registrants"] == []


@pytest.mark.parametrize("limit", [["--iops-limit", 100], ["--bandwidth-limit", "400K"]])
def test_a_limit_binds_all_hosts_together(serve, limit):
    """A limit for each host would let these through in 0.2 s. A slow machine only takes longer."""
    server = serve(*limit, "disk=mem:1M")
    disks, began = [attach(server, way) for way in ("tcp", "iser", "rnbd")], time.monotonic()
    reads = [(disk, disk.start_read(0, 8)) for disk in disks for _ in range(20)]
    assert [disk.wait(tag).status for disk, tag in reads] == [0] * 60
    assert time.monotonic() - began >= 0.5


def test_connections_past_the_limit_are_refused(serve):
    server = serve("--max-connections", 2, "mem:1M")
    host = Host(server)
    with pytest.raises(Closed):
        TcpQueue(server.port)
    assert "--max-connections" in server.log and host.io.status(blocks(READ, 0, 1), length=512) == 0
