"""rbd: volumes and their gateways, on a real cluster of one node."""
import contextlib
import itertools
import json
import os
import random
import signal
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbd
import pytest

import api
import iscsi_peer as scsi
import test_scsi
from harness import (BUILD, MIB, ROOT, SOAK, await_true, each_way, ferry, ferry_json, needs_root,
                     refusal, run)
from peer import ACQUIRE, DISCOVERY, DSM, EVENT, READ, SET, Host, blocks, command
from test_api import disk_of
from test_client_paths import writing
from test_cluster import CONFLICT, changes, registered
from test_control import ana_state
from test_rollback import extents, leave, started
from test_watching import scrape

INACCESSIBLE = 0x302
numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ceph")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([ROOT / "tests/ceph", folder, str(port)],
                          stdout=subprocess.PIPE) as daemons:
        try:
            assert daemons.stdout.readline(), (folder / "setup.log").read_text()
            yield folder
        finally:
            daemons.terminate()


@pytest.fixture
def image(cluster, monkeypatch):
    monkeypatch.setenv("CEPH_CONF", str(cluster / "ceph.conf"))
    monkeypatch.setenv("CEPH_ARGS", "--id ferry")
    # ASan looks for C++'s throw only when a program starts, and librbd comes later.
    monkeypatch.setenv("LD_PRELOAD", "libstdc++.so.6")
    monkeypatch.setenv("LSAN_OPTIONS",
                       f"suppressions={ROOT}/tests/ceph-leaks.txt:print_suppressions=0")
    run("rbd", "create", "--size", "16M", name := f"rbd/image{next(numbers)}")
    return name


def as_admin(*command):
    return run("ceph", *command, env=dict(os.environ, CEPH_ARGS=""))


@pytest.fixture
def gateway(serve, image):
    def start(name, *more, **options):
        server = serve("--gateway", name, "--state-dir", name, f"disk=rbd:{image}", *more,
                       **options)
        server.ctl_options = ["--state-dir", name]
        return server
    return start


def role(server):
    return server.listed()["disk"]["role"]


def await_role(server, wanted):
    await_true(lambda: role(server) == wanted, interval_s=0.1)


def exported(image):
    run("rbd", "export", image, "exported")
    data = Path("exported").read_bytes()
    os.remove("exported")
    return data


@each_way
def test_every_protocol_writes_what_rbd_exports_after_a_kill(gateway, image, transport):
    server = gateway("a")
    Path("source").write_bytes(data := os.urandom(5 * MIB) + bytes(7 * MIB) + os.urandom(4 * MIB))
    ferry("copy", "--verify", "source", server.url(transport))
    server.stop(signal.SIGKILL)
    assert exported(image) == data


def test_a_stream_of_writes_across_two_objects_lands_whole(gateway, image):
    host, pieces = Host(gateway("a")), [os.urandom(64 << 10) for _ in range(21)]
    sent = [host.io.submit(blocks(1, 7001 + 128 * n, 128), data) for n, data in enumerate(pieces)]
    assert [host.io.wait(cid).status for cid in sent] == [0] * len(pieces)
    assert exported(image) == (bytes(7001 * 512) + b"".join(pieces)).ljust(16 * MIB, b"\0")


def test_zeroes_holes_swaps_and_sizes(gateway, image):
    server = gateway("a")
    host, session = Host(server), scsi.Session(server)

    def extent(lba):
        return struct.unpack_from(">QIB", session.ok(struct.pack(">BBQI", 0x9E, 0x12, lba, 24),
                                                     length=24), 8)

    assert host.write(8200, b"x" * 2048) == 0 and host.swap(8201, b"x" * 512, b"y" * 512) == (0, 0)
    assert host.io.status(blocks(0x08, 8202, 1)) == 0
    assert session.read(8200, 4) == b"x" * 512 + b"y" * 512 + bytes(512) + b"x" * 512
    assert [extent(lba) for lba in (100, 8300, 16384)] == [(100, 8092, 1), (8300, 8084, 0),
                                                           (16384, 16384, 1)]
    assert session.outcome(*test_scsi.unmap((8192, 8192))) == 0 and extent(8300)[2] == 1
    event = host.await_events()
    run("rbd", "resize", "--size", "20M", image)
    assert host.admin.wait(event).result == 0x040002 and host.write(40000, b"z" * 512) == 0
    server.ctl("resize", "disk", "24M")
    assert json.loads(run("rbd", "info", "--format", "json", image).stdout)["size"] == 24 * MIB


