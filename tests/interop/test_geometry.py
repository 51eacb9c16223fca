"""What hosts are told of the storage's blocks. Each protocol's own tests have its fields."""
import os

import pytest

import rnbd_peer
from harness import needs_root, run
from storage import ext4, loop_device


def told(server):
    """RNBD's discard granularity and alignment, and its physical and logical block size."""
    path = rnbd_peer.Path(server)
    assert path.open() == 0
    return path.geometry


@pytest.mark.parametrize("arguments, geometry", [
    (["disk=mem:1M"], (4096, 0, 512, 512)), (["disk=null:1M"], (512, 0, 512, 512)),
    (["--block-size", 4096, "disk=mem:1M"], (4096, 0, 4096, 4096))])
def test_memory_has_no_larger_physical_blocks(serve, arguments, geometry):
    assert told(serve(*arguments)) == geometry


@needs_root
def test_a_file_on_ext4_has_physical_blocks_of_4_kib(serve, keep):
    keep(ext4("mount"))
    assert told(serve("--size", "1M", "mount/disk.img")) == (4096, 0, 4096, 512)


@needs_root
@pytest.mark.parametrize("sector_bytes", [512, 4096])
def test_a_device_has_its_own_geometry(serve, keep, sector_bytes):
    run("truncate", "--size", "8M", "backing.img")
    device = keep(loop_device("backing.img", "--sector-size", sector_bytes))
    with open(f"/sys/block/{os.path.basename(device)}/queue/discard_granularity") as granularity:
        assert told(serve(f"disk={device}")) == (int(granularity.read()), 0, sector_bytes, 512)
