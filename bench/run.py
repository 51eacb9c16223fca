"""ferry beside its baselines, interleaved in one run. docs/performance.md has the method."""
import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FERRY = ROOT / "build/ferry"
CEILING = ROOT / "build/bench/ceiling"
LAB = ROOT / "tests/lab"
MIB = 1 << 20
# What, beside what, and the ratio that it should reach.
RATIOS = [
    ("NVMe/TCP", "ceiling", 0.6),
    ("NVMe/RDMA, embedded iWARP", "NVMe/TCP", 0.8),
    ("iSCSI/TCP", "NVMe/TCP", 0.9),
    ("iSCSI/TCP", "tgt", 2.5),
    ("iSER, embedded iWARP", "NVMe/TCP", None),
    ("RNBD, embedded iWARP", "NVMe/RDMA, embedded iWARP", None),
    ("rxe: ferry RNBD", "rxe: rnbd-server", 0.8),
    ("rxe: ferry NVMe/RDMA", "rxe: nvmet-rdma", None),
    ("rxe: ferry iSER", "rxe: tgt", 1.2),
    ("rxe: ferry iSER", "rxe: ib_isert", None),
]

Samples = dict[str, list[float]]


@dataclass
class Bench:
    folder: Path
    seconds: float
    target_cpu: int
    client_cpu: int

    @property
    def disk(self) -> Path:
        return self.folder / "disk.img"

    @contextlib.contextmanager
    def target(self, *command: object) -> Iterator[tuple[int, str]]:
        """Gives the server's process ID, and the line that it prints once it listens."""
        with subprocess.Popen(["taskset", "-c", str(self.target_cpu), *map(str, command)],
                              stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                yield server.pid, server.stdout.readline()
            finally:
                server.terminate()

    def client(self, *command: object) -> Any:
        return json.loads(subprocess.check_output(
            ["taskset", "-c", str(self.client_cpu), *map(str, command)]))

    def serve(self, *options: object) -> contextlib.AbstractContextManager[tuple[int, str]]:
        return self.target(FERRY, "serve", "--json", "--listen", "127.0.0.1", "--nvme-port", 0,
                           "--discovery-port", 0, "--iscsi-port", 0, "--rtrs-port", 0,
                           "--state-dir", self.folder, *options, self.disk)

    def drive(self, url: str) -> float:
        return float(self.client(FERRY, "bench", "--json", "--fabric", "iwarp", "--seconds",
                                 self.seconds, url)["iops"])

    def ceiling(self) -> float:
        with self.target(CEILING, "serve", self.disk) as (_, port):
            return float(self.client(CEILING, "drive", port.strip(), self.disk, self.seconds))

    def ferry(self, scheme: str) -> float:
        with self.serve() as (_, banner):
            urls = json.loads(banner)["volumes"][0]["urls"]
            return self.drive(next(url for url in urls if url.startswith(scheme + ":")))

    def tgt(self, backend: str) -> float:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        control = f"--control-port {port % 32768}"
        with self.target("sh", "-c", f"echo && exec tgtd -f {control} --iscsi "
                         f"portal=127.0.0.1:{port} >/dev/null 2>&1") as (pid, _):
            try:
                time.sleep(0.3)
                for line in ("target -o new -t 1 -T iqn.2026-01.test:tgt",
                             "target -o bind -t 1 -I ALL",
                             f"logicalunit -o new -t 1 -l 1 -E {backend} -b {self.disk}"):
                    subprocess.run(f"tgtadm {control} -L iscsi -m {line}".split(), check=True)
                return self.drive(f"iscsi://127.0.0.1:{port}/iqn.2026-01.test:tgt/1")
            finally:
                os.kill(pid, signal.SIGKILL)  # It ignores SIGTERM.

    def cases(self) -> dict[str, Callable[[], float]]:
        cases = {
            "ceiling": self.ceiling,
            "NVMe/TCP": lambda: self.ferry("nvme+tcp"),
            "NVMe/RDMA, embedded iWARP": lambda: self.ferry("nvme+rdma"),
            "iSCSI/TCP": lambda: self.ferry("iscsi"),
            "iSER, embedded iWARP": lambda: self.ferry("iser"),
            "RNBD, embedded iWARP": lambda: self.ferry("rnbd"),
        }
        if os.geteuid() == 0 and shutil.which("tgtd"):
            cases.update({"tgt, rdwr": lambda: self.tgt("rdwr"),
                          "tgt, aio": lambda: self.tgt("aio")})
        return cases


@contextlib.contextmanager
def filled_bench(seconds: float) -> Iterator[Bench]:
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise SystemExit("the target and the client each need a CPU")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        bench = Bench(Path(folder), seconds, cpus[0], cpus[-1])
        with bench.disk.open("wb") as disk:
            for _ in range(1024):
                disk.write(os.urandom(MIB))
        yield bench


def cpu_ns(pid: int) -> int:
    return sum(int(path.read_text().split()[0])
               for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB


def report_footprint(bench: Bench) -> None:
    starts = []
    for _ in range(9):
        begun = time.monotonic()
        with bench.serve():
            starts.append(time.monotonic() - begun)
    print(f"Listens after {1000 * statistics.median(starts):.1f} ms (goal: 50)")
    with bench.serve() as (pid, banner):
        fresh = resident_mib(pid)
        for url in json.loads(banner)["volumes"][0]["urls"]:
            bench.client(FERRY, "bench", "--json", "--bs", "128k", "--seconds", 0.5, url)
        time.sleep(5)
        before = cpu_ns(pid)
        time.sleep(3)
        print(f"Rests in {fresh:.1f} MiB, and {resident_mib(pid):.1f} after a load (goal: 16)")
        print(f"Uses {(cpu_ns(pid) - before) / 1000:.0f} us of CPU in 3 idle seconds (goal: 0)")


def measure_in_lab(script: str, rounds: int) -> Samples:
    samples: Samples = {}
    subprocess.run([LAB / "setup"], check=True)
    output = subprocess.check_output(
        [LAB / "run", ROOT / "bench" / script], cwd=ROOT, text=True, stdin=subprocess.DEVNULL,
        env=dict(os.environ, LAB_ARGUMENT=str(rounds), LAB_SECONDS="1800"))
    for line in output.splitlines():
        if line.startswith("rxe: "):
            name, iops = line.rsplit(maxsplit=1)
            samples.setdefault(name, []).append(float(iops))
    return samples


def report_speeds(samples: Samples) -> None:
    print(f"\n{'4 KiB random reads, depth 32':32}{'median':>9}{'lowest':>9}{'highest':>9}  IOPS")
    for name, values in samples.items():
        print(f"{name:32}{statistics.median(values):9.0f}{min(values):9.0f}{max(values):9.0f}")
    print()
    for name, baseline, goal in RATIOS:
        # A peer is measured by its best variant.
        variants = [statistics.median(values) for case, values in samples.items()
                    if baseline in (case, case.split(",")[0])]
        if name not in samples or not variants:
            print(f"{name} / {baseline}: not measured")
            continue
        ratio = statistics.median(samples[name]) / max(variants)
        print(f"{name} / {baseline}: {ratio:.2f}" + (f" (goal: {goal})" if goal else ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--only", choices=["loopback", "footprint", "lab"])
    options = parser.parse_args()
    samples: Samples = {}
    with filled_bench(options.seconds) as bench:
        if options.only in (None, "footprint"):
            report_footprint(bench)
        for _ in range(options.rounds if options.only in (None, "loopback") else 0):
            for name, measure in bench.cases().items():
                samples.setdefault(name, []).append(measure())
    if options.only in (None, "lab") and os.geteuid() == 0:
        samples.update(measure_in_lab("rxe.sh", options.rounds))
    elif options.only in (None, "lab"):
        print("Skipped the lab, which needs root")
    if samples:
        report_speeds(samples)


if __name__ == "__main__":
    main()
