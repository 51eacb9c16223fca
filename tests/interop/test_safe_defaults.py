"""Changes that would lose data or cross disks if they were simply carried out."""
import errno
import json
import os
import shlex
import shutil
import stat
import uuid
from pathlib import Path

import pytest

import rnbd_peer
from disks import BLOCK, attach, stored
from harness import FERRY, IQN, MIB, NQN, ROOT, ferry, ferry_json, needs_root, refusal, run
from storage import loop_device

A, B = b"a" * BLOCK, b"b" * BLOCK


def config(*volumes):
    Path("ferry.yaml").write_text(json.dumps({"volumes": volumes}))
    return "ferry.yaml"


def refused(*arguments):
    done = ferry("ctl", *arguments, status=None)
    assert done.returncode in (1, 2), done.stderr
    return done.stderr


@pytest.mark.parametrize("way", ["iscsi", "rnbd"])
def test_a_host_that_was_told_of_no_cache_is_written_through_until_it_flushes(serve, way):
    assert serve("--write-cache", "off", "--size", "1M", "disk.img").stop() == 0
    assert serve("disk.img").stop() == 0
    server = serve("disk.img", faults={})
    durable = server.faults / "durable"
    durable.write_bytes(bytes(MIB))
    disk = attach(server, way)
    assert disk.write(0, A) == 0 and stored(durable, 0) == A
    assert disk.flush() == 0 and disk.write(0, B) == 0 and stored(durable, 0) == A


def test_a_disk_keeps_its_block_size(serve):
    server = serve("--config", config({"source": "disk.img", "size": "1M", "block-size": 4096}),
                   nqn=None)
    assert "--block-size 4096" in refused("apply", config({"source": "disk.img",
                                                           "block-size": 512}))
    assert server.ctl("apply", config({"source": "disk.img"}))["changes"] == []
    assert server.stop() == 0
    assert "--block-size 4096" in refusal("serve", "--block-size", 512, "disk.img", status=1)
    server = serve("disk.img")
    assert ferry_json("info", server.url())["block_size"] == 4096 and server.stop() == 0
    assert serve("--adopt-identity", uuid.uuid4(), "disk.img").volumes[0]["block_size"] == 512


