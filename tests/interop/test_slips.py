"""Ordinary mistakes in a volume's source and settings are refused, with the remedy."""
import os
from pathlib import Path

import pytest

from disks import attach
from harness import MIB, needs_root, refusal, run
from storage import loop_device

QCOW2_MAGIC = b"QFI\xfb"


def make_image(kind, *options):
    run("qemu-img", "create", "-f", kind.lower(), *options, "disk.img", "4M")


def refused(*arguments, status=1):
    """A ferry that does serve runs into the time limit, on ports of its own."""
    return refusal("serve", "--nvme-port", 0, "--iscsi-port", 0, "--rtrs-port", 0,
                   "--discovery-port", "none", *arguments, status=status)


@pytest.mark.parametrize("kind, options", [
    ("qcow2", []), ("VHDX", []), ("VMDK", []), ("VMDK", ["-o", "subformat=streamOptimized"]),
    ("VMDK", ["-o", "subformat=monolithicFlat"])])
def test_an_image_is_refused_and_leaves_no_trace(kind, options):
    make_image(kind, *options)
    before = Path("disk.img").read_bytes()
    message = refused("--protection", 1, "disk.img")
    assert f"a {kind} image" in message and "qemu-img convert" in message
    assert Path("disk.img").read_bytes() == before and not Path("disk.img.tags").exists()
    assert not list(Path("state").rglob("volumes/*"))


@needs_root
def test_an_image_on_a_device_is_refused():
    make_image("qcow2")
    os.truncate("disk.img", MIB)
    with loop_device("disk.img") as device:
        assert "a qcow2 image" in refused(device)


def test_an_added_image_is_refused_before_it_is_grown(serve):
    serve("mem:1M", nqn=None)
    make_image("VHDX")
    before = os.path.getsize("disk.img")
    assert "a VHDX image" in refusal("ctl", "add", "--size", "1G", "disk.img", status=2)
    assert os.path.getsize("disk.img") == before


@pytest.mark.parametrize("arguments", [("--format", "raw", "disk.img"), ("--config", "ferry.yaml")])
def test_format_raw_serves_the_bytes(serve, arguments):
    make_image("qcow2")
    os.truncate("disk.img", MIB)
    Path("ferry.yaml").write_text("volumes:\n  - source: disk.img\n    format: raw\n")
    assert attach(serve(*arguments, nqn=None), "tcp").read(0).startswith(QCOW2_MAGIC)


def test_no_other_format_is_taken():
    assert "qemu-img convert" in refused("--format", "qcow2", "disk.img", status=2)


def test_what_a_guest_wrote_does_not_get_its_disk_refused(serve):
    first = serve("--size", "1M", "disk.img")
    assert attach(first, "tcp").write(0, QCOW2_MAGIC.ljust(512)) == 0 and first.stop() == 0
    assert serve("disk.img").stop() == 0
    run("cp", "disk.img", "restored.img")
    assert "a qcow2 image" in refused("restored.img")
    assert serve("--adopt-identity", first.uuid, "restored.img").stop() == 0
    assert serve("restored.img").uuid == first.uuid


def test_an_image_in_place_of_a_served_file_is_refused(serve):
    assert serve("--size", "1M", "disk.img").stop() == 0
    os.rename("disk.img", "old.img")
    make_image("qcow2")
    assert "a qcow2 image" in refused("disk.img")


@pytest.mark.parametrize("address, bits, network", [
    ("192.0.2.5", 2, "192.0.0.0"), ("192.0.2.5", 24, "192.0.2.0"),
    ("2001:db8::5", 64, "2001:db8::")])
def test_a_network_with_host_bits_is_refused(address, bits, network):
    message = refused("--allow", f"{address}/{bits}", "mem:1M", status=2)
    assert "host bits" in message and f" {network}/{bits} " in message and f" {address} " in message


def test_a_size_can_end_in_mi(serve):
    serve("--size", "16Mi", "disk.img")
    assert os.path.getsize("disk.img") == 16 * MIB


def test_a_name_is_never_cut(serve):
    def configured(name):
        Path("ferry.yaml").write_text(f"volumes:\n  - source: mem:1M\n    name: {name}\n")
        return "--config", "ferry.yaml"

    for length in (65, 300):
        assert f"name: it has {length} bytes" in refused(*configured("n" * length), status=2)
    assert serve(*configured("n" * 64), nqn=None).volumes[0]["name"] == "n" * 64
