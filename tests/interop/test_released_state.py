"""State that a release has written opens whole. released_state.py makes those samples."""
import fcntl
import json
import os
import re
import shutil
import struct
import uuid
from pathlib import Path

import pytest

from harness import FERRY, KIB, ROOT, needs_root, run
from released_state import HERE, SCENES, STATE, make_disks, seen

SAMPLES = ROOT / "tests/samples"
PLACES = uuid.UUID("3b1f6c0e-8a52-4d79-9c41-e2570db693f8")
FS_IOC_GETVERSION = 0x80087601


def inode_of(path):
    inode, birth = run("stat", "--format", "%i %.9W", path).stdout.split()
    with open(path) as file:
        try:
            generation, = struct.unpack("L", fcntl.ioctl(file, FS_IOC_GETVERSION, bytes(8)))
        except OSError:
            generation = ""
    return {"inode": inode, "birth": birth * bool(float(birth)), "generation": str(generation)}


def rebind(path):
    """Makes a record describe the file that is at its place here."""
    record = json.loads(path.read_text())
    source = record["source"]
    if source["place"].startswith("device loop"):
        source.update(inode_of("behind-loop.img"))
    else:
        source.update(inode_of(source["place"]), file_system=f"{os.statvfs('.').f_fsid:x}")
    if "reservations" in record:  # After a reboot, their generation would start again.
        record["reservations"]["boot"] = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    folder = STATE / "volumes" / uuid.uuid5(PLACES, source["place"]).hex[:16]
    shutil.rmtree(path.parent)
    folder.mkdir()
    (folder / path.name).write_text(json.dumps(record))


def install(sample):
    for path in filter(Path.is_file, sample.rglob("*")):
        copy = path.relative_to(sample)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes().replace(HERE.encode(), os.getcwdb()))
    for path in list(STATE.glob("volumes/*/*.json")):
        rebind(path)


def without_geometry(text):
    """The release told of no physical blocks, which byte 13 of READ CAPACITY(16) now does."""
    return json.loads(re.sub(r"(capacity: \w{26})\w\w", r"\1", text))


@pytest.mark.parametrize("scene", [pytest.param(name, marks=[needs_root] * (name == "device"))
                                   for name in SCENES])
def test_hosts_see_what_they_saw_under_the_release(serve, keep, scene):
    make_disks(scene, keep)
    install(SAMPLES / "state-v1" / scene)
    before = without_geometry(Path("seen.json").read_text())
    for _ in range(2):  # The second start reads what the first has written.
        server = serve(*SCENES[scene], nqn=None)
        now = without_geometry(json.dumps(seen(server, FERRY)))
        assert now.keys() == before.keys()
        for source in before:
            assert now[source] == before[source], source
        assert server.stop() == 0


@pytest.fixture
def labelled():
    """Its first volume has been renamed, its second removed, and an added one's rename committed.

    Its listen addresses have been reordered, and the first of three taken out.
    """
    for name in ("first", "dropped", "added"):
        Path(f"{name}.img").write_bytes(bytes(64 * KIB))
    install(SAMPLES / "state-v1-labelled")


def assert_is_first(volume):
    assert (volume["uuid"], volume["nqn"], volume["lun"]) == (
        "47472a77-654d-47aa-a3f4-f687dd1ba143", "nqn.2026-12.ferry:first-47472a77654d", 3)


def test_labels_removals_ports_and_a_committed_change_open(serve, labelled):
    server = serve("--config", "ferry.yaml", nqn=None)
    volumes = server.listed()
    assert volumes.keys() == {"renamed", "moved"} and not (STATE / "change").exists()
    assert_is_first(volumes["renamed"])
    assert volumes["moved"]["nqn"] == "nqn.2026-12.ferry:added-b7e108074ae2"
    assert {each["address"]: each["port_group"] for each in server.banner["listeners"]} == {
        "127.0.0.1": 3, "127.0.0.2": 2}
    server.ctl("reload")
    assert server.listed()["dropped"]["uuid"] == "e1172dab-26b3-4d2b-8f8c-8daa056fe447"


def test_the_last_good_file_opens(serve, labelled):
    Path("ferry.yaml").write_text("volumse: []\n")
    server = serve("--config", "ferry.yaml", nqn=None)
    assert "volumse" in server.banner["config_problem"]
    assert_is_first(server.listed()["renamed"])


def test_a_files_attribute_opens(serve, labelled):
    mark = bytearray.fromhex(Path("first.img.mark.hex").read_text())
    this_file = " ".join([*inode_of("first.img").values(), os.path.realpath("first.img")])
    mark[18:26] = uuid.uuid5(PLACES, this_file).bytes[:8]
    os.setxattr("first.img", "user.ferry", mark)
    shutil.rmtree(STATE)
    assert_is_first(serve("--config", "ferry.yaml", nqn=None).listed()["renamed"])
