"""No host and no volume takes the buffers that others on its loop need."""
import select
from pathlib import Path

import pytest
import yaml

import iscsi_peer
import peer
from harness import IQN, KIB, NQN, PATIENCE_S

each_pooled_transport = pytest.mark.parametrize("transport", ["tcp", "rdma", "iscsi", "iser"])
TROUBLED, HEALTHY = 0, 1
NEVER = {"bandwidth-limit": 1}  # One request uses up hours of it.


class NvmeConnection:
    TRY_AGAIN = 0x82

    def __init__(self, server, transport, name):
        self.host = peer.Host(server, transport, host_nqn=f"nqn.2026-01.test:{name}")
        self.queue = self.host.io
        self.socket = self.queue.socket

    def start_read(self, volume):
        return self.queue.submit(peer.blocks(peer.READ, 0, 256, nsid=1 + volume), length=128 * KIB)

    def start_unsolicited_write(self, volume):
        return self.queue.submit(peer.blocks(peer.WRITE, 0, 32, nsid=1 + volume), bytes(16 * KIB),
                                 in_capsule=True)

    def status(self, tag):
        return self.queue.wait(tag).status


class IscsiConnection:
    TRY_AGAIN = 0x08 << 24

    def __init__(self, server, transport, name):
        self.queue = iscsi_peer.Session(server, transport, name=f"iqn.2026-01.test:{name}")
        self.queue.outcome(iscsi_peer.TEST_UNIT_READY, lun=1)
        self.socket = self.queue.wire.socket

    def start_read(self, volume):
        return self.queue.submit(iscsi_peer.blocks(iscsi_peer.READ, 0, 256), length=128 * KIB,
                                 lun=volume)

    def start_unsolicited_write(self, volume):
        return self.queue.submit(iscsi_peer.blocks(iscsi_peer.WRITE, 0, 32), bytes(16 * KIB),
                                 lun=volume, immediate=16 * KIB)

    def status(self, tag):
        return self.queue.wait(tag).outcome


def connect(server, transport, name):
    kind = NvmeConnection if transport in peer.QUEUES else IscsiConnection
    return kind(server, transport, name)


def start(serve, troubled, **options):
    """One loop, and two volumes that every connection reaches."""
    shared = {"subsystem": NQN, "target": IQN}
    Path("ferry.yaml").write_text(yaml.safe_dump({"volumes": [
        {"name": "troubled", "source": "mem:1M", **shared, **troubled},
        {"name": "healthy", "source": "mem:1M", **shared}]}))
    return serve("--config", "ferry.yaml", "--threads", 1, nqn=None, **options)


def flood(server, transport, names):
    """A connection for each name sends 100 reads of 128 KiB, and never reads an answer."""
    connections = [connect(server, transport, name) for name in names]
    for connection in connections:
        for _ in range(100):
            connection.start_read(TROUBLED)
    return connections


def is_served(connection, volume):
    """Enough round trips for the loop to have taken in everything that was sent before."""
    return all(connection.status(connection.start_read(volume)) == 0 for _ in range(20))


def resident_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) // KIB


@each_pooled_transport
def test_hosts_that_stop_reading_hold_up_nobody(serve, transport):
    server = start(serve, {})
    other, same = connect(server, transport, "other"), connect(server, transport, "a")
    before = resident_mib(server)
    hogs = flood(server, transport, "ab" * 35)
    assert is_served(other, HEALTHY) and is_served(other, TROUBLED) and is_served(same, HEALTHY)
    assert "stopped sending or taking" not in server.log, "they were served only after an eviction"
    assert resident_mib(server) - before < 128
    assert hogs[-1].status(hogs[-1].start_read(HEALTHY)) == 0


@each_pooled_transport
def test_a_stalled_volume_holds_up_no_other(serve, transport):
    server = start(serve, {"source": "disk.img", "size": "1M"}, faults={})
    server.stall("io")
    hogs = flood(server, transport, [f"host{number}" for number in range(70)])
    server.await_stall()
    assert is_served(connect(server, transport, "other"), HEALTHY)
    assert is_served(hogs[0], HEALTHY) and not hogs[0].queue.replies

    server.release()
    for hog in hogs[1:]:
        hog.socket.close()
    assert is_served(hogs[0], TROUBLED)


@each_pooled_transport
def test_requests_behind_a_rate_limit_hold_up_no_other_volume(serve, transport):
    server = start(serve, NEVER)
    hogs = flood(server, transport, "a" * 70)
    assert is_served(connect(server, transport, "other"), HEALTHY)
    assert is_served(hogs[0], HEALTHY) and is_served(hogs[-1], HEALTHY)


# Over RDMA, NVMe keeps unsolicited data in its receives, and iSER takes less of it at once.
@pytest.mark.parametrize("transport", ["tcp", "iscsi"])
def test_unsolicited_data_is_refused_before_it_fills_the_heap(serve, transport):
    server = start(serve, NEVER)
    hogs = [connect(server, transport, "a") for _ in range(56)]
    for hog in hogs:
        for _ in range(120):
            hog.start_unsolicited_write(TROUBLED)
        assert hog.status(hog.start_read(HEALTHY)) == 0
    last = hogs[-1]
    tag = last.start_unsolicited_write(TROUBLED)
    assert select.select([last.socket], [], [], PATIENCE_S)[0], "the write was kept"
    assert last.status(tag) == last.TRY_AGAIN
    assert last.status(last.start_unsolicited_write(HEALTHY)) == 0
