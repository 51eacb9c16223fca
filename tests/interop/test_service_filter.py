"""The optimised ferry does all its work within the system calls that the packaged unit allows.

Under systemd any other call fails with EPERM, and ferry may fall back to a slower path without a
word. The filter here gives the same answer, and also records the call.
"""
import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import select
import signal
import socket
import struct
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import iscsi_peer as scsi
import peer as nvme
import rnbd_peer as rnbd
from harness import BUILD, IQN, KIB, MIB, NQN, ROOT, await_true, needs_root, run
from test_ceph import cluster, image  # noqa: F401 (fixtures)
from test_config import write
from test_security import key_file
from test_watching import scrape

PACKAGED = BUILD / "ferry"
WAYS = ["rdma", "tcp", "iser", "iscsi", "rnbd"]
SIZE = 4 * MIB

# From <linux/seccomp.h>, <linux/prctl.h>, <linux/sched.h>, <sys/shm.h> and <seccomp.h>.
ALLOW, NOTIFY, ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
SET_MODE_FILTER, NEW_LISTENER, SET_NO_NEW_PRIVS = 1, 8, 38
NOTIF_RECV, NOTIF_SEND, NOTIF_BYTES = 0xC0502100, 0xC0182101, 80
NEW_NAMESPACES, SHM_EXEC = 0x7E020000, 0o100000
MASKED_EQ, INT_BITS = 7, 0xFFFFFFFF

libc, libseccomp = ctypes.CDLL(None, use_errno=True), ctypes.CDLL("libseccomp.so.2")
libseccomp.seccomp_init.restype = ctypes.c_void_p
libseccomp.seccomp_syscall_resolve_num_arch.restype = ctypes.c_char_p


def setting(key):
    """The words of every line of the unit that sets `key`."""
    lines = (ROOT / "dist/ferry.service.in").read_text().splitlines()
    return [word for line in lines if line.startswith(key + "=")
            for word in line.split("=", 1)[1].split()]


@functools.cache
def groups():
    members = {}
    for line in run("systemd-analyze", "syscall-filter").stdout.splitlines():
        if line.startswith("@"):
            group = members[line.strip()] = []
        elif line.strip() and not line.strip().startswith("#"):
            group.append(line.strip())
    return members


def expand(names):
    return {call for name in names
            for call in (expand(groups()[name]) if name.startswith("@") else [name])}


def unit_rules():
    """Each call that the unit allows, with its conditions, as systemd.exec(5) describes them.

    A condition is (argument, mask, value), and one has to hold. None allows any arguments.
    """
    names = setting("SystemCallFilter")
    assert names and not any(name.startswith("~") for name in names), "only allow lists are read"
    rules = dict.fromkeys(expand(["@default", *names]), [None])

    def narrow(key, **calls):
        if setting(key) not in ([], ["no"]):
            rules.update({call: calls[call] for call in calls.keys() & rules.keys()})

    narrow("RestrictAddressFamilies", socket=[(0, INT_BITS, getattr(socket, family))
                                              for family in setting("RestrictAddressFamilies")])
    not_executable = [(2, mmap.PROT_EXEC, 0)]
    narrow("MemoryDenyWriteExecute", mmap=[(2, mmap.PROT_WRITE, 0), *not_executable],
           mprotect=not_executable, pkey_mprotect=not_executable, shmat=[(2, SHM_EXEC, 0)])
    narrow("RestrictNamespaces", clone=[(0, NEW_NAMESPACES, 0)], unshare=[(0, NEW_NAMESPACES, 0)],
           setns=[], clone3=[])
    narrow("RestrictRealtime", sched_setscheduler=[
        (1, INT_BITS, policy) for policy in (os.SCHED_OTHER, os.SCHED_BATCH, os.SCHED_IDLE)])
    narrow("RestrictSUIDSGID", openat2=[])
    narrow("LockPersonality", personality=[])
    return rules


def compile_filter(rules, missing):
    context = ctypes.c_void_p(libseccomp.seccomp_init(NOTIFY))

    def add(action, call, condition=None):
        number = libseccomp.seccomp_syscall_resolve_name(call.encode())
        compared = condition and struct.pack("IIQQ", condition[0], MASKED_EQ, *condition[1:])
        if number >= 0:  # The groups also name the calls of other architectures.
            assert libseccomp.seccomp_rule_add_array(context, action, number, bool(compared),
                                                     compared) == 0, call

    for call in missing:
        add(ERRNO | errno.ENOSYS, call)
    for call in rules.keys() - missing:
        for condition in rules[call]:
            add(ALLOW, call, condition)
    with tempfile.TemporaryFile() as program:
        assert libseccomp.seccomp_export_bpf(context, program.fileno()) == 0
        libseccomp.seccomp_release(context)
        program.seek(0)
        return program.read()


