"""How long hosts wait during an upgrade, and what many upgrades leave. See docs/performance.md."""
import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rig import FERRY, ROOT, resident_mib
from scale import ask, serve

NQN = "nqn.2026-01.test:v"
SETTLE_S = 0.5  # The old server's exit, and the new one's first use of its memory, count too.


@contextlib.contextmanager
def volumes(count: int, place: Path) -> Iterator[tuple[Path, int]]:
    """Gives the state directory, and the ID of the process that was started."""
    with tempfile.TemporaryDirectory(dir=place) as name:
        folder = Path(name)
        (folder / "ferry.yaml").write_text(json.dumps({
            "nvme-port": 0, "discovery-port": 0, "iscsi-port": 0, "rtrs-port": 0, "state-dir": ".",
            "volumes": [{"source": f"v{n}.img", "size": "16M" if count == 1 else "1M",
                         "nqn": f"{NQN}{n}"} for n in range(count)]}))
        with serve(FERRY, folder) as (pid, _):
            yield folder, pid


@contextlib.contextmanager
def hosts(folder: Path, group: str, longest_ms: list[float]) -> Iterator[None]:
    """Each has a volume of its own. They cannot reconnect, so a lost connection is a failure."""
    port = ask(folder, command="list")["nvme_port"]
    with subprocess.Popen([ROOT / "build/bench/hosts", "127.0.0.1", str(port), f"{NQN}%", "1",
                           "3600", group], stdout=subprocess.PIPE) as load:
        assert load.stdout
        try:
            load.stdout.readline()
            yield
        finally:
            load.send_signal(signal.SIGINT)
        longest_ms.append(json.load(load.stdout)["latency_us"]["max"] / 1000)


def upgrade(folder: Path) -> float:
    """Returns the pause, as the server has measured it."""
    reply = json.loads(subprocess.check_output(
        [FERRY, "ctl", "--state-dir", folder, "upgrade", "--json"]))
    return float(reply["pause_ms"])


def spread(samples: list[float]) -> str:
    return f"{statistics.median(samples):.0f} ({min(samples):.0f} to {max(samples):.0f})"


def report_waits(count: int, group: str, target_ms: int, rounds: int, place: Path) -> bool:
    upgraded: list[float] = []
    quiet: list[float] = []
    pauses = []
    with volumes(count, place) as (folder, _):
        with hosts(folder, group, []):  # The files get their blocks.
            time.sleep(2 * SETTLE_S)
        for _ in range(rounds):
            with hosts(folder, group, upgraded):
                began = time.monotonic()
                time.sleep(SETTLE_S)
                pauses.append(upgrade(folder))
                time.sleep(SETTLE_S)
                seconds = time.monotonic() - began
            with hosts(folder, group, quiet):
                time.sleep(seconds)
    print(f"{count:7}{group:>15}{spread(quiet):>20}{spread(upgraded):>20}{spread(pauses):>20}"
          f"{target_ms:8}", flush=True)
    return statistics.median(upgraded) < target_ms


def footprint(pid: int) -> str:
    counts = (len(os.listdir(f"/proc/{pid}/{kind}")) for kind in ("fd", "task"))
    return "".join(f"{count:13}" for count in counts) + f"{resident_mib(pid):13.1f}"


def report_footprint(upgrades: int, place: Path) -> None:
    print(f"{'':20}  descriptors      threads          MiB")
    with volumes(10, place) as (folder, first), hosts(folder, "10:4:4096:w", []):
        time.sleep(SETTLE_S)
        print(f"{'a fresh start':20}{footprint(first)}")
        for _ in range(upgrades):
            upgrade(folder)
        last = ask(folder, command="list")["pid"]
        time.sleep(SETTLE_S)
        print(f"{f'after {upgrades} upgrades':20}{footprint(last)}")
        print(f"{'its keeper':20}{footprint(first)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--upgrades", type=int, default=100)
    parser.add_argument("--folder", type=Path, default=ROOT / "build",
                        help="on the file system to measure")
    options = parser.parse_args()
    print("The longest wait of a host, in ms: the median of the rounds, and their range")
    print(f"volumes{'hosts':>15}{'no upgrade':>20}{'an upgrade':>20}{'the pause':>20}  target")
    met = [report_waits(count, group, target_ms, options.rounds, options.folder)
           for count, group, target_ms in ((1, "1:32:4096:w", 100), (1000, "1000:1:4096:w", 500))]
    report_footprint(options.upgrades, options.folder)
    if not all(met):
        print("A target was missed.")


if __name__ == "__main__":
    main()
