"""How fast the API makes volumes, and what a reader notices of it. See docs/performance.md."""
import argparse
import contextlib
import http.client
import itertools
import json
import os
import signal
import ssl
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import FERRY, ROOT
from scale import ask, serve

TOKEN = "the-token-of-the-benchmark"
NQN = "nqn.2026-01.test:read"
LOOP_THREAD = "ferry-loop"
READ_S = 3
PACED_RATE = 200  # Creates a second, which is the goal.
names = itertools.count()


def configure(folder: Path) -> None:
    subprocess.run(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                    "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=ferry", "-addext",
                    "subjectAltName=IP:127.0.0.1", "-keyout", "key", "-out", "certificate"],
                   cwd=folder, check=True, capture_output=True)
    (folder / "tokens").write_text(TOKEN)
    (folder / "tank").mkdir()
    (folder / "read.img").write_bytes(os.urandom(16 << 20))
    (folder / "ferry.yaml").write_text(json.dumps({
        "nvme-port": 0, "discovery-port": 0, "iscsi-port": 0, "rtrs-port": 0, "state-dir": ".",
        "volumes": [{"source": "read.img", "nqn": NQN}],
        "pools": [{"name": "tank", "path": "tank"}],
        "api": {"listen": "127.0.0.1:0", "cert-file": "certificate", "key-file": "key",
                "token-file": "tokens"}}))


def sync_rate(folder: Path) -> float:
    """Of files that one thread makes and syncs, each with its folder."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        parent, began = os.open(name, os.O_RDONLY), time.monotonic()
        for n in range(300):
            with open(f"{name}/{n}", "wb", buffering=0) as file:
                file.write(b"x")
                os.fsync(file.fileno())
            os.fsync(parent)
        os.close(parent)
        return 300 / (time.monotonic() - began)


def create_rate(folder: Path, callers: int, count: int, rate: float = float("inf")) -> float:
    port = ask(folder, command="list")["api_port"]
    context = ssl.create_default_context(cafile=folder / "certificate")
    began = time.monotonic()

    def call(first: int) -> None:
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=context)
        for turn in range(first, count, callers):
            time.sleep(max(began + turn / rate - time.monotonic(), 0))
            connection.request("PUT", f"/v1/volumes/v{next(names)}",
                               '{"pool": "tank", "size": "1G"}',
                               {"Authorization": f"Bearer {TOKEN}"})
            response = connection.getresponse()
            assert response.read() and response.status == 201
        connection.close()

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(call, range(callers)))
    return count / (time.monotonic() - began)


def pin(pid: int, loops: set[int], rest: set[int]) -> None:
    """Threads that come later inherit their CPUs."""
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # A worker has ended.
            is_loop = (task / "comm").read_text().startswith(LOOP_THREAD)
            os.sched_setaffinity(int(task.name), loops if is_loop else rest)


def read_beside(folder: Path, work: Callable[[], object], apart: bool) -> float:
    """A reader's 99th percentile, in us. `apart` gives it and its loop a CPU of their own."""
    listed, every = ask(folder, command="list"), os.sched_getaffinity(0)
    own = {min(every)} if apart else every
    with subprocess.Popen([ROOT / "build/bench/hosts", "127.0.0.1", str(listed["nvme_port"]), NQN,
                           "1", "3600", "1:1:4096:p"], stdout=subprocess.PIPE) as reader:
        assert reader.stdout
        try:
            reader.stdout.readline()
            os.sched_setaffinity(reader.pid, own)
            for pid in listed["pid"], os.getpid():
                pin(pid, own, every - own or every)
            work()
        finally:
            reader.send_signal(signal.SIGINT)
            pin(os.getpid(), every, every)
            pin(listed["pid"], every, every)
        return float(json.load(reader.stdout)["latency_us"]["p99"])


def one_round(place: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=place) as name:
        folder = Path(name)
        configure(folder)
        with serve(FERRY, folder):
            figures = {"files synced a second, by one thread": sync_rate(folder),
                       "creates a second, by one caller": create_rate(folder, 1, 200),
                       "creates a second, by 50 callers": create_rate(folder, 50, 1000)}

            def create_paced() -> None:
                figures[f"{where}: creates a second then"] = create_rate(
                    folder, 50, PACED_RATE * READ_S, PACED_RATE)

            for apart, where in (True, "a CPU of its own"), (False, "no CPU to spare"):
                figures[f"{where}: a reader's 99th percentile, us"] = read_beside(
                    folder, lambda: time.sleep(READ_S), apart)
                figures[f"{where}: the same beside creates"] = read_beside(
                    folder, create_paced, apart)
            return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=ROOT / "build",
                        help="on the file system to measure")
    options = parser.parse_args()
    rounds = [one_round(options.folder) for _ in range(options.rounds)]
    for row in rounds[0]:
        values = [each[row] for each in rounds]
        print(f"{row:55}{statistics.median(values):8.0f} ({min(values):.0f} to {max(values):.0f})")


if __name__ == "__main__":
    main()