def test_namespaces_and_snapshots(serve, image):
    run("rbd", "namespace", "create", "rbd/tenant")
    Path("source").write_bytes(b"a" * MIB)
    run("rbd", "import", "source", "rbd/tenant/vm.1")
    run("rbd", "snap", "create", "rbd/tenant/vm.1@old")
    server = serve("rbd:rbd/tenant/vm.1:id=ferry", "rbd:rbd/tenant/vm.1@old", nqn=None)
    head, snapshot = (Host(server, nqn=volume["nqn"]) for volume in server.volumes)
    assert [volume["name"] for volume in server.volumes] == ["vm.1", "vm.1-old"]
    assert head.write(0, b"b" * 512) == 0 and snapshot.write(0, bytes(512)) == 0x20
    assert snapshot.read(0, 1) == b"a" * 512 and \
        server.volumes[0]["uuid"] != server.volumes[1]["uuid"]


@pytest.mark.parametrize("source, cause", [
    ("none/x", "no pool 'none'"), ("rbd/none", "no image 'none'"), ("{}@none", "@none'"),
    ("rbd", "write rbd:POOL/IMAGE"), ("{}:id=nobody", "did not admit client.nobody"),
    ("{}:keyring=/none", "its key is in /none"), ("{}:conf=/none", "configuration /none"),
    ("{}:colour=red", "'colour' is not"), ("{}:mon_host=127.0.0.9", "do not answer")])
def test_what_is_missing_is_named(image, source, cause):
    assert cause in ferry("serve", "rbd:" + source.format(image), status=1).stderr


@needs_root
def test_librbd_is_loaded_only_on_demand_and_named_if_missing(serve):
    assert "librbd" not in Path(f"/proc/{serve('mem:1M').process.pid}/maps").read_text()
    hide = 'mount --bind /dev/null "$(realpath /usr/lib/*/librbd.so.1)" && exec "$@"'
    assert "install librbd1" in run("unshare", "-m", "sh", "-c", hide, "-", BUILD / "ferry",
                                    "serve",
                                    "rbd:a/b", status=1).stderr


def test_a_strangers_lock_and_a_newer_state_are_left_alone(gateway, image):
    with subprocess.Popen(["rbd", "bench", "--io-type", "write", "--io-total", "100T",
                           "--io-threads", "1",
                           image], stdout=subprocess.DEVNULL) as stranger:
        try:
            await_true(lambda: run("rbd", "lock", "ls", image).stdout)
            assert "has the image's lock" in refusal("serve", f"rbd:{image}", status=1)
        finally:
            stranger.kill()
    name = "ferry." + json.loads(run("rbd", "info", "--format", "json", image).stdout)["id"]
    run("rados", "-p", "rbd", "put", name, "-", input='{"version": 2}')
    assert "from a newer ferry" in refusal("serve", f"rbd:{image}", status=1)
    assert run("rados", "-p", "rbd", "get", name, "-").stdout == '{"version": 2}'


def test_the_stored_state_of_version_1_opens(gateway, image):
    name = "ferry." + json.loads(run("rbd", "info", "--format", "json", image).stdout)["id"]
    run("rados", "-p", "rbd", "put", name, ROOT / "tests/samples/rados-v1.json")
    server = gateway("a")
    assert server.uuid == "0e1c6e0a-52d5-4f0c-9a0b-1c1f0f6d2a11" and \
        Host(server).report() == (1, {7: True})
    assert any("//192.0.2.9:4420/" in url for url in ferry_json("ls", server.url())["urls"])


def test_a_host_hears_when_another_gateway_comes_and_goes(gateway):
    host = Host(gateway("a"), nqn=DISCOVERY)
    host.admin.ok(command(SET, 0, 0x0B, 1 << 31))

    def after_an_event():
        assert host.admin.ok(command(EVENT)).result == 0x70F002
        return struct.unpack_from("<QQ", host.log(0x70, 1024))

    generation, alone = struct.unpack_from("<QQ", host.log(0x70, 1024))
    other = gateway("b")
    later, together = after_an_event()
    assert later > generation and together > alone
    assert other.stop() == 0
    last, left = after_an_event()
    assert last > later and left == alone


