"""A client whose random 4 KiB writes are each made durable, which `ferry bench` does not offer.

usage: durable.py URL fua|flush DEPTH SECONDS. It prints the writes a second. The disk's syncs take
far longer than Python's calls of libferry.
"""
import ctypes
import os
import random
import sys
import time

from rig import ROOT

FERRY_FUA, BYTES = 1, 4096
Done = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)


def measure(url: str, fua: bool, depth: int, seconds: float) -> float:
    library, disk = ctypes.CDLL(str(ROOT / "build/libferry.so")), ctypes.c_void_p()
    library.ferry_size.restype, library.ferry_error.restype = ctypes.c_uint64, ctypes.c_char_p
    if library.ferry_open(url.encode(), None, ctypes.byref(disk)):
        raise SystemExit(library.ferry_error().decode())
    data, places = os.urandom(BYTES), library.ferry_size(disk) // BYTES
    written: list[int] = []
    durable: list[int] = []
    on_written = Done(lambda _, status: written.append(status))
    on_durable = Done(lambda _, status: durable.append(status))

    def check(status: int) -> None:
        if status < 0:
            raise SystemExit(f"{url}: {os.strerror(-status)}")

    began, started, finished = time.monotonic(), 0, 0
    while (running := time.monotonic() < began + seconds) or finished < started:
        while running and started < finished + depth:
            check(library.ferry_write(
                disk, data, ctypes.c_size_t(BYTES),
                ctypes.c_uint64(random.randrange(places) * BYTES), FERRY_FUA * fua,
                on_durable if fua else on_written, None))
            started += 1
        check(library.ferry_poll(disk, -1))
        while written:
            check(written.pop() or library.ferry_flush(disk, on_durable, None))
        while durable:
            check(durable.pop())
            finished += 1
    rate = finished / (time.monotonic() - began)
    library.ferry_close(disk)
    return rate


if __name__ == "__main__":
    print(measure(sys.argv[1], sys.argv[2] == "fua", int(sys.argv[3]), float(sys.argv[4])))
