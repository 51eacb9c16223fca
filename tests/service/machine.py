"""A Debian 12 system that systemd-nspawn boots, alone in a network namespace."""
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from harness import BUILD, PATIENCE_S, ROOT, await_true, run

CACHE = BUILD / "service"
LAST_RELEASE = "05f5dc0"
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}

# The system gets a cgroup of its own, in a unified hierarchy whatever this machine has.
BOOT = """echo $$ >"$1/cgroup.procs"
    mount -t tmpfs none /run
    mount -t tmpfs none /sys/fs/cgroup
    mount -t cgroup2 none /sys/fs/cgroup
    mount -t overlay none -o "lowerdir=$2,upperdir=upper,workdir=work" root
    exec systemd-nspawn --directory root --boot --private-network --keep-unit --register=no \\
        --link-journal=no --resolv-conf=off --console=pipe"""


def package():
    (built,) = BUILD.glob("ferry_*.deb")
    return built


def released_package():
    kept = CACHE / f"ferry_{LAST_RELEASE}.deb"
    if not kept.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            run("sh", "-ec", 'git archive "$0" | tar -x -C "$1"', LAST_RELEASE, folder, cwd=ROOT)
            run("make", "-C", folder, "deb", env=ENVIRONMENT, timeout=900)
            shutil.move(next(Path(folder).glob("build/ferry_*.deb")), kept)
    return kept


def debian_root():
    """It has what the package depends on, since the system has no network to fetch that over."""
    fields = run("dpkg-deb", "--show", "--showformat=${Depends}, ${Recommends}", package()).stdout
    wanted = ",".join(sorted({"systemd-sysv", "dbus", "iproute2", "sudo", "openssl", "curl",
                              *(each.split()[0] for each in fields.split(","))}))
    root = CACHE / f"root-{hashlib.sha256(wanted.encode()).hexdigest()[:8]}"
    if not root.exists():
        CACHE.mkdir(exist_ok=True)
        draft = CACHE / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        run("mmdebstrap", "--variant=apt", f"--include={wanted}", "bookworm", draft,
            "http://deb.debian.org/debian", timeout=900)
        draft.rename(root)
    return root


def own_cgroup():
    mount = run("findmnt", "--noheadings", "--output=TARGET", "--types=cgroup2").stdout.split()[0]
    return Path(mount + re.search("^0::(.*)", Path("/proc/self/cgroup").read_text(), re.M)[1])


class Machine:
    """What it writes goes to the current folder, and outlasts reboot()."""

    def __init__(self, root):
        self.root = root
        for name in ("upper", "work", "root"):
            os.mkdir(name)

    def __enter__(self):
        self.cgroup = Path(tempfile.mkdtemp(prefix="ferry-test.", dir=own_cgroup()))
        self.cgroup.chmod(0o755)
        with open("console", "a") as console:
            self.nspawn = subprocess.Popen(
                ["unshare", "--mount", "sh", "-ec", BOOT, "-", self.cgroup, self.root],
                stdin=subprocess.DEVNULL, stdout=console, stderr=console, env=ENVIRONMENT)
        try:
            await_true(self.is_up, interval_s=0.05)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.nspawn.poll() is None:
            os.kill(self.init() or self.nspawn.pid, signal.SIGKILL)
        self.nspawn.wait(PATIENCE_S)
        await_true(lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self.cgroup, topdown=False):
            os.rmdir(folder)

    def init(self):
        members = self.cgroup / "payload/init.scope/cgroup.procs"
        return min(map(int, members.read_text().split()), default=0) if members.exists() else 0

    def is_up(self):
        assert self.nspawn.poll() is None, Path("console").read_text()
        self.pid = self.init()
        return self.pid and self.sh("systemctl is-system-running", None) in ("running", "degraded")

    def reboot(self):
        self.sh("systemctl --no-block poweroff", None)
        self.nspawn.wait(PATIENCE_S)
        self.__exit__()
        self.__enter__()

    def sh(self, script, status=0, **options):
        """Runs it as root, and returns all that it printed."""
        return run("nsenter", "--target", self.pid, "--mount", "--pid", "--net", "--uts", "--ipc",
                   "sh", "-ec", f"exec 2>&1; {script}", status=status, env=ENVIRONMENT,
                   **options).stdout.strip()

    def install(self, deb):
        with deb.open("rb") as file:
            return self.sh("cat >/root/ferry.deb; dpkg --install /root/ferry.deb", stdin=file)

    def configure(self, text):
        self.sh("cat >/etc/ferry/ferry.yaml", input=text)

    def listed(self):
        return json.loads(self.sh("ferry ctl list --json"))

    def volumes(self):
        return {volume["name"]: volume for volume in self.listed()["volumes"]}

    def property(self, name):
        return self.sh(f"systemctl show --value --property={name} ferry")

    def log(self):
        return self.sh("journalctl --sync; journalctl --boot --output=cat --unit=ferry")

    def write(self, name, words):
        """Writes a volume's first block, as a host."""
        self.sh(f"printf {words} >/root/block; truncate -s 4096 /root/block; "
                f"ferry copy /root/block {self.volumes()[name]['urls'][0]} </dev/null")

    def read(self, name):
        return self.sh(f"ferry copy {self.volumes()[name]['urls'][0]} /root/copy >/dev/null 2>&1; "
                       "head -c 4096 /root/copy | tr -d '\\0'")
