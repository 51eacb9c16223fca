"""What reservations, protection and compare-and-write cost. See docs/performance.md."""
import argparse
import json
import os
import statistics
import subprocess
import sys
import uuid

from run import FERRY, ROOT, Bench, Samples, filled_bench

HOST = "nqn.2026-01.test:bench"
# How ferry's own host makes its identifier.
HOST_ID = uuid.uuid5(uuid.UUID("3b1f6c0e-8a52-4d79-9c41-e2570db693f8"), HOST)
# What, beside what, and the share of that which it should keep.
RATIOS = [("holding a reservation", "4 KiB reads", 0.97),
          ("protected, iSCSI without tags", "128 KiB reads, iSCSI", 0.85),
          ("protected, NVMe/TCP with tags", "128 KiB reads, NVMe/TCP", 0.85),
          ("beside compare-and-write", "beside plain writes", 0.95)]


def measure(bench: Bench, scheme: str, size: str, *, protected: bool = False,
            neighbour: str = "") -> float:
    # Each has a state directory of its own, since reservations and protection are stored.
    state = bench.folder / ("protected" if protected else str(uuid.uuid4()))
    with bench.serve("--state-dir", state, *["--protection", 1] * protected) as (_, line):
        banner = json.loads(line)
        volume = banner["volumes"][0]
        command = [sys.executable, ROOT / "tests/interop/neighbour.py", str(banner["nvme_port"]),
                   volume["nqn"], *neighbour.split()] if neighbour else ["echo"]
        with subprocess.Popen(command, stdout=subprocess.PIPE,
                              env=dict(os.environ, PYTHONPATH=str(ROOT / "tests"))) as other:
            try:
                assert other.stdout and other.stdout.readline()
                return float(bench.client(
                    FERRY, "bench", "--json", "--seconds", bench.seconds, "--bs", size,
                    "--host-nqn", HOST,
                    *(["--rw", "randwrite", "--overwrite"] if neighbour in ("swap", "write") else []),
                    next(url for url in volume["urls"] if url.startswith(scheme)))["iops"])
            finally:
                other.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    samples: Samples = {}
    with filled_bench(options.seconds) as bench:
        readers = {
            "4 KiB reads": lambda: measure(bench, "nvme+tcp", "4k"),
            "holding a reservation": lambda: measure(bench, "nvme+tcp", "4k",
                                                     neighbour=f"reserve {HOST_ID}"),
            "128 KiB reads, iSCSI": lambda: measure(bench, "iscsi", "128k"),
            "protected, iSCSI without tags": lambda: measure(bench, "iscsi", "128k", protected=True),
            "128 KiB reads, NVMe/TCP": lambda: measure(bench, "nvme+tcp", "128k"),
            "protected, NVMe/TCP with tags": lambda: measure(bench, "nvme+tcp", "128k",
                                                             protected=True)}
        writers = {
            "beside plain writes": lambda: measure(bench, "nvme+tcp", "4k", neighbour="write"),
            "beside compare-and-write": lambda: measure(bench, "nvme+tcp", "4k", neighbour="swap")}
        for cases in (readers, writers):  # The second outdate the tags.
            for _ in range(options.rounds):
                for name, case in cases.items():
                    samples.setdefault(name, []).append(case())
    for name, baseline, goal in RATIOS:
        ours, theirs = (statistics.median(samples[case]) for case in (name, baseline))
        print(f"{name}: {ours:.0f} IOPS, {ours / theirs:.2f} of {baseline} (goal: {goal})")


if __name__ == "__main__":
    main()
