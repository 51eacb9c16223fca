"""Instructions and system calls for each I/O, which a noisy machine does not change.

A host of the tests' own sends batches of 16 requests, each batch in one segment, to a server under
callgrind or strace. The difference between a long run and a short one is the requests' cost. The
host pauses between batches, so that the server does not poll.
"""
import argparse
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from rig import FERRY, IQN, NQN, ROOT, Rig, filled_rig

RECORD = ROOT / "bench/guard.json"
SHORT, LONG, BATCH, TOLERANCE = 50, 250, 16, 1.05
PROTOCOLS = ["nvme-tcp", "nvme-rdma", "iscsi", "iser", "rnbd"]


def count(rig: Rig, calls: bool, protocol: str, job: str, batches: int) -> int:
    log = rig.folder / "count"
    tool = ["strace", "-f", "-c", "-U", "calls", "-o", str(log)] if calls else [
        "valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={log}"]
    with subprocess.Popen([*tool, FERRY, "serve", "--json", "--threads", "1", "--nvme-port", "0",
                           "--discovery-port", "none", "--iscsi-port", "0", "--rtrs-port", "0",
                           "--nqn", NQN, "--iqn", IQN, "--state-dir", rig.folder, rig.disk],
                          stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True,
                          preexec_fn=lambda: os.sched_setaffinity(0,
                                                                  [int(rig.target_cpu)])) as server:
        assert server.stdout
        banner = server.stdout.readline()
        child = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text()
        try:
            subprocess.run([sys.executable, ROOT / "tests/interop/batches.py", banner, protocol,
                            job,
                            str(batches), str(BATCH)], check=True,
                           env=dict(os.environ, PYTHONPATH=str(ROOT / "tests")))
        finally:
            os.kill(int(child) if calls else server.pid, signal.SIGTERM)
    return int(re.findall(r"(\d+) total" if calls else r"summary: (\d+)", log.read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true",
                        help="make these the figures to compare with")
    options = parser.parse_args()
    recorded = json.loads(RECORD.read_text())
    measured, worse = {}, False
    with filled_rig(0) as rig:
        for name in (f"{protocol} {job}" for protocol in PROTOCOLS for job in ("read", "write")):
            for calls, unit in ((False, "instructions"), (True, "system calls")):
                short, long = (count(rig, calls, name.split()[0], name.split()[1], batches)
                               for batches in (SHORT, LONG))
                value = measured[f"{name}, {unit}"] = round((long - short) / (LONG - SHORT) / BATCH,
                                                            2)
                before = recorded.get(f"{name}, {unit}", 0)
                worse |= (regressed := value > before * TOLERANCE + 0.1)
                print(f"{name:16}{value:9} {unit} (recorded: {before})" + "  WORSE" * regressed)
    if options.record:
        RECORD.write_text(json.dumps(measured, indent=1) + "\n")
    sys.exit(worse and not options.record)


if __name__ == "__main__":
    main()
