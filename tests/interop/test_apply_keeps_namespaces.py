"""A volume whose description stays the same is never missing, whatever an apply does around it.

Polling could miss a short absence, so the tests read the traces that one leaves: NVMe's Changed
Namespace List names a namespace that has been mapped again, and such a LUN reports a power-on.
"""
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

import iscsi_peer as scsi
import rnbd_peer
from harness import IQN, NQN, await_true, refusal
from peer import HOST_NQN, Host
from test_config import member, namespaces, write

CHANGED_NAMESPACES = 0x04
LUNS_CHANGED = scsi.check(0x063F0E)
DATA = b"kept" * 128
# The kept volume is given no numbers, and takes the ones between its neighbours'.
LOW, KEPT, HIGH = member("low"), member("kept"), member("high")
NSID, LUN = 2, 1
MARKER = member("marker", nsid=9, lun=9)

CHANGES = {
    "nothing": ([LOW, KEPT, HIGH], {}),
    "order": ([KEPT, HIGH, LOW], {}),
    "grow and add": ([LOW, KEPT, member("high", size="3M"), member("new")], {}),
    "add in front": ([member("new"), member("newer"), LOW, KEPT, HIGH], {}),
    "remove the others": ([KEPT], {}),
    "reopen the others": ([member("low", **{"read-only": True}), KEPT,
                           {**HIGH, "name": "high", "source": "other.img"}], {}),
    "swap the others' numbers": ([member("low", nsid=3, lun=2), KEPT,
                                  member("high", nsid=1, lun=0)], {}),
    "move the others out": ([{"source": "low.img"}, KEPT,
                             member("high", subsystem=NQN + "2", target=IQN + "2")], {}),
    "limit another": ([member("low", **{"iops-limit": 100}), KEPT, HIGH], {}),
    "listeners": ([LOW, KEPT, HIGH], {"listen": ["127.0.0.2", "localhost"]}),
    "allow": ([LOW, KEPT, HIGH], {"allow": ["127.0.0.1", HOST_NQN]}),
}


class Hosts:
    """A connection to the kept volume in each of the five ways."""

    def __init__(self, server):
        self.nvme = [Host(server, transport) for transport in ("tcp", "rdma")]
        self.sessions = [scsi.Session(server, carrier, login=False)
                         for carrier in ("iscsi", "iser")]
        for session in self.sessions:
            session.finish_login(**session.names)
            assert session.outcome(scsi.TEST_UNIT_READY, lun=LUN) == scsi.check(0x062900)
        self.rnbd = rnbd_peer.Path(server)
        assert self.rnbd.open(b"kept", mode=0) == 0  # Read-only, since RNBD admits one writer.

    def check(self):
        for host in self.nvme:
            assert NSID in namespaces(host) and host.read(0, 1, NSID) == DATA
            changed = struct.unpack("<1024I", host.log(CHANGED_NAMESPACES, 4096))
            assert NSID not in changed
        for session in self.sessions:
            assert LUN in luns(session)
            while (reply := session.execute(scsi.blocks(scsi.READ, 0, 1), length=512,
                                            lun=LUN)).outcome == LUNS_CHANGED:
                pass
            assert (reply.outcome, reply.data) == (scsi.GOOD, DATA)
        assert self.rnbd.read(0, 512) == DATA

    def see_marker(self):
        return all(MARKER["nsid"] in namespaces(host) for host in self.nvme) and \
            all(MARKER["lun"] in luns(session) for session in self.sessions)


def luns(session):
    report = session.ok(struct.pack(">B5xI2x", 0xA0, 4096), length=4096, lun=LUN)
    return [lun for lun, in struct.iter_unpack(">H6x", report[8:])]


@pytest.fixture
def server(serve):
    server = serve("--config", write(LOW, KEPT, HIGH), nqn=None, faults={})
    assert Host(server).write(0, DATA, nsid=NSID) == 0
    return server


@pytest.mark.parametrize("change", CHANGES)
def test_an_unchanged_volume_is_never_mapped_again(server, change):
    hosts, (volumes, top) = Hosts(server), CHANGES[change]
    with open("other.img", "wb") as other:
        other.truncate(1 << 20)
    changes = server.ctl("apply", write(*volumes, **top))["changes"]
    assert "kept" not in [each["name"] for each in changes]
    # Hosts learn of changes in order, so one that sees the marker has been told of the rest.
    server.ctl("apply", write(*volumes, MARKER, **top))
    await_true(hosts.see_marker)
    hosts.check()
    Hosts(server).check()


def test_old_and_new_hosts_have_it_in_the_middle_of_an_apply(server):
    hosts = Hosts(server)
    server.stall("sync")
    with ThreadPoolExecutor(1) as pool:
        try:
            # It is held at the last flush of a volume that goes, before the new one is mapped.
            applied = pool.submit(server.ctl, "apply",
                                  write(KEPT, {**MARKER, "source": "mem:1M", "name": "marker"}))
            server.await_stall()
            hosts.check()
            Hosts(server).check()
            assert not applied.done()
        finally:
            server.release()
        applied.result()
    await_true(hosts.see_marker)
    hosts.check()


@pytest.mark.parametrize("number", [{"nsid": NSID}, {"lun": LUN}])
def test_a_new_volume_cannot_take_its_number(server, number):
    hosts = Hosts(server)
    wanting = write(LOW, KEPT, HIGH, member("new", **number))
    assert "another volume asks for" in refusal("ctl", "apply", wanting, status=2)
    hosts.check()


def test_a_host_stays_while_its_entry_moves_between_lists(serve):
    disk, other = {"source": "mem:1M", "nqn": NQN}, "nqn.2026-01.test:other"
    server = serve("--config", write({**disk, "allow": HOST_NQN}, allow=other), nqn=None)
    host = Host(server)
    server.ctl("apply", write(disk, allow=[other, HOST_NQN]))
    assert host.flush() == 0
    server.ctl("apply", write({**disk, "allow": HOST_NQN}, allow=other))
    assert host.flush() == 0
