"""ferry beside its peers, interleaved in one run. docs/performance.md has the method."""
import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from report import Ratio, Results, publish
from rig import (FERRY, LAB_CLOCKS, ROOT, SPDK, Figures, Load, Rig, Target, cpu_ns, fill,
                 filled_rig, measure_in_lab, resident_mib)

CEILING = ROOT / "build/bench/ceiling"
COLD_MIB = 8192
WAYS = {"NVMe/TCP": "nvme+tcp", "NVMe/RDMA": "nvme+rdma", "iSER": "iser", "RNBD": "rnbd",
        "iSCSI": "iscsi"}
LOADS = {"4 KiB reads": Load(), "4 KiB writes": Load("randwrite"),
         "128 KiB reads": Load(size=128 << 10), "depth 1": Load(depth=1)}

Start = Callable[[], AbstractContextManager[Target]]


@dataclass
class Case:
    """`name` is the work, a colon, and who does it."""
    name: str
    measure: Callable[[], Figures]


def driven(start: Start, drive: Callable[[Target], Figures], seconds: float) -> Figures:
    with start() as target:
        began, before = time.monotonic(), cpu_ns(target.pid)
        figures = drive(target)
        # A client takes a while to start, during which a polling target works for nothing.
        busy = min(cpu_ns(target.pid) - before, 1e9 * min(time.monotonic() - began, seconds))
        return {**figures, "cpu_us": busy / 1000 / (figures["iops"] * seconds),
                "mib": resident_mib(target.pid)}


def by_ferry_bench(rig: Rig, start: Start, scheme: str, load: Load) -> Callable[[], Figures]:
    return partial(driven, start, partial(rig.ferry_bench, scheme=scheme, load=load), rig.seconds)


def in_memory(rig: Rig, drive: Callable[[Target], Figures]) -> Callable[[Target], Figures]:
    def filled(target: Target) -> Figures:
        url = rig.url(target, "nvme+rdma" if rig.rdma else "nvme+tcp")
        fill(rig.disk, 1024)  # Clients have written zeros to it, which a copy would leave as holes.
        subprocess.run([FERRY, "copy", rig.disk, url], check=True, stdout=subprocess.DEVNULL)
        return drive(target)
    return filled


def ceiling(rig: Rig) -> Figures:
    with rig.start(CEILING, "serve", rig.disk) as (_, port):
        return {"iops": float(rig.client(CEILING, "drive", port.strip(), rig.disk, rig.seconds))}


def quiet_hosts(rig: Rig, start: Start, count: int) -> Figures:
    with start() as target:
        before = resident_mib(target.pid)
        with subprocess.Popen(rig.hosts_command(target, 4, f"{count}:0:4096:r"),
                              stdout=subprocess.PIPE) as hosts:
            assert hosts.stdout and hosts.stdout.readline()
            time.sleep(2.5)
            used = cpu_ns(target.pid)
            time.sleep(1)
            return {"cpu_percent": (cpu_ns(target.pid) - used) / 1e7,
                    "kib_each": (resident_mib(target.pid) - before) * 1024 / count}


def footprint(rig: Rig) -> Figures:
    began = time.monotonic()
    with rig.ferry(rig.disk) as target:
        return {"start_ms": 1000 * (time.monotonic() - began), "mib": resident_mib(target.pid)}


def evicted(path: Path) -> Path:
    if not path.exists():
        fill(path, COLD_MIB)
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def fio(rig: Rig, path: Path, direct: int) -> Figures:
    read = json.loads(subprocess.check_output(
        f"taskset -c {rig.target_cpu} fio --name=cold --direct={direct} --ioengine=io_uring "
        "--rw=randread --bs=4k --iodepth=32 --norandommap --randrepeat=0 --time_based "
        f"--runtime={int(1000 * rig.seconds)}ms "
        "--output-format=json --filename".split() + [str(evicted(path))]))["jobs"][0]["read"]
    return {"iops": read["iops"], **{f"p{n}_us": read["clat_ns"]["percentile"][f"{n}.000000"] / 1000
                                     for n in (50, 99)}}


def against_spdk(rig: Rig) -> list[Case]:
    def stock(load: Load) -> Callable[[Target], Figures]:
        if SPDK:
            return partial(rig.spdk_perf, load=load)
        return partial(rig.ferry_bench, scheme="nvme+rdma" if rig.rdma else "nvme+tcp", load=load)

    def light(*groups: str) -> Callable[[Target], Figures]:
        return lambda target: rig.hosts(target, *groups)

    works = {**{work: stock(load) for work, load in LOADS.items()},
             "4 KiB reads from memory": stock(Load()),
             "4 KiB writes to memory": stock(Load("randwrite"))}
    if not rig.rdma:
        works.update({
            "4 KiB reads, light client": light("1:32:4096:r"),
            "4 KiB writes, light client": light("1:32:4096:w"),
            "4 connections": light("4:32:4096:r"), "256 connections": light("256:32:4096:r"),
            "depth 1 beside a stream": light("1:1:4096:r", "1:4:1048576:w")})
    cases = []
    targets: dict[str, Callable[..., Any]] = {"ferry": rig.ferry}
    if SPDK:
        targets["SPDK"] = rig.spdk
    for work, drive in works.items():
        for name, serve in targets.items():
            start: Start = partial(serve, "mem:1G" if "memory" in work else rig.disk)
            cases.append(Case(f"{work}: {name}", partial(
                driven, start, in_memory(rig, drive) if "memory" in work else drive, rig.seconds)))
    return cases


