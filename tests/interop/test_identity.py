"""Which disk a file is, and who may have it."""
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import NQN, ROOT, await_true, ferry_json, needs_root, refusal, run

OTHER_UUID = "0e1c6e0a-52d5-4f0c-9a0b-1c1f0f6d2a11"


@pytest.fixture
def identity(serve):
    def of(*arguments):
        server = serve(*arguments, nqn=None)
        info = ferry_json("info", server.url())
        assert server.stop() == 0 and info["uuid"] == server.uuid
        return {"nqn": server.volumes[0]["nqn"], "log": server.log,
                **{key: info[key] for key in ("uuid", "nguid", "serial")}}

    run("truncate", "-s", "1M", "disk.img")
    return of


def all_differ(a, b):
    return all(a[key] != b[key] for key in ("uuid", "nguid", "serial", "nqn"))


def replace_file():
    shutil.copy("disk.img", "copy")
    os.rename("copy", "disk.img")


def records():
    return sorted(Path("state/ferry/volumes").glob("*/*"))


def test_it_survives_a_kill_a_link_a_resize_and_a_move(serve, identity):
    first = identity("disk.img")
    serve("disk.img").stop(signal.SIGKILL)
    os.symlink("disk.img", "link")
    os.truncate("disk.img", 2 << 20)
    assert identity("./disk.img") == identity("disk=link") == first
    os.rename("disk.img", b"caf\xe9.img")
    assert identity(os.fsdecode(b"disk=caf\xe9.img")) == first and len(records()) == 1


def test_two_servers_with_the_same_arguments_differ(identity):
    first = identity("disk.img")
    shutil.rmtree("state")
    replace_file()
    assert all_differ(first, identity("disk.img"))
    assert all_differ(identity("mem:1M"), identity("mem:1M"))


def test_another_file_under_the_name_is_another_disk_until_it_adopts(identity):
    first = identity("disk.img")
    replace_file()
    second = identity("disk.img")
    assert all_differ(first, second) and f"--adopt-identity {first['uuid']}" in second["log"]
    for flag in (["--adopt-identity", first["uuid"].upper()],) * 2 + ([],):
        assert identity(*flag, "disk.img") == first
    assert len(records()) == 1
    shutil.rmtree("state")
    assert identity("--adopt-identity", first["uuid"], "disk.img") == first


def test_a_file_made_anew_differs_even_on_the_same_inode(identity):
    first = identity("disk.img")
    os.unlink("disk.img")
    assert all_differ(first, identity("--size", "1M", "disk.img"))


@needs_root
def test_a_device_keeps_its_identity_under_another_number(identity):
    def attach(path):
        return run("losetup", "--find", "--show", path).stdout.strip()

    run("truncate", "-s", "1M", "other.img")
    devices = [attach("disk.img")]
    try:
        first = identity(f"disk={devices[0]}")
        devices.append(attach("disk.img"))
        assert identity(f"disk={devices[1]}") == first
        run("losetup", "--detach", devices.pop(0))
        devices.append(attach("other.img"))
        assert all_differ(first, identity(f"disk={devices[1]}"))
    finally:
        run("losetup", "--detach", *devices)


@pytest.mark.parametrize("sample", sorted((ROOT / "tests/samples").glob("record-v*.json")),
                         ids=lambda path: path.stem)
def test_a_record_of_each_version_opens(identity, sample):
    stored = json.loads(sample.read_text())
    os.makedirs("state/ferry/volumes/0123456789abcdef")
    shutil.copy(sample, f"state/ferry/volumes/0123456789abcdef/{stored['uuid']}.json")
    opened = identity("--adopt-identity", stored["uuid"], "disk.img")
    assert all(opened[key] == stored[key] for key in ("uuid", "nguid", "serial"))
    assert json.loads(records()[0].read_text()).keys() >= stored.keys()


def test_names_that_hosts_have_stored_never_change(identity):
    assert identity("--adopt-identity", OTHER_UUID, "disk.img") == {
        "uuid": OTHER_UUID, "nguid": "6e1c6e0a52d54f0c9a0b1c1f0f6d2a11", "log": "",
        "serial": "0e1c6e0a52d54f0c9a0b", "nqn": "nqn.2026-12.ferry:disk-0e1c6e0a52d5"}


@pytest.mark.parametrize("change, cause", [
    (lambda text: text[:40], "damaged"), (lambda text: "", "damaged"),
    (lambda text: text.replace('"version": 1', '"version": 2'), "newer ferry")])
def test_a_bad_record_stops_only_its_own_export_and_is_kept(serve, identity, change, cause):
    identity("disk.img")
    record = records()[0]
    record.write_text(text := change(record.read_text()))
    message = refusal("serve", "disk.img", status=1)
    assert cause in message and record.name in message and record.read_text() == text
    server = serve("--size", "1M", "other.img", "disk.img", nqn=None)
    assert cause in server.log and record.read_text() == text
    assert [volume["state"] for volume in server.volumes] == ["serving", "waiting"]
    assert ferry_json("info", server.url())["size_bytes"] == 1 << 20


def test_a_second_writer_is_refused(serve):
    server = serve("--size", "1M", "disk.img")
    for command in (["serve", "disk.img"], ["serve", "--read-only", "disk.img"],
                    ["copy", server.url(), "disk.img"]):
        assert "is locked" in refusal(*command, status=1)
    assert "lock" in run("qemu-io", "-f", "raw", "-c", "write 0 512", "disk.img", status=1).stderr
    assert server.stop() == 0
    assert "named twice" in refusal("serve", "a=disk.img", "b=disk.img", status=1)


def test_readers_share_a_file_but_keep_writers_out(serve):
    run("truncate", "-s", "1M", "disk.img")
    assert serve("--read-only", "disk.img").uuid == serve("--read-only", "disk.img", nqn=NQN).uuid
    run("qemu-io", "-r", "-f", "raw", "-c", "read 0 512", "disk.img")
    assert "lock" in run("qemu-io", "-f", "raw", "-c", "write 0 512", "disk.img", status=1).stderr
    assert "is locked" in refusal("serve", "disk.img", status=1)


def test_a_file_that_qemu_has_open_is_refused():
    run("truncate", "-s", "1M", "disk.img")
    with subprocess.Popen(["qemu-io", "-f", "raw", "disk.img"], stdin=subprocess.PIPE,
                          stdout=subprocess.DEVNULL):
        await_true(lambda: f":{os.stat('disk.img').st_ino} " in Path("/proc/locks").read_text())
        assert "QEMU" in refusal("serve", "disk.img", status=1)
        assert "QEMU" in refusal("serve", "--read-only", "disk.img", status=1)
