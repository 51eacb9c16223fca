"""The real program under verifying writers of every protocol, killed at random moments."""
import random
import signal
import struct
import threading
import time

import pytest

import rnbd_peer
from harness import BUILD, SOAK
from iscsi_peer import Session
from peer import Closed, Host
from test_protection import PRACT

SLOTS, SLOT_BLOCKS = 16, 48
KILLS = 500 if SOAK else 10


def rnbd(server):
    path = rnbd_peer.Path(server)
    assert path.open() == 0
    return path


PEERS = [Host, lambda server: Host(server, "rdma"), Session, lambda server: Session(server, "iser"),
         rnbd]


class Writer(threading.Thread):
    """`versions` has the last acknowledged write of each block, and `unsure` the one cut off."""

    def __init__(self, peer, first, versions, seed):
        super().__init__()
        self.peer, self.first, self.versions = peer, first, versions
        self.random, self.unsure, self.statuses = random.Random(seed), {}, []

    def run(self):
        try:
            while True:
                start = self.first + self.random.randrange((SLOTS - 1) * SLOT_BLOCKS)
                count, version = self.random.randint(1, SLOT_BLOCKS), self.random.getrandbits(63)
                self.unsure = {lba: struct.pack("<QQ", lba, version) * 32
                               for lba in range(start, start + count)}
                self.statuses.append(self.peer.write(start, b"".join(self.unsure.values()),
                                                     PRACT * isinstance(self.peer, Host)))
                self.versions.update(self.unsure)
        except (Closed, OSError):
            pass


@pytest.mark.parametrize("options", [[], ["--protection", 1]], ids=["plain", "protected"])
def test_soak_of_kills_loses_nothing_acknowledged(serve, options):
    versions, unsure, chance, acknowledged = {}, {}, random.Random(1), 0
    for kill in range(KILLS + 1):
        server = serve(*options, "--size", "2M", "disk.img", program=BUILD / "ferry")
        disk = Session(server).read(0, len(PEERS) * SLOTS * SLOT_BLOCKS)
        for lba in range(len(disk) // 512):
            block = disk[lba * 512:lba * 512 + 512]
            assert block in (versions.get(lba, bytes(512)), unsure.get(lba)), (kill, lba)
            versions[lba] = block
        writers = [Writer(peer(server), n * SLOTS * SLOT_BLOCKS, versions, chance.random())
                   for n, peer in enumerate(PEERS)]
        for writer in writers:
            writer.start()
        time.sleep(chance.uniform(0, 0.08))
        server.stop(signal.SIGKILL)
        unsure = {}
        for writer in writers:
            writer.join()
            assert not any(writer.statuses)
            acknowledged += len(writer.statuses)
            unsure.update(writer.unsure)
    assert acknowledged > KILLS