def other_cases(rig: Rig, cold: Path) -> list[Case]:
    ours = partial(by_ferry_bench, rig, load=Load())
    ferry: Start = partial(rig.ferry, rig.disk)
    cases = [Case(f"protocols: {name}", ours(ferry, scheme)) for name, scheme in WAYS.items()]
    if os.geteuid() == 0 and shutil.which("tgtd"):
        cases += [Case(f"protocols: tgt, {backend}",
                       ours(partial(rig.tgt, rig.disk, backend), "iscsi"))
                  for backend in ("rdwr", "aio")]
    if rig.remote:
        return cases
    cases.append(Case("4 KiB reads, light client: ceiling", partial(ceiling, rig)))
    cases.append(Case("uncached file: ferry", ours(lambda: rig.ferry(evicted(cold)), "nvme+tcp")))
    cases += [Case(f"uncached file: fio, {name}", partial(fio, rig, cold, direct))
              for direct, name in enumerate(["buffered", "direct"])]
    cases += [Case(f"{count} quiet hosts: ferry", partial(quiet_hosts, rig, ferry, count))
              for count in (500, 5000)]
    return cases + [Case("footprint: ferry", partial(footprint, rig))]


RATIOS = [
    *(Ratio(f"{work}: ferry", f"{work}: SPDK", goal) for work, goal in (
        ("4 KiB reads", 1.25), ("4 KiB writes", 1.25), ("4 KiB reads, light client", 1.25),
        ("4 KiB writes, light client", 1.25), ("4 KiB reads from memory", 1),
        ("4 KiB writes to memory", 1), ("128 KiB reads", 1), ("depth 1", 1))),
    Ratio("depth 1 beside a stream: SPDK", "depth 1 beside a stream: ferry", 1, "p99_us"),
    Ratio("4 KiB reads, light client: ferry", "4 KiB reads, light client: ceiling", 0.6),
    Ratio("256 connections: ferry", "4 connections: ferry", 0.8),
    *(Ratio(f"protocols: {name}", "protocols: NVMe/TCP", 0.9)
      for name in ("NVMe/RDMA", "iSER", "RNBD", "iSCSI")),
    Ratio("protocols: iSCSI", "protocols: tgt", 4.5),
    Ratio("uncached file: ferry", "uncached file: fio", 0.9),
    *(Ratio(f"{clock}: ferry {ours}", f"{clock}: {theirs}", goal)
      for clock in LAB_CLOCKS for ours, theirs, goal in (
        ("NVMe/RDMA", "nvmet-rdma", 1), ("iSER", "ib_isert", 1), ("iSER", "tgt", 1.2),
        ("RNBD", "rnbd-server", 1)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--only", default="",
                        help="a pattern of the cases' names; the lab's is rxe")
    parser.add_argument("--output", type=Path, default=ROOT / "build/bench",
                        help="for the JSON and the chart")
    parser.add_argument("--address", default="127.0.0.1", help="this machine's, for the targets")
    parser.add_argument("--client", default="",
                        help="runs a command on another machine: 'ssh HOST'")
    parser.add_argument("--rdma", action="store_true", help="through the RDMA device of --address")
    options = parser.parse_args()
    if not SPDK:
        print("Skipped SPDK: SPDK_BIN names no build")
    results: Results = {}
    with filled_rig(options.seconds) as rig, \
            tempfile.TemporaryDirectory(dir=ROOT / "build") as on_disk:
        rig.address, rig.rdma = options.address, options.rdma
        rig.remote = shlex.split(options.client)
        cases = against_spdk(rig) + other_cases(rig, Path(on_disk) / "cold.img")
        for _ in range(options.rounds):
            for case in cases:
                if re.search(options.only, case.name):
                    results.setdefault(case.name, []).append(case.measure())
    if re.search(options.only, "rxe") and not options.client and os.geteuid() != 0:
        print("Skipped the lab, which needs root")
    elif re.search(options.only, "rxe") and not options.client:
        for name, values in measure_in_lab("rxe.sh", options.rounds).items():
            results[name] = [{"iops": value} for value in values]
    publish(results, RATIOS, options.output)


if __name__ == "__main__":
    main()
