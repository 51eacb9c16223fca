"""Today's program takes over from every version of the hand-over, and refuses a damaged one.

SAMPLE=FILE in the environment keeps the fresh recording, as the sample of a new version.
"""
import json
import os
import random
import re
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from disks import BLOCK, attach, stored
from handover_sample import FOLDER, Predecessor, record
from harness import KIB, PATIENCE_S, ROOT, SOAK, WAYS, await_taken, ferry, ferry_json
from test_snapshots import content

SAMPLES = sorted((ROOT / "tests/samples").glob("handover-v*.json"))
ARGUMENTS = ["--gateway", "sample", "--listen", "127.0.0.1", "--size", "1M", "disk.img",
             "ram=mem:256K"]
PORTS = [word for service in ("nvme", "iscsi", "rtrs") for word in (f"--{service}-port", "0")]
LONG = 16 * KIB  # Such a write waits to be asked for its data.


@pytest.fixture
def enter_folder(keep, monkeypatch):
    def enter():
        folder = keep(tempfile.TemporaryDirectory(dir="/var/tmp", prefix="ferry-"))
        assert len(folder) == len(FOLDER)
        monkeypatch.chdir(folder)
        monkeypatch.setenv("XDG_STATE_HOME", f"{folder}/state")

    return enter


def queues_of(disk):
    if hasattr(disk, "host"):
        return [disk.host.admin, disk.host.io]
    return [disk.session.wire] if hasattr(disk, "session") else disk.path.conns


def record_afresh(serve):
    """Every way has a write under way, on a file with a snapshot. The memory is reserved."""
    server = serve(*ARGUMENTS, nqn=None)
    disks = [attach(server, way, number=number) for number, way in enumerate(WAYS, 1)]
    holder, other = attach(server, "tcp", "ram"), attach(server, "iscsi", "ram", 2)
    assert disks[0].write(0, b"s" * BLOCK) == 0
    server.ctl("snapshot", "disk@before")
    assert disks[0].write(0, b"t" * BLOCK) == 0
    assert (holder.write(0, b"m" * BLOCK), holder.register(7), holder.reserve(7)) == (0, 0, 0)
    tags = [disk.start_write(128 * n, bytes([n]) * LONG) for n, disk in enumerate(disks, 1)]
    queues = [queue for disk in (*disks, holder, other) for queue in queues_of(disk)]
    await_taken(*(queue.socket for queue in queues))

    def go_on():
        for n, (disk, tag) in enumerate(zip(disks, tags), 1):
            assert disk.wait(tag).status == 0 and disk.read(128 * n + 31) == bytes([n]) * BLOCK
        assert other.write(0, bytes(BLOCK)) == other.CONFLICT and holder.read(0) == b"m" * BLOCK

    sample = record(server, [*PORTS, "--threads", "2", "--discovery-port", "none", *ARGUMENTS],
                    queues, go_on)
    assert server.stop() == 0
    return json.loads(json.dumps(sample).replace(os.getcwd(), FOLDER))


def assert_takes_over(sample):
    with Predecessor(sample) as old:
        assert old.hand_over() == {"step": "serving"}
        assert json.loads(old.pairs[socket.SOCK_STREAM].makefile().readline())["ok"]
        old.talk()
        assert [(volume["name"], volume["state"], volume.get("problem"))
                for volume in ferry_json("ctl", "list")["volumes"]] == [
                    ("disk", "serving", None), ("ram", "serving", None)]
        assert content("disk@before") == b"s" * BLOCK + bytes(2047 * BLOCK)
        assert old.stop() == 0, Path("log").read_text()
    assert all(stored("disk.img", 128 * n, 32) == bytes([n]) * LONG for n in range(1, 6))


@pytest.mark.parametrize("path", SAMPLES, ids=[path.stem for path in SAMPLES])
def test_it_takes_over_from_a_stored_sample(enter_folder, path):
    enter_folder()
    assert_takes_over(json.loads(path.read_text()))


def test_the_version_of_today_has_a_sample(serve, enter_folder):
    enter_folder()
    sample = record_afresh(serve)
    enter_folder()
    assert_takes_over(sample)
    if "SAMPLE" in os.environ:
        (ROOT / os.environ["SAMPLE"]).write_text(json.dumps(sample, indent=1) + "\n")
    assert (ROOT / f"tests/samples/handover-v{sample['messages'][0]['document']['version']}.json"
            ).exists()


def test_a_version_from_the_future_is_refused(enter_folder):
    enter_folder()
    with Predecessor(json.loads(SAMPLES[-1].read_text())) as old:
        answer = old.hand_over(lambda offer: offer.update(version=99, ferry="99.0"))
        assert "too old to take over from ferry 99.0" in answer["error"]


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], (dict, list)):
            yield from places(node[key])


@pytest.mark.parametrize("seed", range(2000 if SOAK else 8))
def test_soak_a_damaged_state_is_refused_or_served(enter_folder, seed):
    choose = random.Random(seed)
    step = choose.choice(["offer", "state", "state"])

    def damage(document):
        if document["step"] != step:
            return
        node, key = choose.choice(list(places(document)))
        near = node[key] + choose.choice([-1, 1]) if isinstance(node[key], int) else {}
        node[key] = choose.choice([near, near, None, -1, 0, 1 << 31, (1 << 63) - 1, "", []])
        print(f"{key} is {node[key]} in {str(node)[:300]}")

    enter_folder()
    with Predecessor(json.loads(SAMPLES[-1].read_text())) as old:
        if old.hand_over(damage)["step"] == "serving":
            with suppress(ConnectionError):
                old.talk(listens=False)
            ferry("ctl", "list", status=None)
            old.process.terminate()
        status, log = old.process.wait(PATIENCE_S), Path("log").read_text()
    assert status in (0, 1) and not re.search("Sanitizer|runtime error", log), log
