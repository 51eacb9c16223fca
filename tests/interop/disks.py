"""One interface to a volume over all five ways, for what does not depend on the protocol."""
import errno
import os
import struct
from collections import namedtuple

import iscsi_peer as scsi
import peer as nvme
import rnbd_peer as rnbd

BLOCK = 512
PRACT = 1 << 29  # The NVMe controller makes and strips the protection information.
INLINE_BYTES = 4096  # A write of up to this much carries its data, so it needs no second step.

# `status` is the protocol's own, and 0 is success in each.
Result = namedtuple("Result", "status data")


class Disk:
    """A `start_` call returns a tag for `wait`. The other calls wait themselves.

    `ping` returns when the server has taken in all that was sent before it, and `answered` tells
    whether a request had been completed by then.
    """

    def try_read(self, lba, count=1):
        return self.call(self.start_read, lba, count)

    def read(self, lba, count=1):
        result = self.try_read(lba, count)
        assert result.status == 0, hex(result.status)
        return result.data

    def write(self, lba, data, fua=False):
        return self.call(self.start_write, lba, data, fua).status

    def flush(self):
        return self.call(self.start_flush).status

    def zero(self, lba, count):
        return self.call(self.start_zero, lba, count).status

    def discard(self, lba, count):
        return self.call(self.start_discard, lba, count).status

    def call(self, start, *arguments):
        return self.wait(start(*arguments))


