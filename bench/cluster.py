"""What reservations, protection and compare-and-write cost. See docs/performance.md."""
import argparse
import os
import subprocess
import sys
import uuid
from functools import partial

from report import Ratio, Results, publish
from rig import NQN, ROOT, Figures, Load, Rig, filled_rig

HOST = "nqn.2026-01.test:bench"
# How ferry's own host makes its identifier.
HOST_ID = uuid.uuid5(uuid.UUID("3b1f6c0e-8a52-4d79-9c41-e2570db693f8"), HOST)
RATIOS = [Ratio("4 KiB reads: reserved", "4 KiB reads: plain", 0.97),
          Ratio("128 KiB by iSER: protected", "128 KiB by iSER: plain", 0.85),
          Ratio("128 KiB by NVMe/TCP: protected", "128 KiB by NVMe/TCP: plain", 0.85),
          Ratio("4 KiB writes: beside swaps", "4 KiB writes: beside writes", 0.95)]


def measure(rig: Rig, scheme: str, load: Load, protected: bool = False,
            neighbour: str = "") -> Figures:
    # Each has a state directory of its own, since reservations and protection are stored.
    state = rig.folder / ("protected" if protected else str(uuid.uuid4()))
    with rig.ferry(rig.disk, "--state-dir", state, *["--protection", 1] * protected) as target:
        command = [sys.executable, str(ROOT / "tests/interop/neighbour.py"),
                   str(target.ports["nv"]), NQN,
                   *neighbour.split()] if neighbour else ["echo"]
        with subprocess.Popen(command, stdout=subprocess.PIPE,
                              env=dict(os.environ, PYTHONPATH=str(ROOT / "tests"))) as other:
            try:
                assert other.stdout and other.stdout.readline()
                return rig.ferry_bench(target, scheme, load, "--host-nqn", HOST)
            finally:
                other.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    results: Results = {}
    with filled_rig(options.seconds) as rig:
        readers = {"4 KiB reads: plain": partial(measure, rig, "nvme+tcp", Load()),
                   "4 KiB reads: reserved": partial(measure, rig, "nvme+tcp", Load(),
                                                    neighbour=f"reserve {HOST_ID}")}
        # RNBD carries no tags; with the other two, the client checks them too.
        for name, scheme in (("RNBD", "rnbd"), ("iSER", "iser"), ("NVMe/TCP", "nvme+tcp")):
            for kind in ("plain", "protected"):
                readers[f"128 KiB by {name}: {kind}"] = partial(
                    measure, rig, scheme, Load(size=128 << 10), kind == "protected")
        writers = {f"4 KiB writes: beside {job}s": partial(measure, rig, "nvme+tcp",
                                                           Load("randwrite"),
                                                           neighbour=job)
                   for job in ("write", "swap")}
        for cases in (readers, writers):  # The second outdate the tags.
            for _ in range(options.rounds):
                for name, case in cases.items():
                    results.setdefault(name, []).append(case())
    publish(results, [Ratio("128 KiB by RNBD: protected", "128 KiB by RNBD: plain", 0.85), *RATIOS],
            ROOT / "build/bench/cluster")


if __name__ == "__main__":
    main()
