"""Plans, renames and settings; and that names and numbers stay with their disks and addresses."""
import os
import resource
import shutil
import signal
import struct
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest

import iscsi_peer as scsi
from harness import IQN, MIB, NQN, await_true, ferry, needs_root, on_a_terminal, refusal, run
from peer import HOST_NQN, Host
from storage import ext4, loop_device
from test_config import member, write
from test_scsi import designators

SHARED = ["--target", IQN, "--subsystem", NQN]


def known_as(server):
    return {name: [volume[key] for key in ("uuid", "nqn", "nsid", "iqn", "lun")]
            for name, volume in server.listed().items()}


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*")
            if path.is_file() and not path.parts[0].startswith("tmp") and path.suffix != ".yaml"}


def restarted(serve, server, *arguments):
    server.stop(signal.SIGKILL)
    return serve(*arguments, nqn=None)


def test_a_plan_shows_old_and_new_values_and_the_hosts_that_it_cuts_off(serve):
    server = serve("--config", write(member("a", size="16M"), member("b")), nqn=None)
    host = Host(server)
    write(member("a", size="16G", **{"bandwidth-limit": "100M"}), allow="192.0.2.7")
    assert ferry("ctl", "apply", "--dry-run", "ferry.yaml").stdout.splitlines() == [
        "change the server: allow localhost -> 192.0.2.7",
        "change a: bandwidth-limit none -> 100M; size 16M -> 16G",
        f"  cuts off {HOST_NQN} at 127.0.0.1", "remove b", f"  cuts off {HOST_NQN} at 127.0.0.1"]
    assert host.flush() == 0 and os.path.getsize("a.img") == 16 * MIB


@pytest.mark.parametrize("change", [["remove", "a"], ["set", "--allow", "192.0.2.7", "a"],
                                    ["set", "--read-only", "a"]])
def test_a_terminal_is_asked_before_a_host_is_cut_off(serve, change):
    server = serve("mem:1M", nqn=None)
    server.ctl("add", "--size", "1M", "--nqn", NQN, "a.img")
    host = Host(server)
    for answer in (b"\n", b"no\n"):
        status, shown = on_a_terminal("ctl", *change, answer=answer)
        assert status == 1 and f"cuts off {HOST_NQN} at 127.0.0.1" in shown and host.flush() == 0
    assert on_a_terminal("ctl", "set", "--iops-limit", "9000", "a", answer=b"")[0] == 0
    assert on_a_terminal("ctl", *change, answer=b"Yes\n")[0] == 0
    host.io.ending()


def test_yes_skips_the_question(serve):
    server = serve("--size", "1M", "disk.img")
    host = Host(server)
    assert "Go ahead" not in on_a_terminal("ctl", "--yes", "remove", "disk", answer=b"")[1]
    host.io.ending()


@pytest.mark.parametrize("sharing", [[], SHARED])
def test_a_renamed_volume_keeps_its_hosts_and_all_that_they_know_it_by(serve, sharing):
    server = serve("mem:1M", nqn=None)
    for name in "ab":
        server.ctl("add", "--size", "1M", *sharing, f"{name}.img")
    before = known_as(server)
    host = Host(server, nqn=before["b"][1])
    assert "another volume named 'a'" in refusal("ctl", "rename", "b", "a", status=1)
    assert ferry("ctl", "rename", "b", "Été").stdout == "change été: name b -> été\n"
    assert host.write(0, b"b" * 512, nsid=before["b"][2]) == 0
    server.ctl("add", "--size", "1M", *sharing, "b=new.img")
    after = known_as(server)
    assert after["été"] == before["b"] and after["b"][1:3] != before["b"][1:3]
    ferry("info", server.url("rnbd", 2))
    server = restarted(serve, server, "--state-dir", "state/ferry/.")
    assert known_as(server) == {name: after[name] for name in ("a", "b", "été")}


@pytest.mark.parametrize("running", [True, False])
def test_volumes_that_swap_names_in_the_file_keep_what_hosts_know(serve, running):
    def describe(*names):
        return write(*({**volume, "name": name} for name, volume in zip(names, [
            member("a"), member("b"), {"source": "c.img", "size": "1M"}])))

    server = serve("--config", describe("a", "b", "c"), nqn=None)
    before = known_as(server)
    if running:
        host = Host(server)
        server.ctl("apply", describe("b", "c", "a"))
        assert host.flush() == 0
    else:
        server = restarted(serve, server, "--config", describe("b", "c", "a"))
    expected = {"b": before["a"], "c": before["b"], "a": before["c"]}
    assert known_as(server) == expected
    assert known_as(restarted(serve, server, "--config", "ferry.yaml")) == expected


