"""An upgrade, and the connections that it cannot carry: hosts with TLS, and readers over NBD."""
import os

from harness import KIB, refusal
from peer import Host
from test_client_paths import writing
from test_nbd import connect
from test_security import key_file


def test_a_host_with_tls_is_named_first_and_reconnects_without_an_error(serve):
    key_file("key", "NVMeTLSkey-1")
    server = serve("--tls-key-file", "key", "--size", "256K", "disk.img")
    with writing(server.url(), "--tls-key-file", "key") as writer:
        writer.goes_on()
        planned = server.ctl("upgrade", "--dry-run")["reconnecting"]
        assert {(each["address"], "TLS" in each["reason"]) for each in planned} == {
            ("127.0.0.1", True)}
        assert server.upgrade()["reconnecting"] == planned
        writer.goes_on()


def test_a_reader_of_a_snapshot_keeps_an_upgrade_from_starting(serve):
    server = serve("--size", "256K", "disk.img")
    host = Host(server)
    assert host.write(0, data := os.urandom(4 * KIB)) == 0
    server.ctl("snapshot", "disk@old")
    assert host.write(0, bytes(4 * KIB)) == 0
    reader = connect("disk@old")
    for options in (["--dry-run"], []):
        assert "disk@old is being read over NBD" in refusal("ctl", "upgrade", *options, status=1)
    assert reader.pread(4 * KIB, 0) == data
    reader.shutdown()
    server.upgrade()
    assert connect("disk@old").pread(4 * KIB, 0) == data
