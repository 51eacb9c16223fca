"""Avahi's own browser finds the server, from a second network namespace with its own daemon."""
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import await_true, needs_root, run
from peer import DISCOVERY, Host
from test_config import write

pytestmark = needs_root

BUS = """<busconfig><type>system</type><listen>unix:path={}</listen><auth>EXTERNAL</auth>
<policy context="default"><allow user="*"/><allow own="*"/><allow send_destination="*"/>
<allow receive_sender="*"/></policy></busconfig>"""
# Its PID file has a fixed path, and no other daemon's service files are wanted.
AVAHI = ('mount -t tmpfs none /run && mount -t tmpfs none /etc/avahi/services && '
         'exec avahi-daemon --no-drop-root --no-chroot --no-rlimits --file "$0"')
SERVER, ALIAS, HOST = "192.0.2.1", "192.0.2.5", "192.0.2.2"


@contextmanager
def running(*command, **options):
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL,
                          stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


class Machine:
    """A network namespace with a system bus."""

    def __init__(self, keep, name):
        self.name, bus = name, Path(f"{name}.bus").resolve()
        holder = keep(running("unshare", "--net", "sleep", "600"))
        await_true(lambda: os.readlink(f"/proc/{holder.pid}/ns/net")
                   != os.readlink("/proc/thread-self/ns/net"))
        self.pid, self.address = holder.pid, f"unix:path={bus}"
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net", "env",
                      f"DBUS_SYSTEM_BUS_ADDRESS={self.address}"]
        Path(f"{name}.xml").write_text(BUS.format(bus))
        keep(running("dbus-daemon", "--nofork", f"--config-file={name}.xml"))
        await_true(bus.exists)
        run(*self.enter, "ip", "link", "set", "lo", "up")

    def avahi(self):
        Path(f"{self.name}.conf").write_text(f"[server]\nhost-name={self.name}\nuse-ipv6=no\n")
        return running(*self.enter, "unshare", "--mount", "sh", "-c", AVAHI,
                       os.path.abspath(f"{self.name}.conf"))

    def found(self):
        """The address, the port and the TXT record of each service."""
        said = run(*self.enter, "avahi-browse", "-trpk", "_nvme-disc._tcp", status=None).stdout
        return sorted((*fields[7:9], sorted(fields[9].split())) for line in said.splitlines()
                      if (fields := line.split(";"))[:2] == ["=", "eth0"])


@pytest.fixture
def machines(keep):
    near, far = Machine(keep, "store"), Machine(keep, "host")
    run(*near.enter, "ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", far.pid)
    for machine, addresses in (near, [SERVER, ALIAS]), (far, [HOST]):
        for address in addresses:
            run(*machine.enter, "ip", "address", "add", f"{address}/24", "dev", "eth0")
        run(*machine.enter, "ip", "link", "set", "eth0", "up")
    keep(far.avahi())
    return near, far


def test_a_host_finds_the_address_that_is_listened_on(serve, keep, machines):
    near, far = machines

    def configure(**top):
        return write({"source": "mem:1M"}, allow="any", **top)

    server = serve("--config", configure(listen=["127.0.0.1", ALIAS], mdns=True), nqn=None,
                   prefix=near.enter)
    await_true(lambda: "once avahi-daemon runs" in server.log)
    service = (str(server.port), [f'"nqn={DISCOVERY}"', '"p=tcp"'])
    with near.avahi():
        await_true(lambda: far.found() == [(ALIAS, *service)])
    await_true(lambda: not far.found())
    keep(near.avahi())
    server.upgrade()
    await_true(lambda: far.found() == [(ALIAS, *service)])
    server.ctl("apply", configure(listen="*", mdns=False))
    await_true(lambda: not far.found())
    server.ctl("apply", configure(listen="0.0.0.0", mdns=True))
    await_true(lambda: far.found() in ([(SERVER, *service)], [(ALIAS, *service)]))
    assert server.stop() == 0
    await_true(lambda: not far.found())


def test_it_says_so_if_no_other_machine_can_connect(serve, monkeypatch):
    monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=missing")
    server = serve("--mdns", "mem:1M")
    assert "nothing is announced" in server.log and Host(server).flush() == 0
