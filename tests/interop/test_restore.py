"""Disks and their state, restored from one backup, and ferry adopt."""
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from harness import ROOT, await_true, ferry, ferry_json, needs_root, refusal, run
from iscsi_peer import Session
from peer import ACQUIRE, REGISTER, Host

STATE = Path("state/ferry")
DISK = "disks/vm.img"
NOBODY = 65534
PERSIST = 3 << 30
WAYS = {"tar": "tar cf backup disks state && rm -r disks state && tar xf backup",
        "tar over the originals": "tar cf backup disks state && tar xf backup",
        "cp -a": "mkdir old && mv disks state old && cp -a old/state old/disks .",
        "cp -r": "mkdir old && mv disks state old && cp -r old/disks old/state ."}


@pytest.fixture(autouse=True)
def disk():
    os.mkdir("disks")
    run("truncate", "-s", "1M", DISK)


@pytest.fixture
def uuid_of(serve):
    def once(*arguments):
        server = serve(*arguments, nqn=None)
        assert server.stop() == 0
        return server.uuid
    return once


def restore(way="tar"):
    run("sh", "-ec", WAYS[way])


def replace_disk():
    shutil.copy(DISK, "copy")
    os.rename("copy", DISK)


def records():
    return sorted(STATE.glob("volumes/*/*.json"))


def stored():
    return {path: os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            for path in STATE.glob("volumes/**/*")}


def adopted(*arguments):
    return [disk["uuid"] for disk in ferry_json("adopt", *arguments)["adopted"]]


def as_the_first_release_wrote():
    """Gives the one record the keys and the identity of that release's sample."""
    path, = records()
    sample = json.loads((ROOT / "tests/samples/record-v1-reserved.json").read_text())
    sample["source"] = json.loads(path.read_text())["source"]
    path.unlink()
    path.with_stem(sample["uuid"]).write_text(json.dumps(sample))
    return sample["uuid"]


@pytest.mark.parametrize("way", WAYS)
def test_it_stops_and_names_the_command_that_adopts_them(serve, way):
    server = serve("--protection", "1", DISK)
    host = Host(server)
    assert Session(server).write(0, data := b"QFI\xfb".ljust(512, b"x")) == 0
    assert host.reserve(REGISTER, PERSIST, 0, 7) == 0 and host.reserve(ACQUIRE, 1 << 8, 7) == 0
    assert server.stop() == 0
    restore(way)
    before = stored()
    command = f"ferry adopt --state-dir {STATE.resolve()}"
    assert command in refusal("serve", DISK, status=1)
    assert adopted("--dry-run") == [server.uuid] and stored() == before
    assert ferry(*command.split()[1:]).stdout == \
        f"Adopted {Path(DISK).resolve()} as {server.uuid}\n"
    assert adopted() == [] and len(stored()) == len(before)
    again = serve(DISK)
    assert again.uuid == server.uuid and json.loads(records()[0].read_text())["protection"] == 1
    assert Host(again).report() == (1, {7: True}) and Session(again).read(0, 1) == data


@pytest.mark.parametrize("way", WAYS)
def test_state_of_the_first_release_is_known_to_be_restored(uuid_of, way):
    uuid_of(DISK)
    uuid = as_the_first_release_wrote()
    restore(way)
    assert "ferry adopt" in refusal("serve", DISK, status=1)
    assert adopted() == [uuid] and uuid_of(DISK) == uuid
    assert len(json.loads(records()[0].read_text())["reservations"]["registrants"]) == 2


def test_state_of_the_first_release_shows_any_copy_once_it_has_been_served(uuid_of):
    uuid_of(DISK)
    uuid = as_the_first_release_wrote()
    assert uuid_of(DISK) == uuid
    run("sh", "-ec", "mv state old && cp -r old state")
    replace_disk()
    assert adopted() == [uuid]