def test_gateways_show_one_disk_and_list_each_other(gateway):
    a, b = gateway("a", "--metrics", ":0", nqn=None), gateway("b", nqn=None)
    same = [{key: server.volumes[0][key] for key in ("uuid", "nqn", "iqn")} for server in (a, b)]
    hosts = [Host(server, nqn=same[0]["nqn"]) for server in (a, b)]
    sessions = [scsi.Session(server, target=same[0]["iqn"]) for server in (a, b)]
    assert same[0] == same[1] and hosts[0].identify(1)[4:24] == hosts[1].identify(1)[4:24]
    assert hosts[0].id // 4095 != hosts[1].id // 4095 and \
        [ana_state(host) for host in hosts] == [1, 3]
    assert len({test_scsi.designators(session)[0x15] for session in sessions}) == 2
    assert hosts[1].write(0, bytes(512)) == INACCESSIBLE
    assert sessions[1].write(0, bytes(512)) == scsi.check(0x02040B)
    await_true(lambda: b.url() in ferry_json("ls", a.url())["urls"])
    assert f"127.0.0.1:{b.iscsi_port}," in run("iscsi-ls",
                                               f"iscsi://127.0.0.1:{a.iscsi_port}").stdout
    assert 'ferry_volume_active{volume="disk"} 1' in scrape(a) and \
        "volume_cluster_healthy{" in scrape(a)
    assert "standby" in (listed := ferry("ctl", "--state-dir", "b", "list").stdout) and \
        "HEALTH_" in listed
    assert "disk is standby here, and active on a" in ferry("doctor", "--state-dir", "b").stdout


def test_volumes_move_on_purpose_and_each_by_itself(gateway, image):
    run("rbd", "create", "--size", "1M", image + "b")
    a, b = (gateway(name, f"other=rbd:{image}b", nqn=None) for name in "ab")
    hosts = [Host(server, nqn=server.volumes[0]["nqn"]) for server in (a, b)]
    assert hosts[0].write(0, b"a" * 512) == 0
    for _ in range(2):
        b.ctl("move", "disk")
    assert hosts[1].read(0, 1) == b"a" * 512 and hosts[0].write(0, bytes(512)) == INACCESSIBLE
    assert [volume["role"] for volume in b.listed().values()] == ["active", "standby"]
    b.ctl("move", "disk", "A")
    await_role(a, "active")
    assert "no gateway 'c'" in refusal("ctl", "--state-dir", "a", "move", "disk", "c", status=1)
    assert a.stop() == 0
    await_true(lambda: [volume["role"] for volume in b.listed().values()] == ["active"] * 2)


def test_a_reservation_fences_after_a_failover(gateway):
    a, b = gateway("a"), gateway("b")
    on_standby = scsi.Session(b)
    assert registered(a, 1).reserve(ACQUIRE, 3 << 8, 1) == 0
    assert on_standby.reserve_out(test_scsi.REGISTER, 0, 2) == scsi.GOOD
    registered(a, 3)
    a.stop(signal.SIGKILL)
    await_role(b, "active")
    assert changes(Host(b)) == {CONFLICT} and changes(Host(b, hostid=b"\1" * 16)) == {0}
    assert on_standby.outcome(scsi.TEST_UNIT_READY) == scsi.check(0x062A06)
    assert on_standby.write(0, bytes(512)) == scsi.GOOD
    assert Host(b).report() == (3, {1: True, 2: False, 3: False})


def test_a_gateway_that_wakes_late_neither_writes_nor_reads_and_rejoins(gateway, image):
    a, b = gateway("a"), gateway("b")
    late = Host(a)
    a.freeze()
    stale = [late.io.submit(blocks(1, 0, 1), b"a" * 512, in_capsule=True),
             late.io.submit(blocks(READ, 9000, 1), length=512)]
    await_role(b, "active")
    assert Host(b).write(0, b"b" * 512) == Host(b).write(9000, b"b" * 512) == 0
    a.process.send_signal(signal.SIGCONT)
    assert [late.io.wait(cid).status for cid in stale] == [INACCESSIBLE] * 2
    await_role(a, "standby")
    a.ctl("move", "disk")
    assert late.read(0, 1) == late.read(9000, 1) == exported(image)[:512] == b"b" * 512
    assert "127.0.0.1" in as_admin("osd", "blocklist", "ls").stdout