def test_a_file_that_is_moved_or_added_again_keeps_its_numbers(serve):
    server = serve("--config", write(member("a"), member("b")), nqn=None)
    server.ctl("add", "--size", "1M", *SHARED, "c.img")
    before = known_as(server)
    server.ctl("remove", "c")
    server.stop()
    os.rename("a.img", "z.img")
    server = serve("--config", write(member("b"), member("z")), nqn=None)
    server.ctl("add", *SHARED, "again=c.img")
    assert known_as(server) == {"z": before["a"], "b": before["b"], "again": before["c"]}


def test_a_lun_that_one_host_had_is_not_given_to_another_disk(serve):
    seen = {"visible-to": [{"host": scsi.INITIATOR, "lun": 2}]}
    server = serve("--config", write(member("z"), member("a", **seen)), nqn=None)
    server.disks += [scsi.Session(server), scsi.Session(server, name=scsi.INITIATOR + "2")]
    assert [each["volumes"] for each in server.ctl("sessions")["sessions"]] == [["z", "a"], ["z"]]
    clash = write(member("z"), member("a", **seen), member("b", lun=2))
    assert scsi.INITIATOR in refusal("ctl", "apply", clash, status=2)
    server.ctl("apply", write(member("z"), member("b")))
    assert server.listed()["b"]["lun"] == 3


def test_files_keep_their_identities_and_numbers_when_the_state_is_lost(serve):
    alone = {"source": "alone.img", "size": "1M"}
    server = serve("--config", write(*map(member, "abc"), alone), nqn=None)
    server.ctl("apply", write(member("c"), member("a"), {**alone, "name": "renamed"}))
    before = known_as(server)
    server.stop()
    shutil.rmtree("state")
    run("cp", "-a", "alone.img", "copy.img")
    write(member("new"), member("c"), member("a"), {**alone, "name": "renamed"},
          {"source": "copy.img"})
    after = known_as(serve("--config", "ferry.yaml", nqn=None))
    assert {name: after[name] for name in before} == before
    assert after["new"][4] == 3 and after["copy"][0] != after["renamed"][0]


@needs_root
def test_devices_are_not_numbered_anew_when_the_state_is_lost(serve, keep):
    for name in "ab":
        Path(name).write_bytes(name.encode() * MIB)
    volumes = [{"source": keep(loop_device(name)), "target": IQN} for name in "ab"]
    assert "give each volume its 'lun'" in refusal("serve", "--config", write(*volumes), status=2)
    numbered = write(*({**volume, "lun": 5 - lun} for lun, volume in enumerate(volumes)))
    assert serve("--config", numbered, nqn=None).stop() == 0
    server = serve("--config", write(*volumes), nqn=None)
    assert [volume["lun"] for volume in server.volumes] == [5, 4]


@pytest.mark.parametrize("running", [True, False])
def test_ports_follow_their_addresses(serve, running):
    def describe(*last_bytes):
        return write(member("a"), listen=[f"127.0.0.{byte}" for byte in last_bytes])

    def port_of(byte):
        session = scsi.Session(server, host=f"127.0.0.{byte}")
        return struct.unpack(">I", designators(session)[0x15])[0], session.write(0, bytes(512))

    server = serve("--config", describe(1, 2, 3), nqn=None)
    server.ctl("path", "a", "127.0.0.3", "standby")
    standby = scsi.check(0x02040B)
    if running:
        server.ctl("apply", describe(4, 3, 2))
    else:
        server = restarted(serve, server, "--config", describe(4, 3, 2))
    assert [port_of(byte) for byte in (2, 3, 4)] == [(2, 0), (3, standby), (4, 0)]
    groups = scsi.Session(server, host="127.0.0.2").ok(struct.pack(">BB4xI", 0xA3, 0x0A, 99),
                                                       length=99)
    assert list(struct.iter_unpack(">BxH6xH", groups[4:])) == [(0, 2, 2), (2, 3, 3), (0, 4, 4)]


def test_names_keep_their_letters_and_never_meet(serve):
    server = serve("диск1=mem:1M", "ТОМ1=mem:2M", "数据=mem:3M", "my_disk=mem:4M", nqn=None)
    assert list(server.listed()) == ["диск1", "том1", "数据", "my-disk"]
    assert all(volume["nqn"].isascii() for volume in server.volumes)
    assert len({volume["iqn"] for volume in server.volumes}) == 4
    ferry("info", server.url("rnbd", 2))
    server.ctl("add", unicodedata.normalize("NFD", "Café=mem:1M"))
    for other in ("备份", "1", "my disk", "cafe"):
        assert not server.ctl("remove", other)["removed"]
    assert "another volume" in refusal("ctl", "add", "my+disk=mem:4M", status=1)
    for name in ("Том1", " CAFÉ\r", "My_Disk"):
        assert server.ctl("remove", name)["removed"]
    assert list(server.listed()) == ["диск1", "数据"]


