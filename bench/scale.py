"""What many volumes cost. See docs/performance.md."""
import contextlib
import json
import socket
import statistics
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rig import FERRY, Figures, resident_mib


def ask(folder: Path, **request: object) -> Any:
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(str(folder / "control"))
        caller.sendall(json.dumps(request).encode() + b"\n")
        reply = json.loads(caller.makefile().readline())
    assert reply["ok"], reply
    return reply


@contextlib.contextmanager
def serve(program: Path, folder: Path) -> Iterator[tuple[int, float]]:
    """Gives the process ID, and the seconds until it listened."""
    began = time.monotonic()
    with subprocess.Popen([program, "serve", "--config", folder / "ferry.yaml"],
                          stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout and server.stdout.readline()
            yield server.pid, time.monotonic() - began
        finally:
            server.terminate()


def read_beside_scrapes(folder: Path, scrapes_a_second: float) -> Any:
    listed, done = ask(folder, command="list"), threading.Event()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape() -> None:
        while not done.wait(1 / scrapes_a_second):
            opener.open(f"http://127.0.0.1:{listed['metrics_port']}/metrics").read()

    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        return json.loads(subprocess.check_output(
            [FERRY, "bench", "--json", "--depth", "1", "--seconds", "2",
             listed["volumes"][0]["urls"][1]]))["latency_us"]
    finally:
        done.set()
        scraper.join()


@contextlib.contextmanager
def many_volumes(program: Path, count: int) -> Iterator[tuple[Path, Figures]]:
    """Gives the state directory of a server of `count` volumes, and what they have cost it."""
    with tempfile.TemporaryDirectory(dir=FERRY.parent) as name:
        folder = Path(name)
        (folder / "ferry.yaml").write_text(
            "{nvme-port: 0, discovery-port: 0, iscsi-port: 0, rtrs-port: 0, state-dir: ., "
            "metrics: '127.0.0.1:0', volumes: [\n"
            + "".join(f"{{source: v{n}.img, size: 1M}},\n" for n in range(count)) + "]}")
        with serve(program, folder) as (_, first):
            pass
        with serve(program, folder) as (pid, again):
            resident, adding = resident_mib(pid), []
            for n in range(21):
                began = time.monotonic()
                ask(folder, command="add", volume={"source": f"{folder}/more{n}.img", "size": "1M"})
                adding.append(time.monotonic() - began)
            yield folder, {"create_s": first, "start_s": again, "mib": resident,
                           "add_ms": 1000 * statistics.median(adding)}


def report(count: int) -> None:
    with many_volumes(FERRY, count) as (folder, cost):
        quiet, scraped = (read_beside_scrapes(folder, rate) for rate in (0.01, 2))
    print(f"{count:7}{cost['create_s']:13.2f}{cost['start_s']:9.3f}{cost['mib']:7.1f}"
          f"{cost['add_ms']:8.1f}{quiet['p99']:10.0f}{scraped['p99']:10.0f}")


if __name__ == "__main__":
    print("volumes  creating, s  start, s    MiB  add, ms  p99, us  scraped")
    for volumes in (20, 1000, 10000):
        report(volumes)
