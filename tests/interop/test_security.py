"""DH-HMAC-CHAP, TLS, and secrets for each host. The keys are worked out here, and by OpenSSL."""
import base64
import hashlib
import hmac
import os
import struct
import subprocess
import zlib
from pathlib import Path

import pytest

from harness import FERRY, IQN, MIB, NQN, PATIENCE_S, each_transport, ferry, ferry_json, refusal
from peer import DISCOVERY, FABRICS, HOST_NQN, QUEUES, READ, Host, TcpQueue, blocks, command
from test_config import write

DIGESTS = [None, hashlib.sha256, hashlib.sha384, hashlib.sha512]


def key_file(name, prefix, transform=1, key=None):
    key = key or os.urandom(48 if transform == 2 else 32)
    text = base64.b64encode(key + struct.pack("<I", zlib.crc32(key))).decode()
    Path(name).write_bytes(f"{prefix}:0{transform}:{text}:\r\n".encode())
    return key


def exchange(queue, message):
    queue.ok(command(FABRICS, 5, 0xE9010100, len(message)), message)
    return queue.ok(command(FABRICS, 6, 0xE9010100, 4096), length=4096).data


def authenticate(queue, key, digest=2):
    """With no Diffie-Hellman. Returns the ID of the target's last message."""
    challenge = exchange(queue,
                         struct.pack("<4xHxBBxBB30s30s", 7, 1, 1, 1, 1, bytes([digest]), b""))
    size = challenge[6]
    response = hmac.digest(key, challenge[16:16 + size] + challenge[12:16] + b"\7\0\0HostHost"
                           + f"{HOST_NQN}\0{NQN}".encode(), DIGESTS[digest])
    return exchange(queue, struct.pack("<BB2xHB9x", 1, 2, 7, size) + response + bytes(size))[1]


@each_transport
def test_every_queue_authenticates_first_and_has_one_guess(serve, transport):
    key = key_file("key", "DHHC-1", 0)
    server = serve("--dhchap-key-file", "key", "mem:1M")
    admin, stranger = (QUEUES[transport](server.port) for _ in range(2))
    connected = admin.connect()
    assert connected.result >> 16 == 2 and admin.wait(admin.set_cc(1)).status == 0x191
    assert authenticate(admin, key) == 3 and admin.wait(admin.set_cc(0x460001)).status == 0
    io = QUEUES[transport](server.port, 1)
    assert io.connect(1, connected.result & 0xFFFF).result >> 16 == 2
    assert io.status(blocks(READ, 0, 1), length=512) == 0x191
    assert authenticate(io, key, 3) == 3 and io.status(blocks(READ, 0, 1), length=512) == 0
    assert stranger.connect().status == 0 and authenticate(stranger, bytes(32)) == 0xF1
    assert stranger.status(command(FABRICS, 5, 0xE9010100, 72), bytes(72)) == 0x191
    stranger.ending()
    assert "its key is wrong" in server.log and len(Host(server, nqn=DISCOVERY).log(0x70, 1024))


@each_transport
def test_our_host_one_way_mutual_and_wrong(serve, transport):
    for number, name in enumerate(["host", "target", "wrong"]):
        key_file(name, "DHHC-1", number + 1)
    url = serve("--dhchap-key-file", "host", "--mutual-dhchap-key-file", "target",
                "mem:1M").url(transport)
    ferry("info", "--dhchap-key-file", "host", url)
    ferry("info", "--dhchap-key-file", "host", "--mutual-dhchap-key-file", "target", url)
    assert "give --dhchap-key-file" in refusal("info", url, status=1)
    assert "did not accept the key" in refusal("info", "--dhchap-key-file", "wrong", url, status=1)
    mutual = ["--dhchap-key-file", "host", "--mutual-dhchap-key-file", "wrong"]
    assert "target's own key is not" in refusal("info", *mutual, url, status=1)
    assert "cannot show its own key" in refusal("info", *mutual, serve("mem:1M").url(), status=1)
    Path("wrong").write_text(text := Path("host").read_text().replace(":01:", ":01:AAAA")[:-6]
                             + ":")
    message = refusal("info", "--dhchap-key-file", "wrong", url, status=2)
    assert "gen-dhchap-key" in message and text[14:30] not in message


def expand(digest, secret, label, context):
    extracted = hmac.digest(b"", secret, digest)
    label, context = b"tls13 " + label, context.encode()
    return hmac.digest(extracted, struct.pack(">HB", len(extracted), len(label)) + label
                       + bytes([len(context)]) + context + b"\1", digest)


def identity_and_psk(key, transform, version, host=HOST_NQN, subsystem=NQN):
    number = 1 if len(key) == 32 else 2
    digest = DIGESTS[number]
    retained = expand(digest, key, b"HostNQN", host) if transform else key
    identity = context = f"NVMe{version}R0{number} {host} {subsystem}"
    if version:
        mark = base64.b64encode(hmac.digest(
            retained, f"{host} {subsystem} NVMe-over-Fabrics".encode(), digest)).decode()
        identity, context = f"{identity} {mark}", f"0{number} {mark}"
    return identity, expand(digest, retained, b"nvme-tls-psk", context)


