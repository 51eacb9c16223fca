"""Volumes change under load on several loops, under ThreadSanitizer and AddressSanitizer."""
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from disks import BLOCK, attach, stored
from harness import BUILD, MIB, WAYS, await_true
from peer import Closed

each_sanitizer = pytest.mark.parametrize("sanitizer", ["asan", "tsan"])


def configure(**limits):
    Path("ferry.yaml").write_text(yaml.safe_dump({"volumes": [
        {"source": "disk.img", **limits}, {"source": "protected.img", "protection": 1, **limits},
        {"name": "mem", "source": "mem:1M", **limits}]}))
    return "ferry.yaml"


def serve_on_three_loops(serve, sanitizer, **options):
    for name in ("disk.img", "protected.img"):
        Path(name).write_bytes(bytes(MIB))
    # ThreadSanitizer 14 cannot cope with the address randomisation of recent kernels.
    return serve("--threads", 3, "--config", configure(), nqn=None,
                 program=BUILD / sanitizer / "ferry", prefix=["setarch", "-R"], **options)


class Writer:
    """Changes eight blocks that are its own, and reads each change back."""

    def __init__(self, disk, lba):
        self.disk, self.lba, self.rounds, self.conflicts = disk, lba, 0, 0

    def run(self, stop):
        expected = bytes(8 * BLOCK)
        while not stop.is_set():
            if self.rounds % 5 == 4:
                data, status = bytes(8 * BLOCK), self.disk.zero(self.lba, 8)
            else:
                data = os.urandom(8 * BLOCK)
                status = self.disk.write(self.lba, data, fua=self.rounds % 16 == 0)
            assert status in (0, self.disk.CONFLICT), hex(status)
            self.conflicts += status != 0
            expected = expected if status else data
            assert self.disk.read(self.lba, 8) == expected
            self.rounds += 1


@contextmanager
def load(server):
    """Runs a writer for each volume and way. Yields them by volume, and a wait for all to go on."""
    writers = {name: [Writer(attach(server, way, name, 10 + index), 8 * index)
                      for index, way in enumerate(WAYS)] for name in ("disk", "protected", "mem")}
    everyone, stop = sum(writers.values(), []), threading.Event()

    def await_progress():
        goals = [(writer, writer.rounds + 2) for writer in everyone]
        await_true(lambda: any(run.done() and run.result() for run in runs)
                   or all(writer.rounds >= goal for writer, goal in goals))

    with ThreadPoolExecutor(len(everyone)) as pool:
        runs = [pool.submit(writer.run, stop) for writer in everyone]
        try:
            yield writers, await_progress
        finally:
            stop.set()
            server.release()
    for run in runs:
        run.result()


def remove_under_writes(server, name):
    disks = [attach(server, way, name) for way in WAYS]
    for disk in disks:
        for lba in range(0, 32, 2):
            disk.start_write(lba, bytes(BLOCK), fua=lba % 8 == 0)
    assert server.ctl("remove", name)["removed"]
    for disk in disks:
        try:
            assert disk.write(0, bytes(BLOCK)) != 0
        except (Closed, ConnectionError):
            pass
        disk.close()


@each_sanitizer
def test_volumes_come_go_grow_and_are_limited_and_reserved_under_load(serve, sanitizer):
    server = serve_on_three_loops(serve, sanitizer)
    with load(server) as (writers, await_progress):
        for turn, (name, way) in enumerate(zip(writers, ("tcp", "iser", "rdma"))):
            server.ctl("add", "--size", "1M", "--iops-limit", 100 ** (turn + 1), "passing.img")
            server.listed()
            remove_under_writes(server, "passing")
            for limits in ({"iops-limit": 200}, {"bandwidth-limit": "1M"}, {}):
                server.ctl("apply", configure(**limits))
                await_progress()
            holder = attach(server, way, name)
            for _ in range(3):
                before = [writer.conflicts for writer in writers[name]]
                assert holder.register(1) == holder.reserve(1) == 0
                await_progress()
                assert holder.clear(1) == 0
                assert all(writer.conflicts > count for writer, count in zip(writers[name], before))
        for size in (2 * MIB, 3 * MIB):
            for name in writers:
                server.ctl("resize", name, size)
                assert attach(server, "tcp", name).write(size // BLOCK - 1, bytes(BLOCK)) == 0
            await_progress()


@each_sanitizer
def test_loops_are_taken_over_under_load(serve, sanitizer):
    """A new volume's first write runs on a loop, so each stall here costs a loop its thread."""
    server = serve_on_three_loops(serve, sanitizer, faults={"FAULT_FILES": "*/slow-*.img"})
    with load(server) as (_, await_progress):
        for turn in range(2):
            names = [f"slow-{way}" for way in WAYS]
            for name in names:
                server.ctl("add", "--size", "1M", f"{name}.img")
            server.listed()
            disks, data = [attach(server, *pair) for pair in zip(WAYS, names)], os.urandom(BLOCK)
            server.stall("write")
            tags = [disk.start_write(0, data) for disk in disks]
            server.await_stall(len(disks))
            await_progress()
            if turn:
                disks.pop().close()  # Its write returns to a connection that has gone.
            server.release()
            assert [disk.wait(tag).status for disk, tag in zip(disks, tags)] == [0] * len(disks)
            for name in names:
                assert server.ctl("remove", name)["removed"] and stored(f"{name}.img", 0) == data