def test_a_file_that_replaced_another_under_live_state_is_a_new_disk(uuid_of):
    uuid_of(DISK)
    first = as_the_first_release_wrote()
    uuid_of("mem:1M")  # File times move in ticks, and the copy has to be born in a later one.
    replace_disk()
    assert adopted() == [] and (second := uuid_of(DISK)) != first
    replace_disk()
    assert adopted() == [] and uuid_of(DISK) not in (first, second)


def test_moved_state_serves_the_same_disks_and_is_then_live(uuid_of):
    first = uuid_of(DISK)
    run("sh", "-ec", "mv state old && cp -a old state")
    assert adopted() == [] and uuid_of(DISK) == first
    replace_disk()
    assert uuid_of(DISK) != first


def test_the_disk_that_was_served_last_at_a_path_is_the_one_adopted(uuid_of):
    first = uuid_of(DISK)
    os.link(DISK, "first")
    replace_disk()
    assert uuid_of(DISK) != first
    os.rename("first", DISK)
    assert uuid_of(DISK) == first
    restore("cp -r")
    assert adopted() == [first] and uuid_of(DISK) == first


@pytest.mark.parametrize("way", ["folder", "uuid", "blank"])
def test_a_restored_file_can_be_a_new_disk(uuid_of, way):
    first = uuid_of(DISK)
    restore()
    flags = ["--adopt-identity", "0e1c6e0a-52d5-4f0c-9a0b-1c1f0f6d2a11"] if way == "uuid" else []
    if way == "folder":
        shutil.rmtree(STATE / refusal("serve", DISK, status=1).split()[-2])
    if way == "blank":
        os.unlink(DISK)
    assert uuid_of("--size", "1M", *flags, DISK) != first and adopted() == []


def test_a_waiting_server_takes_them_up(serve):
    odd = os.fsdecode(b"disks/caf\xe9 1.img")
    arguments = ("--state-dir", "state/it's here", "--size", "1M", DISK, f"odd={odd}", "mem:1M")
    server = serve(*arguments, nqn=None)
    uuids = [volume["uuid"] for volume in server.volumes[:2]]
    assert server.stop() == 0
    restore()
    server = serve(*arguments, nqn=None)
    assert [volume["state"] for volume in server.volumes] == ["waiting", "waiting", "serving"]
    command = shlex.split(server.log.split("run: ferry ")[1].split(" (or")[0])
    assert sorted(adopted(*command[1:])) == sorted(uuids)
    await_true(lambda: [volume.get("uuid") for volume in ferry_json(
        "ctl", *command[1:], "list")["volumes"][:2]] == uuids, interval_s=0.1)


def test_a_damaged_record_or_a_missing_file_does_not_stop_the_others(uuid_of):
    uuid = uuid_of(DISK)
    damaged = uuid_of("--size", "1M", "disks/damaged.img")
    uuid_of("--size", "1M", "disks/missing.img")
    restore()
    os.unlink("disks/missing.img")
    next(STATE.glob(f"volumes/*/{damaged}.json")).write_text("{")
    done = ferry("adopt", status=1)
    assert done.stdout.split()[-1] == uuid and done.stdout.count("\n") == 1
    assert damaged in done.stderr and done.stderr.count("\n") == 1
    assert "check --state-dir" in refusal("adopt", "--state-dir", "nowhere", status=1)


@needs_root
def test_root_keeps_the_owner(uuid_of):
    uuid = uuid_of(DISK)
    restore()
    run("chown", "-hR", f"{NOBODY}:{NOBODY}", "state")
    os.chmod(".", 0o700)
    assert adopted("--state-dir", STATE.resolve()) == [uuid]
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in stored()} == {(NOBODY, NOBODY)}


@needs_root
def test_the_file_behind_a_loop_device_is_adopted(uuid_of):
    def through_a_loop(action):
        device = run("losetup", "--find", "--show", DISK).stdout.strip()
        try:
            return action(device)
        finally:
            run("losetup", "--detach", device)

    uuid = through_a_loop(uuid_of)
    restore()
    assert "ferry adopt" in through_a_loop(lambda device: refusal("serve", device, status=1))
    assert adopted() == [uuid] and through_a_loop(uuid_of) == uuid