def test_a_file_that_is_being_copied_into_place_waits(serve):
    first = serve("--config", config({"source": "disk.img", "size": "1M"}), nqn=None)
    assert first.stop() == 0
    Path("disk.img").write_bytes(A * 8)
    server = serve("--config", "ferry.yaml", nqn=None)
    assert "shorter" in server.volumes[0]["problem"] and os.path.getsize("disk.img") == 8 * BLOCK
    os.truncate("disk.img", MIB)
    assert server.stop() == 0
    server = serve("--config", "ferry.yaml", nqn=None)
    assert server.uuid == first.uuid and server.stop() == 0
    os.truncate("disk.img", MIB // 2)
    assert serve("--adopt-identity", first.uuid, "disk.img").stop() == 0
    assert serve("disk.img").uuid == first.uuid


def test_a_record_with_a_size_and_a_former_cache_setting_opens(serve):
    assert serve("--size", "1M", "disk.img").stop() == 0
    path, = Path("state/ferry/volumes").glob("*/*.json")
    sample = json.loads((ROOT / "tests/samples/record-v1-sized.json").read_text())
    path.write_text(json.dumps({**sample, "source": json.loads(path.read_text())["source"]}))
    assert serve("disk.img").stop() == 0 and json.loads(path.read_text())["was_uncached"]
    path.write_text(json.dumps({**sample, "source": json.loads(path.read_text())["source"]}))
    os.truncate("disk.img", MIB // 2)
    assert "shorter than the 1 MiB" in refusal("serve", "disk.img", status=1)


@pytest.mark.parametrize("address", [{"iqn": IQN}, {"nqn": NQN}, {"target": IQN, "lun": 0}],
                         ids=lambda address: next(iter(address)))
def test_another_disk_does_not_get_a_volumes_address(serve, address):
    run("truncate", "-s", "1M", "disk.img", "other.img")
    server = serve("--config", config({"source": "disk.img", **address}), nqn=None)
    disk, other = attach(server, "iscsi"), {"name": "disk", "source": "other.img", **address}
    assert f"adopt-identity {server.uuid}" in refused("apply", config(other))
    assert disk.write(0, A) == 0 and stored("disk.img", 0) == A and server.stop() == 0
    server = serve("--config", "ferry.yaml", nqn=None)
    assert "not the disk that hosts know" in server.volumes[0]["problem"]
    server.ctl("apply", config({**other, "adopt-identity": str(uuid.uuid4())}))
    server.ctl("apply", config(other))
    assert server.listed()["disk"]["state"] == "serving"


def test_a_replaced_file_keeps_its_lun_only_as_the_disk_that_it_was(serve):
    volume = {"source": "disk.img", "size": "1M", "target": IQN}
    first = serve("--config", config(volume), nqn=None)
    assert first.stop() == 0
    os.rename(shutil.copy("disk.img", "copy"), "disk.img")
    server = serve("--config", "ferry.yaml", nqn=None)
    assert server.volumes[0]["state"] == "waiting"
    server.ctl("apply", config({**volume, "adopt-identity": first.uuid}))
    assert [server.listed()["disk"][key] for key in ("uuid", "lun")] == [first.uuid, 0]


@needs_root
def test_devices_that_trade_paths_do_not_trade_hosts(serve, keep):
    run("truncate", "-s", "1M", "a.img", "b.img")
    for name in "ab":
        os.symlink(keep(loop_device(f"{name}.img")), name)
    config({"source": "a", "allow": "127.0.0.1"}, {"source": "b", "allow": "127.0.0.2"})
    assert serve("--config", "ferry.yaml", nqn=None).stop() == 0
    for states in (["waiting"] * 2, ["serving"] * 2):
        for old, new in ("ac", "ba", "cb"):
            os.rename(old, new)
        server = serve("--config", "ferry.yaml", nqn=None)
        assert [volume["state"] for volume in server.volumes] == states and server.stop() == 0


@pytest.mark.parametrize("change", [{"source": "mem:2M"}, {"read-only": True}, {"name": "new"}],
                         ids=lambda change: next(iter(change)))
def test_an_apply_does_not_empty_a_volume_in_memory(serve, change):
    volume = {"name": "disk", "source": "mem:1M"}
    server = serve("--config", config(volume), nqn=None)
    disk = attach(server, "tcp")
    assert disk.write(0, A) == 0
    assert "ferry ctl remove disk" in refused("apply", config({**volume, **change}))
    assert disk.read(0) == A
    server.ctl("remove", "disk")
    server.ctl("apply", "ferry.yaml")
    assert len(server.listed()) == 1


def test_the_printed_rnbd_path_opens_no_other_disk(serve):
    server = serve("--size", "1M", "disk=a.img")
    command, = {line for line in server.volumes[0]["commands"] if "ip:127.0.0.1" in line}
    path = shlex.split(command)[1].split("device_path=")[1].encode()
    assert rnbd_peer.Path(server).open(path) == 0 and server.stop() == 0
    host = rnbd_peer.Path(serve("--size", "1M", "disk=b.img"))
    assert [host.open(name) for name in (path, b"disk", path)] == [errno.ENOENT, 0, errno.ENOENT]


@needs_root
def test_a_device_with_no_lasting_name_is_not_taken_by_its_order(serve, keep):
    run("truncate", "-s", "1M", "disk.img")
    os.mknod("vdb", stat.S_IFBLK | 0o600, os.stat(keep(loop_device("disk.img"))).st_rdev)
    os.symlink("vdb", "by-path")
    nameless = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /sys/dev/block && exec "$@"', "-"]
    assert "by-path" in run(*nameless, FERRY, "serve", "--protocols", "iscsi", "--iscsi-port", 0,
                            "./vdb", status=1).stderr
    assert "goes with that path" in serve("by-path", prefix=nameless).log


def test_input_that_ends_early_does_not_replace_a_longer_file():
    Path("backup").write_bytes(A + B)
    assert "--yes" in ferry("copy", "-", "backup", input="short", status=1).stderr
    assert Path("backup").read_bytes() == A + B
    ferry("copy", "--yes", "-", "backup", input="short")
    assert Path("backup").read_text() == "short"