def test_the_derivation_here_agrees_with_the_identity_that_libnvme_publishes():
    key = bytes.fromhex("5512DBB6737D0106F65975B773DFB011FFC344BCF442E2DD6D8BC4870B5D5B03")
    assert identity_and_psk(key, 1, 1, "nqn.psk-test-host", "nqn.psk-test-subsys")[0].endswith(
        " iSbjiStwJ/1TrTvDlt2fjFmzvsytOJelidNnA+X5lEU=")


def through_openssl(server, identity, psk, *options):
    """The answer to an NVMe/TCP greeting."""
    # s_client takes a bare key only for SHA-256, and any other as a stored session.
    body = b"\2\1\1\2\2\3\4\4\2\x13" + bytes([len(psk) // 16 - 1]) + b"\4\0\4" + bytes(
        [len(psk)]) + psk
    Path("session").write_bytes(b"-----BEGIN SSL SESSION PARAMETERS-----\n" + base64.encodebytes(
        bytes([0x30, len(body)]) + body) + b"-----END SSL SESSION PARAMETERS-----\n")
    with subprocess.Popen(["openssl", "s_client", "-quiet", "-tls1_3", "-psk_identity", identity,
                           *(["-psk", psk.hex()] if len(psk) == 32
                             else ["-psk_session", "session"]),
                           "-connect", f"127.0.0.1:{server.port}", *options], bufsize=0,
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdin.write(struct.pack("<BBBBI120x", 0, 0, 128, 0, 128))
        answer = client.stdout.read(8)
        client.kill()
    return answer


@pytest.mark.parametrize("transform", [0, 1, 2])
def test_openssl_connects_under_both_identities_and_only_with_the_key(serve, transform):
    key = key_file("key", "NVMeTLSkey-1", transform)
    server = serve("--tls-key-file", "key", "mem:1M")
    for version in (0, 1):
        identity, psk = identity_and_psk(key, transform, version)
        assert through_openssl(server, identity, psk) == struct.pack("<BBBBI", 1, 0, 128, 0, 128)
        assert through_openssl(server, identity, bytes(len(psk))) == b""
    assert through_openssl(server, "someone", psk) == b"" and "'someone'" in server.log


# What libnvme's own derive_nvme_keys() gives for the key and the names of its test/psk.c: the
# PSK of version 0, and the digest and PSK of version 1. Its tests publish the first two digests.
# The old OpenSSL was 3.0.8, which shares a fault with Ubuntu 24.04's 3.0.13.
LIBNVME_KEY = "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:"
LIBNVME_HOST, LIBNVME_SUBSYSTEM = "nqn.psk-test-host", "nqn.psk-test-subsys"
LIBNVME = {
    "1.16": ("05c6503551ad136e6ee32e6eeb3f6d500b69701d84ec71e328f65c7f51566f68",
             "iSbjiStwJ/1TrTvDlt2fjFmzvsytOJelidNnA+X5lEU=",
             "8fc3c0badfd4c0c66fa3ca33aadd0314f85536cc9bc47338b60f3e6e563786ca"),
    "1.13": ("09fb1983ac6d6d0353e7cae4f23daddd651c367fa347c59d9cf6936f5a83eafb",
             "66GuqV08TsAGII39teWUfwQwizjv06Jy8jOcX3NAAzM=",
             "b9f5ab2a41ba6e72a23a12066302a2f775fa6c0942c8e0b18ca8ac07edf305e2"),
    "1.13, old OpenSSL": ("c45ffd126b73c01299c932a315772290f626038b92ca2ff01248de7807a160d8",
                          "mJUDthe4jhFVFSnaBaydV/EHJK6OvIuw8xap5IkTnG0=",
                          "1d822f4a3b1f3da94354bc23c899a5dc8c1db901d0e0604ec1ac5fb9476b4e80"),
    "1.8": ("09fb1983ac6d6d0353e7cae4f23daddd651c367fa347c59d9cf6936f5a83eafb",
            "66GuqV08TsAGII39teWUfwQwizjv06Jy8jOcX3NAAzM=",
            "3a18e5f719d469d055102758a9c3c3a2f6f4e856f11c54d4c350adfa449d8a3c"),
    "1.8, old OpenSSL": ("c45ffd126b73c01299c932a315772290f626038b92ca2ff01248de7807a160d8",
                         "mJUDthe4jhFVFSnaBaydV/EHJK6OvIuw8xap5IkTnG0=",
                         "bea6eb0052262a67a56c1106c917db9523b9cc7e61674ed712a90f5e20ddcf55"),
    "1.4": ("03186a88bb7a5cc1705025cdb2b75969816d73cf82f8d0d7b694e2929999c2e7", None, None),
}


def test_hosts_connect_with_the_keys_of_every_libnvme(serve):
    Path("key").write_text(LIBNVME_KEY)
    server = serve("--tls-key-file", "key", "--nqn", LIBNVME_SUBSYSTEM, "mem:1M", nqn=None)
    names = f"{LIBNVME_HOST} {LIBNVME_SUBSYSTEM}"
    offers = {(f"NVMe0R01 {names}", psk) for psk, _, _ in LIBNVME.values()} | {
        (f"NVMe1R01 {names} {digest}", psk) for _, digest, psk in LIBNVME.values() if digest}
    for identity, psk in offers:
        assert through_openssl(server, identity, bytes.fromhex(psk)), (identity, psk)
    old_0, old_digest, old_1 = LIBNVME["1.8"]
    # A first key share that the server does not take draws a HelloRetryRequest.
    assert through_openssl(server, f"NVMe0R01 {names}", bytes.fromhex(old_0), "-groups",
                           "ffdhe8192:X25519")
    for identity, psk in ((f"NVMe0R01 {names}", old_1), (f"NVMe1R01 {names} {old_digest}", old_0),
                          (f"NVMe1R01 {names} {LIBNVME['1.16'][1]}", old_1),
                          (f"NVMe1R01 {names} {old_digest[::-1]}", old_1)):
        assert through_openssl(server, identity, bytes.fromhex(psk)) == b""


@pytest.mark.parametrize("release", ["1.16", "1.13", "1.8, old OpenSSL", "1.4"])
def test_our_host_finds_the_key_that_a_target_s_libnvme_made(release):
    Path("key").write_text(LIBNVME_KEY)
    with subprocess.Popen(["timeout", str(PATIENCE_S), "openssl", "s_server", "-tls1_3", "-nocert",
                           "-accept", "127.0.0.1:0", "-psk", LIBNVME[release][0], "-psk_identity",
                           f"NVMe0R01 {LIBNVME_HOST} {LIBNVME_SUBSYSTEM}"],
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        address = next(line for line in target.stdout if b"ACCEPT" in line).split()[1].decode()
        with subprocess.Popen([FERRY, "info", "--tls-key-file", "key", "--host-nqn", LIBNVME_HOST,
                               f"nvme+tcp://{address}/{LIBNVME_SUBSYSTEM}"]) as host:
            shown = b""
            while struct.pack("<BBBBI", 0, 0, 128, 0, 128) not in shown:
                assert (more := target.stdout.read1()), "no greeting came through"
                shown += more
            target.terminate()
        assert host.returncode == 1


def test_a_host_with_a_tls_key_has_no_other_way_in(serve):
    key_file("key", "NVMeTLSkey-1")
    key_file("wrong", "NVMeTLSkey-1")
    key_file("dhchap", "DHHC-1")
    server = serve("--tls-key-file", "key", "--dhchap-key-file", "dhchap", "--size", "8M",
                   "disk.img")
    keys = ["--tls-key-file", "key", "--dhchap-key-file", "dhchap"]
    Path("source").write_bytes(os.urandom(8 * MIB))
    ferry("copy", "--verify", "--digests", *keys, "source", server.url())
    assert ferry_json("info", *keys, server.url())["carrier"] == "tls"
    assert all(queue(server.port).connect().status == 0x184 for queue in QUEUES.values())
    assert "TLS handshake failed" in refusal("info", "--tls-key-file", "wrong", server.url(),
                                             status=1)
    assert "only an nvme+tcp" in refusal("info", *keys, server.url("rdma"), status=2)
    log = Host(server, nqn=DISCOVERY).log(0x70, 2048)
    assert (log[1024], log[1027] & 3, log[1024 + 768]) == (3, 1, 2)
    assert server.url() in ferry_json("ls", *keys, server.url())["urls"]


def test_each_host_has_its_own_secret_and_a_rotation_ends_no_session(serve):
    old = key_file("key", "DHHC-1", 0)
    for name in "ab":
        Path(name).write_text(f"secret-of-{name}\n")
    server = serve("--config", write({"source": "mem:1M", "nqn": NQN, "iqn": IQN}, allow=[
        "127.0.0.1", {"host": HOST_NQN, "dhchap-key-file": "key"},
        *({"host": f"iqn.2026-01.test:{name}", "chap-user": name, "chap-secret-file": name}
          for name in "ab")]), nqn=None)

    def log_in(host, account, status):
        ferry("info", "--initiator-iqn", f"iqn.2026-01.test:{host}",
              server.url("iscsi").replace("//", f"//{account}@"), status=status)

    log_in("a", "a%secret-of-a", 0)
    log_in("b", "a%secret-of-a", 1)
    admin, late = TcpQueue(server.port), TcpQueue(server.port)
    assert admin.connect().status == 0 and authenticate(admin, old) == 3
    new = key_file("key", "DHHC-1", 0)
    Path("a").write_text("another-secret\n")
    assert server.ctl("apply", "ferry.yaml")["changes"][0]["what"] == ["allow"]
    log_in("a", "a%secret-of-a", 1)
    log_in("a", "a%another-secret", 0)
    assert admin.get(0x08) and authenticate(admin, new) == 3
    assert late.connect().status == 0 and authenticate(late, old) == 0xF1
    assert "secret-of" not in server.log + ferry("ctl", "--json", "list").stdout
