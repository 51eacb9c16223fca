"""A request that waits for its rate limit holds nothing, and can be cancelled free of charge."""
import time
from pathlib import Path

import pytest
import yaml

from disks import BLOCK, attach, stored
from harness import PATIENCE_S, WAYS, await_true, each_way

WRITES = 120
NEW = b"n" * BLOCK
# The first write may pass. Each further one would take 512 seconds, so none does.
STANDSTILL = {"bandwidth-limit": 1}


def configure(limits, names=("disk",)):
    Path("ferry.yaml").write_text(yaml.safe_dump({"volumes": [
        {"name": "clock", "source": "mem:1M", "iops-limit": 20},
        *({"source": f"{name}.img", "size": "1M", **limits} for name in names)]}))
    return "ferry.yaml"


def serve_limited(serve, *arguments):
    return serve("--rtrs-depth", 128, "--config", configure(*arguments), nqn=None)


def queue_writes(disk):
    """They are not adjacent, so the server cannot merge them."""
    tags = [disk.start_write(2 * index, NEW) for index in range(WRITES)]
    disk.ping()
    return tags


def landed(name="disk"):
    data = stored(f"{name}.img", 0, 2 * WRITES)
    return [index for index in range(WRITES) if data[2 * index * BLOCK:][:BLOCK] == NEW]


def disconnect(server, name, disk, tags, rival):
    def sessions():
        return sum(name in each["volumes"] for each in server.ctl("sessions")["sessions"])

    before = sessions()
    disk.close()
    await_true(lambda: sessions() < before)


def preempt(server, name, disk, tags, rival):
    assert rival.preempt_and_abort(2, 1) == 0
    at_the_preemption = landed(name)
    assert [index for index, tag in enumerate(tags)
            if disk.wait(tag).status == 0] == at_the_preemption


def reset(server, name, disk, tags, rival):
    assert disk.reset() == 0


def abort(server, name, disk, tags, rival):
    """From the last, so that no abort brings another write's turn forward."""
    for tag in reversed(tags):
        assert disk.abort(tag) == 0 or disk.answered(tag)


# For each way to cancel: the ways of the host that waits, and of another host of the volume.
CANCELLATIONS = {
    disconnect: [(way, "tcp") for way in WAYS],
    preempt: [("rdma", "tcp"), ("tcp", "iscsi"), ("iscsi", "iser"), ("iser", "rdma")],
    reset: [(way, "tcp") for way in WAYS[:4]],
    abort: [("iser", "tcp"), ("iscsi", "tcp")],
}


def queue_and_cancel(serve, limits, cancel, pairs):
    """Does it on a volume for each pair. Returns the server, and each volume's other host."""
    server, rivals = serve_limited(serve, limits, [way for way, _ in pairs]), {}
    for way, rival_way in pairs:
        disk, rivals[way] = attach(server, way, way), attach(server, rival_way, way, number=2)
        if cancel is preempt:
            assert disk.register(1) == rivals[way].register(2) == disk.reserve(1) == 0
        cancel(server, way, disk, queue_writes(disk), rivals[way])
    return server, rivals


@pytest.mark.parametrize("cancel, way, rival_way", [
    (cancel, *pair) for cancel, pairs in CANCELLATIONS.items() for pair in pairs])
def test_cancelled_writes_end_at_once_and_never_land(serve, cancel, way, rival_way):
    server, rivals = queue_and_cancel(serve, STANDSTILL, cancel, [(way, rival_way)])
    server.ctl("apply", configure({}, [way]))
    assert rivals[way].write(1, NEW, fua=True) == server.stop() == 0
    assert landed(way) in ([], [0])


@pytest.mark.parametrize("cancel", CANCELLATIONS)
def test_cancelled_writes_are_not_charged(serve, cancel):
    """If they were, the next write would wait two minutes, which is longer than any peer waits."""
    server, rivals = queue_and_cancel(serve, {"iops-limit": 1}, cancel, CANCELLATIONS[cancel])
    before = {name: landed(name) for name in rivals}
    writes = [(rival, rival.start_write(1, NEW)) for rival in rivals.values()]
    for rival, tag in writes:
        assert rival.wait(tag).status == 0
    assert server.stop() == 0 and {name: landed(name) for name in rivals} == before
    assert all(len(indices) < WRITES / 2 for indices in before.values())


@pytest.mark.parametrize("old, new", [
    (STANDSTILL, {}), (STANDSTILL, {"bandwidth-limit": "1M"}),
    ({"iops-limit": 1}, {"iops-limit": 2000})], ids=["removed", "bandwidth", "iops"])
def test_a_raised_limit_applies_to_writes_that_are_waiting(serve, old, new):
    server = serve_limited(serve, old, WAYS)
    disks = [attach(server, way, way) for way in WAYS]
    writes = [(disk, tag) for disk in disks for tag in queue_writes(disk)]
    assert all(len(landed(way)) < WRITES / 2 for way in WAYS)
    began = time.monotonic()
    server.ctl("apply", configure(new, WAYS))
    for disk, tag in writes:
        assert disk.wait(tag).status == 0 and time.monotonic() < began + PATIENCE_S
    assert all(len(landed(way)) == WRITES for way in WAYS)


def test_a_lowered_limit_applies_to_writes_that_are_waiting(serve):
    server = serve_limited(serve, {"iops-limit": 10})
    queue_writes(attach(server, "tcp"))
    server.ctl("apply", configure({"iops-limit": 10, **STANDSTILL}))
    before, clock = len(landed()), attach(server, "tcp", "clock")
    for _ in range(14):  # The old limit lets six writes through in the time that these take.
        clock.read(0)
    assert len(landed()) <= before + 2 < WRITES


@each_way
def test_a_waiting_write_holds_no_place_and_meets_the_reservation_of_its_turn(serve, transport):
    server = serve_limited(serve, STANDSTILL)
    disk, rival = attach(server, transport), attach(server, "tcp", number=2)
    tags = queue_writes(disk)
    assert rival.flush() == rival.register(2) == rival.reserve(2) == 0
    server.ctl("apply", configure({}))
    assert {disk.wait(tag).status for tag in tags[1:]} == {disk.CONFLICT}
    assert landed() in ([], [0])


@each_way
def test_waiting_writes_hold_up_neither_a_removal_nor_a_stop(serve, transport):
    server = serve_limited(serve, STANDSTILL, ["removed", "stopped"])
    for name in ("removed", "stopped"):
        queue_writes(attach(server, transport, name))
    assert server.ctl("remove", "removed")["removed"] and server.stop() == 0
    assert landed("removed") in ([], [0]) and landed("stopped") in ([], [0])