@contextlib.contextmanager
def outage(cluster, daemon="osd"):
    pid = int((cluster / f"{daemon}.pid").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        await_true(lambda: all("\nState:\tT" in status.read_text()
                               for status in Path(f"/proc/{pid}/task").glob("*/status")))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_while_the_cluster_is_down_hosts_retry_and_the_rest_goes_on(cluster, gateway, image):
    a = gateway("a", "mem:1M", nqn=None)
    b = gateway("b", nqn=None)
    host, session = Host(a, nqn=a.volumes[0]["nqn"]), scsi.Session(a, target=a.volumes[0]["iqn"])
    bulk = [scsi.Session(a, target=a.volumes[0]["iqn"], MaxBurstLength=MIB) for _ in range(12)]
    with outage(cluster):
        waiting = host.io.submit(blocks(1, 0, 1), b"a" * 512, in_capsule=True)
        # These are more than the socket to the OSD takes, so librbd keeps some of them queued.
        for n, each in enumerate(bulk, 1):
            each.submit(scsi.blocks(scsi.WRITE, 2048 * n, 2048), bytes(MIB))
            each.step()
        ferry("info", a.url("tcp", 1))
        assert b.stop() == 0 and host.io.wait(waiting).status == INACCESSIBLE
        assert {each.wait(each.tag).outcome for each in bulk} == {scsi.check(0x02040A)}
        assert session.outcome(scsi.TEST_UNIT_READY) == scsi.check(0x062A06)
        assert session.write(0, bytes(512)) == scsi.check(0x02040A) and role(a) == "transitioning"
    await_role(a, "active")
    assert host.write(0, b"b" * 512) == 0 and a.stop() == 0 and exported(image)[:512] == b"b" * 512


def test_a_full_cluster_is_out_of_space_until_it_is_not(gateway):
    server = gateway("a")
    host, places = Host(server), itertools.count(8192, 8)
    assert not any(host.write(lba, b"a" * 65536) for lba in (0, 128))
    for level in ("nearfull", "backfillfull", "full"):
        as_admin("osd", f"set-{level}-ratio", "0.00001")
    try:
        await_true(lambda: host.write(next(places), b"b" * 4096) == 0x81, interval_s=0.1)
        time.sleep(4)  # Longer than a lease.
        assert host.read(0, 1) == b"a" * 512
    finally:
        as_admin("osd", "set-full-ratio", "0.95")
    await_true(lambda: host.write(next(places), b"b" * 4096) == 0, interval_s=0.1)


def test_soak_of_failovers_loses_nothing(gateway, image):
    servers, versions = {name: gateway(name, program=BUILD / "ferry") for name in "ab"}, {}
    for turn in range(50 if SOAK else 2):
        name, other = ("ab", "ba")[turn % 2]
        host = Host(servers[name])
        assert all(host.read(lba, 1) == data for lba, data in versions.items())
        for lba in range(turn % 7, 32000, 997):
            versions[lba] = struct.pack("<II", turn, lba) * 64
            assert host.write(lba, versions[lba]) == 0
        for lba in range(32100, 32132):  # These are cut off.
            host.io.submit(blocks(1, lba, 1), b"x" * 512, in_capsule=True)
        stops = turn % 4 >= 2
        servers[name].process.send_signal(signal.SIGSTOP if stops else signal.SIGKILL)
        await_role(servers[other], "active")
        versions.update({lba: struct.pack("<II", turn, lba) * 64 for lba in range(32100, 32132)})
        assert not any(Host(servers[other]).write(lba, versions[lba])
                       for lba in range(32100, 32132))
        if stops:
            servers[name].process.send_signal(signal.SIGCONT)
        else:
            servers[name].stop(signal.SIGKILL)
            servers[name] = gateway(name, program=BUILD / "ferry")
        await_role(servers[name], "standby")
    for server in servers.values():
        server.stop(signal.SIGKILL)
    disk = exported(image)
    assert all(disk[512 * lba:512 * lba + 512] == data for lba, data in versions.items())


def test_our_clients_follow_a_volume_that_moves_and_a_gateway_that_dies(gateway, keep):
    a, b = gateway("a"), gateway("b")
    await_true(lambda: b.url() in ferry_json("ls", a.url())["urls"]
               and a.url() in ferry_json("ls", b.url())["urls"])
    writers = [keep(writing(b.url(way), "--depth=2")) for way in ("rdma", "tcp", "iser", "iscsi")]
    for count, step in enumerate((lambda: None, lambda: b.ctl("move", "disk"),
                                  lambda: b.stop(signal.SIGKILL)), 1):
        step()
        for writer in writers:
            writer.awaits(lambda: len(writer.moves()) == count)
    assert [int(writer.moves()[-1].split(":")[-1]) for writer in writers] == [
        a.port, a.port, a.iscsi_port, a.iscsi_port]


def stored_state(image):
    name = "ferry." + json.loads(run("rbd", "info", "--format", "json", image).stdout)["id"]
    return json.loads(run("rados", "-p", "rbd", "get", name, "-").stdout)


def test_upgrades_keep_roles_hosts_and_reservations_and_fence_nobody(gateway, image):
    a, b = gateway("a"), gateway("b")
    await_true(lambda: len(stored_state(image)["gateways"]) == 2)
    host, on_standby = registered(a, 1), scsi.Session(b)
    assert host.reserve(ACQUIRE, 1 << 8, 1) == 0
    before, fenced = stored_state(image), as_admin("osd", "blocklist", "ls").stdout
    for turn, upgrade in enumerate((a.upgrade, a.fail_upgrade, b.upgrade, a.upgrade)):
        with flooding(host) as written:
            upgrade()
        assert written and set(written) == {0}, turn
        assert on_standby.write(0, bytes(512)) == scsi.check(0x02040B)
    after = stored_state(image)
    client = after["active"]["client"]
    assert client != before["active"]["client"]
    assert after == {**before, "active": {"gateway": "a", "client": client}}
    assert as_admin("osd", "blocklist", "ls").stdout == fenced
    assert json.loads(run("rbd", "lock", "ls", "--format", "json", image).stdout)[0][
        "address"] in client
    assert len(json.loads(run("rbd", "status", "--format", "json", image).stdout)["watchers"]) == 2
    assert changes(Host(a, hostid=b"\2" * 16)) == {CONFLICT}
    b.ctl("move", "disk")
    assert host.write(0, bytes(512)) == INACCESSIBLE


@contextlib.contextmanager
def flooding(host):
    """Writes and reads back until the block ends, and yields the list of the writes' statuses."""
    statuses, ended = [], threading.Event()

    def flood():
        while True:
            is_last = ended.is_set()
            statuses.append(host.write(8, data := os.urandom(4096)))
            assert host.read(8, 8) == data
            if is_last:
                return

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(flood)
        try:
            yield statuses
        finally:
            ended.set()
        running.result()


def in_ceph(image):
    return [each["name"] for each in
            json.loads(run("rbd", "snap", "ls", "--format", "json", image).stdout)]


def take_temporary(gateway_name, snapshot):
    """It lasts as long as the socket that is returned."""
    control = socket.socket(socket.AF_UNIX)
    control.connect(f"{gateway_name}/control")
    control.sendall(json.dumps({"command": "snapshot", "snapshots": [snapshot],
                                "temporary": True}).encode() + b"\n")
    assert json.loads(control.recv(4096))["snapshots"][0]["temporary"]
    return control


def test_snapshots_are_cephs_own_and_roll_back_and_clone(gateway, image):
    a, b = gateway("a"), gateway("b")
    host = Host(a)
    assert host.write(8, b"a" * 4096) == host.write(8192, b"a" * 4096) == 0
    taken, = a.ctl("snapshot", "disk@Old")["snapshots"]
    assert host.write(8, b"b" * 512) == host.write(20000, b"b" * 4096) == 0
    assert host.io.status(command(DSM, 1, 0, 4), struct.pack("<4xIQ", 8192, 8192)) == 0
    leave(a, host)
    assert taken["method"] == "rbd" and b.ctl("snapshots")["snapshots"] == [taken]
    for words in (["snapshot", "disk@new"], ["remove", "disk@old"], ["rollback", "disk@old"]):
        assert "active gateway" in refusal("ctl", "--state-dir", "b", *words, status=1)
    b.ctl("clone", "disk@old", "copy=copy.img")
    assert a.ctl("rollback", "disk@old")["written_bytes"] == 8192
    assert Path("copy.img").read_bytes() == exported(image) == exported(f"{image}@Old")
    assert extents("copy.img") == [(4096, 8192), (4 * MIB, 4 * MIB + 4096)]
    a.ctl("remove-snapshot", "--keep-bookmark", "disk@old")
    assert in_ceph(image) == ["ferry-bookmark.Old"]
    assert [(each["id"], each["state"]) for each in b.ctl("snapshots", "disk")["snapshots"]] == [
        (taken["id"], "bookmark")]


if SOAK:
    def test_soak_temporary_snapshots_go_with_their_client_or_their_gateway(gateway, image):
        run("rbd", "snap", "create", f"{image}@theirs")
        a, b = gateway("a"), gateway("b")
        with take_temporary("a", "disk@first"):
            with take_temporary("a", "disk@second"):
                assert len(in_ceph(image)) == 3
            await_true(lambda: in_ceph(image) == ["theirs", "ferry-temporary.first"])
            a.stop(signal.SIGKILL)
        await_true(lambda: in_ceph(image) == ["theirs"], interval_s=0.2)
        b.ctl("remove", "disk@theirs")
        assert in_ceph(image) == []

    def test_soak_an_unfinished_rollback_keeps_hosts_out_of_every_gateway(gateway, image):
        run("rbd", "resize", "--size", "200M", image)
        a, b = gateway("a"), gateway("b")
        Path("source").write_bytes(data := os.urandom(200 * MIB))
        ferry("copy", "source", a.url())
        a.ctl("snapshot", "disk@old")
        Path("source").write_bytes(os.urandom(200 * MIB))
        ferry("copy", "source", a.url())
        leave(a)
        name = "ferry." + json.loads(run("rbd", "info", "--format", "json", image).stdout)["id"]
        with started("--state-dir", "a", "rollback", "disk@old"):
            await_true(lambda: "rollback" in run("rados", "-p", "rbd", "get", name, "-").stdout)
            a.stop(signal.SIGKILL)
        await_role(b, "active")
        host = Host(b)
        assert host.write(0, bytes(512)) == INACCESSIBLE
        assert "ctl rollback disk@old" in b.listed()["disk"]["problem"]
        b.ctl("rollback", "disk@old")
        assert host.read(0, 1) == data[:512] and exported(image) == data

    def test_soak_a_snapshot_that_is_removed_behind_a_reader_gives_errors(gateway, image):
        a, _ = gateway("a"), gateway("b")
        assert Host(a).write(0, b"a" * 512) == 0
        a.ctl("snapshot", "disk@old")
        reader = nbd.NBD()
        reader.set_export_name("disk@old")
        reader.connect_unix("b/nbd")
        assert reader.pread(512, 0) == b"a" * 512
        a.ctl("remove", "disk@old")
        with pytest.raises(nbd.Error):
            reader.pread(512, 0)

    def test_soak_hosts_do_not_wait_for_a_silent_standby(gateway, image):
        a, b = gateway("a"), gateway("b")
        host = Host(a)
        assert host.write(0, b"a" * 512) == 0
        b.freeze()
        with started("--state-dir", "a", "snapshot", "disk@old") as client:
            await_true(lambda: in_ceph(image))
            assert host.write(0, b"b" * 512) == 0 and in_ceph(image) == ["ferry-temporary.old"]
            b.process.send_signal(signal.SIGCONT)
            assert client.wait() == 0
        assert exported(f"{image}@old")[:512] == b"a" * 512

    def test_soak_without_monitors_or_osds_a_snapshot_fails_and_pauses_nobody(cluster, gateway):
        a = gateway("a", "local=mem:1M", nqn=None)
        with outage(cluster, "mon"):
            assert "monitors do not answer" in refusal("ctl", "--state-dir", "a", "snapshot",
                                                       "local@x", "disk@x", status=1)
        with outage(cluster):
            assert "does not answer" in refusal("ctl", "--state-dir", "a", "snapshot", "local@x",
                                                "disk@x", status=1)
        await_role(a, "active")
        assert len(a.ctl("snapshot", "local@x", "disk@x")["snapshots"]) == 2

    @pytest.mark.parametrize("kind", ["plain", "no map", "striped", "clone", "small objects"])
    def test_soak_no_change_is_missed(gateway, image, kind):
        """A rollback looks only at what has changed, so it shows any change that is not told."""
        choose = random.Random(kind)
        Path("source").write_bytes(os.urandom(6 * MIB) + bytes(6 * MIB) + os.urandom(4 * MIB))
        run("rbd", "rm", image)
        run("rbd", "import", "source", image + "p" * (kind == "clone"),
            *{"no map": ["--image-feature", "layering"], "small objects": ["--object-size", "32K"],
              "striped": ["--stripe-unit", "128K", "--stripe-count", 3]}.get(kind, []))
        if kind == "clone":
            run("rbd", "snap", "create", f"{image}p@base")
            run("rbd", "clone", "--rbd-default-clone-format", 2, f"{image}p@base", image)
        server, contents = gateway("a"), {}

        def change():
            host = Host(server)
            for _ in range(6):
                count = choose.choice([1, 8, 200, 1024, 8192])
                lba = choose.choice([choose.randrange(32768 - count), choose.randrange(4) * 8192,
                                     choose.randrange(1, 5) * 8192 - count])
                kind = choose.choice(["write", "zero", "discard"])
                if kind == "write":
                    assert host.write(lba, os.urandom(512 * min(count, 256))) == 0
                elif kind == "zero":
                    assert host.io.status(blocks(0x08, lba, count, 1 << 25)) == 0
                else:
                    assert host.io.status(command(DSM, 1, 0, 4),
                                          struct.pack("<4xIQ", count, lba)) == 0
            leave(server, host)

        def check(name):
            server.ctl("rollback", f"disk@{name}")
            assert exported(image) == contents[name]

        for name in "abcd":
            server.ctl("snapshot", f"disk@{name}")
            contents[name] = exported(image)
            change()
            check(choose.choice(list(contents)))
            change()
        server.ctl("clone", "disk@c", "copy=copy.img")
        assert Path("copy.img").read_bytes() == contents["c"]
        for name in "bd":
            assert server.stop() == 0
            run("rbd", "snap", "rollback", f"{image}@{name}")
            server = gateway("a")
            check("c")
        assert server.stop() == 0
        run("rbd", "resize", "--allow-shrink", "--size", "5M", image)
        run("rbd", "resize", "--size", "16M", image)
        server = gateway("a")
        check("a")


def test_a_pool_makes_grows_clones_and_deletes_images(serve, image):
    run("rbd", "namespace", "create", "rbd/vms")
    pools = [{"name": "ceph", "path": "rbd:rbd/vms", "quota": "40M"},
             {"name": "tank", "path": "tank"}]
    server, caller = api.start(serve, pools=pools)
    name = caller.create("vm", "8M", "ceph", allow=["127.0.0.1"])["source"].removeprefix("rbd:")
    assert disk_of(server, "vm").write(1, data := os.urandom(512)) == 0
    caller.expect(201, "PUT", "volumes/vm/snapshots/s")
    assert disk_of(server, "vm").write(1, bytes(512)) == 0
    caller.expect(200, "PATCH", "volumes/vm", {"size": "16M"})
    assert exported(name) == bytes(16 * MIB)
    copy = caller.create("copy", pool="ceph", cloned_from="vm@s")["source"].removeprefix("rbd:")
    caller.create("file", cloned_from="vm@s", allow=["127.0.0.1"])
    caller.expect(201, "PUT", "volumes/file/snapshots/s")
    caller.expect(400, "PUT", "volumes/back", {"pool": "ceph", "cloned_from": "file@s"})
    assert caller.refusal("PATCH", "volumes/vm", {"size": "40M"}) == (507, "quota_exceeded")
    assert caller.get("pools/ceph")["provisioned_bytes"] == 24 * MIB
    other = serve("--gateway", "b", "--state-dir", "b", f"rbd:{name}")
    assert caller.refusal("DELETE", "volumes/vm?force=true") == (409, "busy")
    assert other.stop() == 0
    caller.expect(204, "DELETE", "volumes/vm?force=true")
    assert exported(copy) == (bytes(512) + data).ljust(8 * MIB, b"\0")
    assert disk_of(server, "file").read(1) == data
    caller.expect(204, "DELETE", "volumes/copy")
    objects = run("rados", "-p", "rbd", "-N", "vms", "ls").stdout.split()
    assert not [each for each in objects if "." in each and each != "ferry.gateways"]
