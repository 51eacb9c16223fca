"""slow_fs.py SOURCE MOUNTPOINT shows SOURCE's files through FUSE, with no cache.

While there is a file SOURCE/hold, a read waits, and leaves a file SOURCE/held.
"""
import os
import sys
import time
from pathlib import Path

from fusepy import FUSE, Operations

SOURCE = Path(sys.argv[1])


class Slow(Operations):
    def getattr(self, path, handle=None):
        about = os.stat(f"{SOURCE}{path}")
        return {key: getattr(about, key) for key in ("st_mode", "st_nlink", "st_size", "st_ino")}

    def open(self, path, flags):
        return os.open(f"{SOURCE}{path}", os.O_RDWR)

    def release(self, path, handle):
        os.close(handle)

    def read(self, path, size, offset, handle):
        while (SOURCE / "hold").exists():
            (SOURCE / "held").touch()
            time.sleep(0.005)
        return os.pread(handle, size, offset)

    def write(self, path, data, offset, handle):
        return os.pwrite(handle, data, offset)


FUSE(Slow(), sys.argv[2], foreground=True, direct_io=True, use_ino=True, attr_timeout=0,
     entry_timeout=0)