class Confinement:
    """Starts a server under a seccomp filter, and collects in `refused` what that turns down.

    A filter binds the thread that installs it and that thread's children, so a thread that lives
    only to start the server confines it and leaves the test free.
    """

    def __init__(self, serve):
        self.serve, self.rules, self.refused = serve, unit_rules(), set()
        # systemd answers clone3 with ENOSYS, on which glibc uses clone, whose flags it can check.
        self.missing = set() if self.rules["clone3"] else {"clone3"}

    def start(self, *arguments, **options):
        program = compile_filter(self.rules, self.missing)
        no_capabilities = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
        with ThreadPoolExecutor(1) as thread:
            listener = thread.submit(self.install, program).result()
            threading.Thread(target=self.record, args=[listener], daemon=True).start()
            return thread.submit(self.serve, *arguments, program=PACKAGED, **options,
                                 prefix=no_capabilities * (os.geteuid() == 0)).result()

    @staticmethod
    def install(program):
        code = ctypes.create_string_buffer(program)
        assert libc.prctl(SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        listener = libc.syscall(libseccomp.seccomp_syscall_resolve_name(b"seccomp"),
                                SET_MODE_FILTER, NEW_LISTENER,
                                struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
        assert listener >= 0, os.strerror(ctypes.get_errno())
        return listener

    def record(self, listener):
        """A call is recorded before it returns. The listener hangs up after the last process."""
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while poller.poll()[0][1] & select.POLLIN:
            with contextlib.suppress(FileNotFoundError):  # A signal has interrupted the caller.
                notice = fcntl.ioctl(listener, NOTIF_RECV, bytes(NOTIF_BYTES))
                cookie, number, architecture = struct.unpack_from("Q8xiI", notice)
                name = libseccomp.seccomp_syscall_resolve_num_arch(architecture, number)
                self.refused.add(name.decode() if name else f"system call {number}")
                fcntl.ioctl(listener, NOTIF_SEND, struct.pack("QqiI", cookie, 0, -errno.EPERM, 0))
        os.close(listener)

    def finish(self, server):
        status = server.stop()
        assert not self.refused, "dist/ferry.service.in forbids these calls, or their arguments"
        assert status == 0, server.log


@pytest.fixture
def unit(serve):
    return Confinement(serve)


@pytest.fixture
def on_tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield filled(Path(folder) / "disk.img")


@pytest.fixture
def on_disk():
    """Beside the build, because the folder of a test may be on tmpfs."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        yield filled(Path(folder) / "disk.img")


def filled(path):
    """Its data is not in the page cache, so that a first read has to wait for the disk."""
    with path.open("wb") as file:
        file.write(os.urandom(SIZE))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def use_nvme(server, transport, data):
    host = nvme.Host(server, transport)
    host.read(4096, 8)
    assert host.write(0, data) == host.write(256, data, nvme.FUA) == host.flush() == 0
    assert host.copy(512, (0, 256)) == 0 and host.swap(0, data[:512], data[:512]) == (0, 0)
    assert host.read(512, 256) == data and host.read(8, 8) == data[4 * KIB:8 * KIB]
    host.io.ok(nvme.command(nvme.DSM, 1, 0, 4), struct.pack("<4xIQ", 256, 0))
    host.io.ok(nvme.blocks(nvme.ZEROES, 256, 256))
    assert not any(host.read(256, 8))


def use_scsi(server, carrier, data):
    session = scsi.Session(server, carrier)
    assert session.write(0, data) == session.write(256, data, scsi.FUA) == scsi.GOOD
    session.ok(scsi.SYNCHRONIZE)
    assert session.read(256, 256) == data and session.read(8, 8) == data[4 * KIB:8 * KIB]
    session.ok(struct.pack(">B6xH", 0x42, 24), struct.pack(">HH4xQI4x", 22, 16, 0, 256))  # UNMAP
    session.ok(struct.pack(">BBQI", 0x9E, 0x12, 0, 24), length=24)  # GET LBA STATUS
    session.ok(scsi.blocks(scsi.WRITE_SAME, 256, 256), bytes(512))
    assert not any(session.read(256, 8))
    assert session.reserve_out(0, new_key=1) == session.reserve_out(0, key=1) == scsi.GOOD


def use_rnbd(server, data):
    path = rnbd.Path(server)
    assert path.open() == path.write(0, data) == path.write(256, data, rnbd.FUA) == 0
    assert path.read(256, len(data)) == data
    for operation, length in ((rnbd.FLUSH, 0), (rnbd.DISCARD, 128 * KIB), (rnbd.ZEROES, 128 * KIB)):
        assert path.call(rnbd.io_message(path.device, operation, 0, length), b"").errno == 0
    assert not any(path.read(0, 4 * KIB))


def use_every_way(server, nvme_ways=("tcp", "rdma")):
    for transport in nvme_ways:
        use_nvme(server, transport, os.urandom(128 * KIB))
    for carrier in ("iscsi", "iser"):
        use_scsi(server, carrier, os.urandom(128 * KIB))
    use_rnbd(server, os.urandom(4 * KIB))
    Path("sample").write_bytes(os.urandom(MIB) + bytes(MIB))
    for way in WAYS:
        run(PACKAGED, "copy", "--verify", "sample", server.url(way))


def grow(server):
    server.ctl("resize", "disk", "32M")
    assert scsi.Session(server).write(60000, bytes(512)) == scsi.GOOD


def has_ring(server):
    return "io_uring" in run("ls", "-l", f"/proc/{server.process.pid}/fd", status=None).stdout


def test_a_call_that_the_unit_leaves_out_is_recorded(unit, on_tmpfs):
    del unit.rules["mincore"]
    assert nvme.Host(unit.start(on_tmpfs)).read(0, 8) == on_tmpfs.read_bytes()[:4 * KIB]
    assert "mincore" in unit.refused


def test_a_file_on_tmpfs(unit, on_tmpfs):
    server = unit.start(on_tmpfs)
    use_every_way(server)
    assert str(on_tmpfs) in Path(f"/proc/{server.process.pid}/maps").read_text()
    grow(server)
    unit.finish(server)


@pytest.mark.parametrize("io_uring", [True, False])
def test_a_file_on_a_disk(unit, on_disk, io_uring):
    if not io_uring:
        unit.missing.add("io_uring_setup")
    server = unit.start(on_disk)
    use_every_way(server)
    assert io_uring or not has_ring(server)
    grow(server)
    unit.finish(server)


def test_memory(unit):
    server = unit.start("disk=mem:4M")
    use_every_way(server)
    grow(server)
    unit.finish(server)


@needs_root
@pytest.mark.parametrize("io_uring", [True, False])
def test_a_block_device(unit, on_disk, io_uring):
    if not io_uring:
        unit.missing.add("io_uring_setup")
    device = run("losetup", "--find", "--show", on_disk).stdout.strip()
    try:
        server = unit.start(f"disk={device}")
        use_every_way(server)
        uses_aio = "[aio]" in Path(f"/proc/{server.process.pid}/maps").read_text()
        assert uses_aio == ("io_uring is not available" in server.log) != has_ring(server)
        assert io_uring or uses_aio
        os.truncate(on_disk, 32 * MIB)
        run("losetup", "--set-capacity", device)
        grow(server)
        unit.finish(server)
    finally:
        run("losetup", "--detach", device)


def test_protection(unit, on_disk):
    server = unit.start("--protection", 1, on_disk)
    use_every_way(server, nvme_ways=())  # Only ferry's own NVMe host sends protection information.
    grow(server)
    unit.finish(server)


def test_an_image_in_ceph(unit, image):  # noqa: F811
    server = unit.start("--gateway", "a", f"disk=rbd:{image}")
    await_true(lambda: server.listed()["disk"]["role"] == "active")
    use_every_way(server)
    grow(server)
    unit.finish(server)


def test_upgrades(unit, on_disk):
    """The first leaves a keeper behind, and the second does not."""
    server = unit.start(on_disk)
    server.ctl("add", "mem:1M")
    host = nvme.Host(server)
    for _ in range(2):
        server.upgrade()
        assert host.read(0, 8) == on_disk.read_bytes()[:4 * KIB]
    unit.finish(server)


def test_control_metrics_keys_and_reloading(unit, monkeypatch):
    key_file("tls", "NVMeTLSkey-1")
    key_file("dhchap", "DHHC-1")
    disk = {"source": "disk.img", "size": "1M", "nqn": NQN, "iqn": IQN, "iops-limit": 1000,
            "allow": "127.0.0.1", "tls-key-file": "tls", "dhchap-key-file": "dhchap"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + manager.getsockname()[1:].decode())
        server = unit.start("--config", write(disk), "--metrics", "localhost:0", nqn=None)
        run(PACKAGED, "copy", "--consistency=none", "--tls-key-file", "tls", "--dhchap-key-file",
            "dhchap", server.url(), "copy.img")
        assert nvme.Host(server, nqn=nvme.DISCOVERY).log(0x70, 1024)
        assert "ferry_requests_total" in scrape(server)
        for request in (["add", "--size", "1M", "more=more.img"], ["list"], ["sessions"],
                        ["path", "more", "127.0.0.1", "standby"], ["reservations", "more"],
                        ["clear-reservations", "more"], ["drop", "127.0.0.1"], ["remove", "more"],
                        ["apply", write(disk, {"source": "null:1M"}, listen="127.0.0.2")]):
            server.ctl(*request)
        write(disk)
        server.process.send_signal(signal.SIGHUP)
        await_true(lambda: "reloaded" in server.log)
        unit.finish(server)
        assert manager.recv(99, socket.MSG_DONTWAIT) == b"READY=1"
