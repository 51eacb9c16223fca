"""Runs the programs under test. Unless a test says otherwise, they are the sanitized ones."""
import json
import os
import pty
import select
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CHECKED = BUILD / "asan"
FERRY = CHECKED / "ferry"
NQN = "nqn.2026-01.test:disk"
IQN = "iqn.2026-01.test:disk"
SOAK = bool(os.environ.get("SOAK"))
HAS_SWAP = "SwapTotal: 0 kB" not in " ".join(Path("/proc/meminfo").read_text().split())
KIB = 1024
MIB = 1024 * KIB
PATIENCE_S = int(os.environ.get("PATIENCE_S", 60))
WAYS = ["rdma", "tcp", "iser", "iscsi", "rnbd"]

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
each_transport = pytest.mark.parametrize("transport", ["rdma", "tcp"])
each_way = pytest.mark.parametrize("transport", WAYS)


def run(*command, status=0, timeout=PATIENCE_S, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, timeout=timeout,
                          encoding="utf-8", errors="surrogateescape", **options)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def ferry(*arguments, **options):
    return run(FERRY, *arguments, **options)


def ferry_json(*arguments):
    return json.loads(ferry(*arguments, "--json").stdout)


def refusal(*arguments, status):
    """The one line with which ferry turns these arguments down."""
    done = ferry(*arguments, status=status)
    assert done.stdout == "" and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def on_a_terminal(*arguments, answer, **options):
    """Returns the exit status, and all that the terminal showed."""
    terminal, device = pty.openpty()
    os.write(terminal, answer)
    status = subprocess.run([FERRY, *arguments], stdout=device, stderr=device,
                            timeout=PATIENCE_S, **(options or {"stdin": device})).returncode
    os.write(device, b"END")
    shown = b""
    while not shown.endswith(b"END") and select.select([terminal], [], [], PATIENCE_S)[0]:
        shown += os.read(terminal, 4096)
    os.close(terminal)
    os.close(device)
    return status, shown.decode()


def await_true(condition, interval_s=0.005):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(interval_s)


def await_end(pid):
    """Waits until every thread of a process has exited. It need not be a child."""
    with suppress(ProcessLookupError), open(os.pidfd_open(pid)) as process:
        poller = select.poll()
        poller.register(process)
        assert poller.poll(1000 * PATIENCE_S), "it never ended"


def await_taken(*streams):
    """Waits until the peers of loopback IPv4 sockets have read all that was sent to them."""
    ends = {tuple(f":{port:04X}" for _, port in (stream.getsockname(), stream.getpeername()))
            for stream in streams}

    def queued():
        for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
            _, local, remote, _, queues = line.split()[:5]
            unsent, unread = (int(count, 16) for count in queues.split(":"))
            pair = local[-5:], remote[-5:]
            yield unsent if pair in ends else pair[::-1] in ends and unread

    await_true(lambda: not any(queued()))


def cached_bytes(path):
    return int(run("fincore", "--bytes", "--noheadings", "--output", "RES", path).stdout)