def test_set_changes_an_added_volume_s_access_and_limits_for_good(serve):
    Path("secret").write_text("sixteen-letters!")
    server = serve("flag=mem:1M", nqn=None)
    server.ctl("add", "--size", "1M", "--nqn", NQN, "--bandwidth-limit", "9G", "a.img")
    host = Host(server)
    server.ctl("set", "--allow", HOST_NQN, "--allow", "192.0.2.0/24", "--iops-limit", 5000, "a")
    assert host.flush() == 0
    for mistake, cause in ((["--allow", "192.0.2.5/2", "a"], "host bits"), (["a"], "what to set"),
                           (["--size", "2M", "a"], "cannot be set"),
                           (["--iops-limit", 1, "flag"], "on the command line")):
        assert cause in refusal("ctl", "set", *mistake, status=2)
    server.ctl("set", "--unset", "bandwidth-limit", "a")
    server = restarted(serve, server, "flag=mem:1M")
    volume = server.listed()["a"]
    assert (volume["allow"], volume["iops_limit"], volume["bandwidth_limit"]) == (
        [HOST_NQN, "192.0.2.0/24"], 5000, 0)
    ferry("info", server.url("iscsi", 1), status=1)
    server.ctl("set", "--allow", "any", "--chap-user", "u", "--chap-secret-file", "secret", "a")
    assert "any (secret)" in ferry("ctl", "list").stdout and server.listed()["a"]["nqn"] is None


def test_list_shows_the_space_used(serve):
    server = serve("--size", "64M", "disk.img")
    host = Host(server)
    assert [host.write(lba, b"x" * 4096) for lba in range(0, 2048, 8)] == [0] * 256
    assert host.flush() == 0 and MIB <= server.listed()["disk"]["used_bytes"] < 2 * MIB
    assert " 64 MiB " in ferry("ctl", "list").stdout


def test_an_added_file_that_exists_is_announced_and_can_be_deleted(serve):
    server = serve("--size", "1M", "flag.img", nqn=None)
    before = files()
    assert ferry("ctl", "add", "--size", "1M", "--protection", 1, "a.img").stderr == ""
    uuid = server.listed()["a"]["uuid"]
    server.ctl("remove", "a")
    assert "a.img exists" in ferry("ctl", "add", "--size", "2M", "a.img").stderr
    assert os.path.getsize("a.img") == MIB
    assert on_a_terminal("ctl", "remove", "--delete", "a", answer=b"n\n")[0] == 1
    assert "only an added volume" in refusal("ctl", "remove", "--delete", "flag", status=2)
    server.ctl("remove", "--delete", "a")
    assert files() == before
    assert server.ctl("add", "--size", "1M", "a.img")["volume"]["uuid"] != uuid


@pytest.mark.parametrize("fault", ["source", "listen", "lock"])
def test_a_refused_file_has_grown_made_and_closed_nothing(serve, fault):
    server = serve("--config", write(member("a"), member("b"), member("c")), nqn=None)
    serve("--state-dir", "other", "--size", "1M", "locked.img")
    host, before = Host(server), files()
    more = {"source": [{"source": "missing.img"}], "lock": [{"source": "locked.img"}]}
    write(member("a", size="2M"), member("b", protection=1), member("new", protection=1),
          *more.get(fault, []), **({"listen": "192.0.2.99", "allow": "any"}
                                   if fault == "listen" else {}))
    refusal("ctl", "apply", "ferry.yaml", status=1)
    assert files() == before and [host.write(0, bytes(512), nsid=n) for n in (1, 2, 3)] == [0] * 3


def test_the_file_cannot_push_out_an_added_volume(serve):
    server = serve("--config", write(), nqn=None)
    server.ctl("add", "--size", "1M", "vm=added.img")
    assert "has been added" in refusal("ctl", "apply", write(member("vm")), status=2)
    server.ctl("apply", write({"name": "vm", "source": "added.img"}))
    assert server.listed()["vm"]["origin"] == "file"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("typo", ["volumes:\n", "volume: []\n", None])
