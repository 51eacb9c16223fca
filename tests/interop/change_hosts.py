"""Hosts that learn on the wire which disk each name and number leads to, and what they may do."""
import struct
from collections import namedtuple

import iscsi_peer as scsi
import peer
import rnbd_peer
from change_model import ADDRESSES, HOSTS, ISCSI, NVME, SECRET, named
from test_config import namespaces
from test_iscsi_login import answer
from test_scsi import designators
from test_visible_to import reported

UNIT_ATTENTION = scsi.check(0x060000) >> 16
RELATIVE_PORT = 0x14
PRACT = 1 << 29  # The controller adds and strips protection information.

# The host can read the disk. `has_secret` is also true of a session from before a secret was set.
Sight = namedtuple("Sight", "protocol export host number disk rights has_secret")


class Refused(Exception):
    pass


class Initiator:
    def __init__(self, server, export, host, has_secret, address=ADDRESSES[0]):
        session = self.session = scsi.Session(server, login=False, name=named(ISCSI, host),
                                              target=export, host=address)
        reply = session.login(scsi.TO_OPERATIONAL, **session.names,
                              AuthMethod="None,CHAP" if has_secret else "None")
        if ("AuthMethod", "CHAP") in reply.pairs:
            keys = dict(session.login(scsi.TO_OPERATIONAL, CHAP_A=5).pairs)
            response = answer(5, keys["CHAP_I"], SECRET, bytes.fromhex(keys["CHAP_C"][2:]))
            reply = session.login(scsi.TO_OPERATIONAL, CHAP_N="user", CHAP_R="0x" + response)
        if reply.login_status:
            self.close()
            raise Refused
        session.finish_login()

    def look(self):
        for lun in reported(self.session):
            while self.session.outcome(scsi.TEST_UNIT_READY, lun=lun) >> 16 == UNIT_ATTENTION:
                pass
            stamp = self.session.read(0, 1, lun=lun)
            yield lun, stamp, self.session.write(0, stamp, lun=lun, immediate=512) == scsi.GOOD

    def port(self):
        lun = reported(self.session)[0]
        return struct.unpack(">2xH", designators(self.session, lun=lun)[RELATIVE_PORT])[0]

    def close(self):
        self.session.close()


class NvmeHost:
    def __init__(self, server, export, host, _):
        self.admin = peer.TcpQueue(server.port, host=ADDRESSES[0])
        names = {"nqn": export, "host_nqn": named(NVME, host), "hostid": host.encode().ljust(16)}
        connected = self.admin.connect(**names)
        if connected.status:
            self.admin.socket.close()
            raise Refused
        self.admin.wait(self.admin.set_cc(0x460001))
        self.io = peer.TcpQueue(server.port, 1, host=ADDRESSES[0])
        assert self.io.connect(1, connected.result, **names).status == 0

    identify, write, close = peer.Host.identify, peer.Host.write, peer.Host.close

    def look(self):
        for nsid in namespaces(self):
            stamp = self.io.ok(peer.blocks(peer.READ, 0, 1, PRACT, nsid), length=512).data
            yield nsid, stamp, self.write(0, stamp, PRACT, nsid, in_capsule=True) == 0


class Hosts:
    """Each host's first session with an export stays for as long as the server lets it."""

    def __init__(self, server):
        self.server, self.lasting = server, {}

    def sights_of(self, key, session, has_secret):
        return [Sight(*key, number, stamp.decode().strip(), "rw" if writes else "r", has_secret)
                for number, stamp, writes in session.look()]

    def look(self, volumes):
        sights = []
        for key, session in list(self.lasting.items()):
            try:
                sights += self.sights_of(key, session, True)
            except (peer.Closed, ConnectionError):
                self.lasting.pop(key).close()
        for protocol, kind in (ISCSI, Initiator), (NVME, NvmeHost):
            for export in sorted({volume[protocol.name] for volume in volumes} - {None}):
                for host in HOSTS:
                    key, has_secret = (protocol, export, host), (protocol, host) == (ISCSI, "one")
                    try:
                        session = kind(self.server, export, host, has_secret)
                    except Refused:
                        continue
                    sights += self.sights_of(key, session, has_secret)
                    if self.lasting.setdefault(key, session) is not session:
                        session.close()
        return sights

    def ports(self, sight, addresses):
        """Each address's number, as the iSCSI host of that sight is told."""
        for address in addresses:
            initiator = Initiator(self.server, sight.export, sight.host, True, address)
            yield address, initiator.port()
            initiator.close()

    def open_over_rnbd(self, names):
        try:
            path = rnbd_peer.Path(self.server, ADDRESSES[0])
        except rnbd_peer.Rejected:
            return []
        return [name for name in names if path.open(name.encode()) == 0]

    def close(self):
        for session in self.lasting.values():
            session.close()