class Server:
    """`faults` chooses the ferry of faulty_sys.c, and holds its further environment.

    It has the ports of the server that it comes `after`, and with no `nqn` the default names.
    """

    def __init__(self, *arguments, after=None, nqn=NQN, program=FERRY, prefix=(), faults=None):
        environment = dict(os.environ)
        self.faults = Path(tempfile.mkdtemp(dir=".")).resolve()
        if faults is not None:
            program = Path(program).parent / "tests/faulty_ferry"
            environment.update(faults, FAULTS=str(self.faults))
        self.log_path = self.faults / "log"
        self.stopped = False
        self.releases = 0
        self.ctl_options = []
        self.admin_queues = []
        self.disks = []  # Kept here, because a host that is collected disconnects.
        ports = [word for service in ("nvme", "iscsi", "rtrs") for word in (
            f"--{service}-port", after.banner[f"{service}_port"] if after else 0)]
        command = [*prefix, program, "serve", "--json", *ports, "--threads", 2, "--discovery-port",
                   "none", *(["--nqn", nqn, "--iqn", IQN] if nqn else []), *arguments]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen([str(word) for word in command], env=environment,
                                            stdout=subprocess.PIPE, stderr=log)
        self.pid = self.process.pid  # After an upgrade, `process` is only its keeper.
        line = self.process.stdout.readline()
        assert line, self.log
        self.banner = json.loads(line)
        self.port = self.banner["nvme_port"]
        self.iscsi_port = self.banner["iscsi_port"]
        self.volumes = self.banner["volumes"]
        self.uuid = self.volumes[0]["uuid"] if self.volumes else None

    @property
    def log(self):
        """All that has been logged so far. The log's thread ends when no lines are queued."""
        def is_written():
            try:
                names = Path(f"/proc/{self.pid}/task").glob("*/comm")
                return all(name.read_text() != "ferry-log\n" for name in names)
            except OSError:  # A thread has just ended.
                return False

        await_true(is_written)
        return self.log_path.read_text()

    def url(self, transport="tcp", index=0):
        volume = self.volumes[index]
        if transport == "rnbd":
            return f"rnbd://127.0.0.1:{self.banner['rtrs_port']}/{volume['name']}"
        if transport in ("iser", "iscsi"):
            return f"{transport}://127.0.0.1:{self.iscsi_port}/{volume['iqn']}/{volume['lun']}"
        return f"nvme+{transport}://127.0.0.1:{self.port}/{volume['nqn']}"

    def ctl(self, *arguments):
        return ferry_json("ctl", *self.ctl_options, *arguments)

    def upgrade(self, *arguments):
        reply = self.ctl("upgrade", *arguments)
        self.pid = reply.get("pid", self.pid)
        return reply

    def fail_upgrade(self):
        """Has hosts paused and their state saved, for a new program that then exits."""
        said = ferry("ctl", *self.ctl_options, "upgrade", "--program",
                     ROOT / "tests/interop/quitter.py", status=1)
        assert "still serving" in said.stderr and " 42" in said.stderr, said.stderr

    def listed(self):
        """Its volumes as they are now, by name."""
        self.volumes = self.ctl("list")["volumes"]
        return {volume["name"]: volume for volume in self.volumes}

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def stall(self, what):
        (self.faults / "stalled").unlink(missing_ok=True)
        (self.faults / "draft").write_bytes(bytes(self.releases))
        (self.faults / "draft").rename(self.faults / f"stall-{what}")

    def stall_one_write(self):
        """Later writes pass, so whatever holds one of them back is the server itself."""
        (self.faults / "stalled").unlink(missing_ok=True)
        (self.faults / "catch-write").touch()

    def await_stall(self, calls=1):
        stalled = self.faults / "stalled"
        await_true(lambda: stalled.exists() and stalled.stat().st_size >= calls)

    @contextmanager
    def fault(self, name):
        """Switches on a fault of faulty_sys.c, and requires that some call meets it."""
        (self.faults / "struck").unlink(missing_ok=True)
        (self.faults / name).touch()
        try:
            yield
        finally:
            (self.faults / name).unlink(missing_ok=True)
        assert (self.faults / "struck").exists(), f"no call met {name}"

    def release(self):
        self.releases += 1
        for path in self.faults.glob("stall-*"):
            path.unlink()

    def freeze(self):
        """Returns when every thread has stopped, which is some time after the signal."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def stop(self, how=signal.SIGTERM):
        self.stopped = True
        self.process.send_signal(how)
        self.release()
        try:
            status = self.process.wait(PATIENCE_S)
            await_end(self.pid)  # A server ends a moment after a keeper that is killed.
            return status
        finally:
            self.process.kill()
            self.process.stdout.close()
            self.admin_queues.clear()
            self.disks.clear()

    def stop_damaged(self):
        """Stops a server whose last flush may fail, so that only its log can show a bug."""
        status = self.stop()
        assert status in (0, 1) and "Sanitizer" not in self.log, self.log
        return status