def test_a_faulty_file_fails_a_reload_and_a_restart_serves_the_last_good_one(serve, typo, encoding):
    good = Path(write(member("a"), member("b"))).read_text()
    Path("ferry.yaml").write_text(good, encoding)
    server = serve("--config", "ferry.yaml", nqn=None)
    before = known_as(server)
    Path("ferry.yaml").write_text(typo) if typo else os.remove("ferry.yaml")
    assert "ferry.yaml" in refusal("ctl", "reload", status=2 if typo else 1)
    server = restarted(serve, server, "--config", "ferry.yaml")
    assert known_as(server) == before and "the last good configuration" in server.log
    assert "ferry.yaml" in server.ctl("list")["config_problem"]
    write(member("a"))
    assert ferry("ctl", "reload").stdout == "remove b\n"
    assert server.ctl("list")["config_problem"] is None


def test_what_ctl_has_done_outlasts_a_restart_until_the_file_changes(serve):
    shutil.copy(write(member("a"), member("b"), member("c")), "other.yaml")
    server = serve("--config", write(member("a")), nqn=None)
    server.ctl("apply", "other.yaml")
    before = known_as(server)
    server.ctl("remove", "b")
    server = restarted(serve, server, "--config", "ferry.yaml")
    assert list(server.listed()) == ["a", "c"]
    server = restarted(serve, server, "--config", write(member("b"), member("a")))
    assert known_as(server) == {name: before[name] for name in "ab"}


@pytest.mark.parametrize("name", ["filed", "added"])
def test_a_volume_is_removed_when_no_descriptor_is_left(serve, name):
    server = serve("--config", write(member("filed")), nqn=None)
    server.ctl("add", "--size", "1M", *SHARED, "added.img")
    server = restarted(serve, server, "--config", "ferry.yaml")
    taken = set(map(int, os.listdir(f"/proc/{server.process.pid}/fd")))
    limit = min(set(range(len(taken) + 1)) - taken)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    assert server.ctl("remove", name)["removed"]
    assert name not in restarted(serve, server, "--config", "ferry.yaml").listed()


@needs_root
def test_a_volume_is_removed_and_the_server_restarts_with_the_state_directory_full(serve):
    os.mkdir("state")
    run("mount", "-t", "tmpfs", "-o", "size=256K", "none", "state")
    try:
        server = serve("--config", write(member("a")), nqn=None)
        for name in "bc":
            server.ctl("add", "--size", "1M", *SHARED, f"{name}.img")
        before = known_as(server)
        run("dd", "if=/dev/zero", "of=state/ballast", status=1)
        assert "No space" in refusal("ctl", "rename", "c", "d", status=1)
        assert server.ctl("remove", "b")["removed"] and server.ctl("reload")["changes"] == []
        server = restarted(serve, server, "--config", "ferry.yaml")
        assert known_as(server) == {name: before[name] for name in "ac"} and server.stop() == 0
    finally:
        run("umount", "--lazy", "state")


def test_no_new_number_is_given_while_a_stored_one_is_unknown(serve):
    serve("--config", write(member("a"), member("b")), nqn=None).stop()
    Path("state/ferry/exports/a.json").write_text("{")
    server = serve("--config", write(member("b"), member("c")), nqn=None)
    assert [volume["lun"] for volume in server.volumes] == [1, None]
    server.ctl("remove", "a")
    await_true(lambda: server.listed()["c"]["state"] == "serving")


def test_the_folder_of_a_missing_file_is_watched_until_the_file_is_served(serve):
    def is_watched():
        infos = Path(f"/proc/{server.process.pid}/fdinfo").iterdir()
        with suppress(OSError):
            return any(f" ino:{os.stat('later').st_ino:x} " in info.read_text() for info in infos)

    os.mkdir("later")
    server = serve("--config", write({"source": "later/disk.img"}), nqn=None)
    await_true(is_watched)
    run("truncate", "--size", "1M", "disk.img")
    os.rename("disk.img", "later/disk.img")
    await_true(lambda: server.listed()["disk"]["state"] == "serving")
    await_true(lambda: is_watched() is False)


def test_a_read_only_file_keeps_its_number_when_the_state_is_lost(serve):
    run("truncate", "--size", "1M", "a.img", "b.img")
    a, b = (member(name, **{"read-only": True}) for name in "ab")
    serve("--config", write(a, b), nqn=None).stop()
    shutil.rmtree("state")
    assert [each["lun"] for each in serve("--config", write(b, a), nqn=None).volumes] == [1, 0]


@needs_root
def test_a_mark_costs_a_sparse_file_no_block(serve, keep):
    keep(ext4("mount"))
    path = "mount/a-name-of-middling-length.img"
    serve("--size", "1M", *SHARED, path, nqn=None)
    assert os.listxattr(path) == ["user.ferry"] and os.stat(path).st_blocks == 0