class NvmeDisk(Disk):
    CONFLICT = 0x83

    def __init__(self, server, way, volume, number):
        self.host = nvme.Host(server, way, volume["nqn"], hostid=bytes([number]) * 16,
                              host_nqn=f"{nvme.HOST_NQN}{number}")
        self.queue, self.flags = self.host.io, PRACT * bool(volume["protection"])

    def blocks(self, opcode, lba, count, flags=0):
        return nvme.command(opcode, 1, lba, 0, count - 1 | self.flags | flags, 0, lba)

    def start_read(self, lba, count):
        return self.queue.submit(self.blocks(nvme.READ, lba, count), length=count * BLOCK)

    def start_write(self, lba, data, fua=False):
        return self.queue.submit(self.blocks(nvme.WRITE, lba, len(data) // BLOCK, nvme.FUA * fua),
                                 data, in_capsule=len(data) <= INLINE_BYTES)

    def start_flush(self):
        return self.queue.submit(nvme.command(nvme.FLUSH, 1))

    def start_zero(self, lba, count):
        return self.queue.submit(self.blocks(nvme.ZEROES, lba, count))

    def start_discard(self, lba, count):
        return self.queue.submit(nvme.command(nvme.DSM, 1, 0, 4), struct.pack("<4xIQ", count, lba),
                                 in_capsule=True)

    def wait(self, tag):
        reply = self.queue.wait(tag)
        return Result(reply.status, reply.data)

    def ping(self):
        self.host.report()

    def answered(self, tag):
        return tag in self.queue.replies

    def register(self, key):
        return self.host.reserve(nvme.REGISTER, 0, 0, key)

    def reserve(self, key):
        """The type is Write Exclusive, here and in `preempt_and_abort`."""
        return self.host.reserve(nvme.ACQUIRE, 1 << 8, key)

    def preempt_and_abort(self, key, victim):
        return self.host.reserve(nvme.ACQUIRE, 1 << 8 | 2, key, victim)

    def clear(self, key):
        return self.host.reserve(nvme.RELEASE, 1, key)

    def reset(self):
        return self.host.admin.wait(self.host.admin.set_cc(0)).status

    def close(self):
        self.host.close()


class ScsiDisk(Disk):
    CONFLICT = scsi.CONFLICT

    def __init__(self, server, way, volume, number):
        self.session = scsi.Session(server, way, name=f"{scsi.INITIATOR}{number}",
                                    target=volume["iqn"])

    def start_out(self, cdb, data):
        return self.session.submit(cdb, data, immediate=len(data) * (len(data) <= INLINE_BYTES))

    def start_read(self, lba, count):
        return self.session.submit(scsi.blocks(scsi.READ, lba, count), length=count * BLOCK)

    def start_write(self, lba, data, fua=False):
        return self.start_out(scsi.blocks(scsi.WRITE, lba, len(data) // BLOCK, scsi.FUA * fua),
                              data)

    def start_flush(self):
        return self.session.submit(scsi.SYNCHRONIZE)

    def start_zero(self, lba, count):
        """WRITE SAME with NDOB."""
        return self.session.submit(scsi.blocks(scsi.WRITE_SAME, lba, count, 0x01))

    def start_discard(self, lba, count):
        return self.start_out(struct.pack(">B6xH", 0x42, 24),
                              struct.pack(">HH4xQI4x", 22, 16, lba, count))

    def start_map(self, lba):
        """GET LBA STATUS, which the other protocols lack."""
        return self.session.submit(scsi.blocks(0x9E, lba, 4096, 0x12), length=4096)

    def wait(self, tag):
        reply = self.session.wait(tag)
        return Result(reply.outcome, reply.data[:len(reply.data) + min(reply.residual, 0)])

    def call(self, start, *arguments):
        """Repeats a command that met a unit attention, as initiators do."""
        while True:
            result = super().call(start, *arguments)
            if result.status & ~0xFFFF != scsi.check(0x060000):
                return result

    def ping(self):
        self.session.ping()

    def answered(self, tag):
        return tag in self.session.replies

    def reserve_out(self, action, key, other_key=0):
        return self.call(self.start_out, struct.pack(">BBBxxI", 0x5F, action, 1, 24),
                         struct.pack(">QQ8x", key, other_key)).status

    def register(self, key):
        return self.reserve_out(0, 0, key)

    def reserve(self, key):
        return self.reserve_out(1, key)

    def preempt_and_abort(self, key, victim):
        return self.reserve_out(5, key, victim)

    def clear(self, key):
        return self.reserve_out(3, key)

    def reset(self):
        """LOGICAL UNIT RESET."""
        return self.session.managed(5)

    def abort(self, tag):
        return self.session.managed(1, tag)

    def close(self):
        self.session.close()


class RnbdDisk(Disk):
    CONFLICT = errno.EBADE

    def __init__(self, server, way, volume, number):
        """RNBD admits one writer to a volume, so this takes the place of an earlier one."""
        for other in server.disks:
            if isinstance(other, RnbdDisk) and other.name == volume["name"]:
                other.name = None
                other.path.close_device()
        self.path, self.name = rnbd.Path(server), volume["name"]
        assert self.path.open(self.name.encode()) == 0

    def free_chunk(self):
        return min({*range(self.path.depth)} - {*self.path.buffers, *self.path.responses})

    def start(self, operation, lba, length, data):
        chunk = self.free_chunk()
        self.path.post(rnbd.io_message(self.path.device, operation, lba, length), data,
                       length * (data is None), chunk)
        return chunk

    def start_read(self, lba, count):
        return self.start(rnbd.READ, lba, count * BLOCK, None)

    def start_write(self, lba, data, fua=False):
        return self.start(rnbd.WRITE | rnbd.FUA * fua, lba, len(data), data)

    def start_flush(self):
        return self.start(rnbd.FLUSH, 0, 0, None)

    def start_zero(self, lba, count):
        return self.start(rnbd.ZEROES, lba, count * BLOCK, b"")

    def start_discard(self, lba, count):
        return self.start(rnbd.DISCARD, lba, count * BLOCK, b"")

    def wait(self, tag):
        response = self.path.wait(tag)
        return Result(response.errno, response.data)

    def ping(self):
        """Exchanges the session's information, on the connection that carries the I/O."""
        assert self.path.call(struct.pack("<HxxB31x", 0, 2), length=36,
                              chunk=self.free_chunk()).errno == 0

    def answered(self, tag):
        return tag in self.path.responses

    def close(self):
        self.name = None
        for conn in self.path.conns:
            conn.socket.close()


KINDS = {"rdma": NvmeDisk, "tcp": NvmeDisk, "iser": ScsiDisk, "iscsi": ScsiDisk, "rnbd": RnbdDisk}


def attach(server, way, name="disk", number=1):
    """Connects as host `number` to a volume that has a subsystem and a target of its own."""
    volume, = (each for each in server.volumes if each["name"] == name)
    server.disks.append(KINDS[way](server, way, volume, number))
    return server.disks[-1]


def assert_served(disk):
    data = os.urandom(8 * BLOCK)
    assert disk.write(0, data) == 0 and disk.flush() == 0 and disk.read(0, 8) == data


def stored(path, lba, count=1):
    with open(path, "rb") as file:
        return os.pread(file.fileno(), count * BLOCK, lba * BLOCK)
