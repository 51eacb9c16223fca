"""Servers with much to remember, and all that hosts can see of them.

Run as root with a released ferry and a new folder, it stores each scene's state directory there,
with what hosts saw: python3 tests/interop/released_state.py PROGRAM tests/samples/state-vN
"""
import json
import os
import shutil
import struct
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import iscsi_peer as scsi  # noqa: E402
import peer as nvme  # noqa: E402
from disks import BLOCK, PRACT  # noqa: E402
from harness import IQN, KIB, NQN, Server, run  # noqa: E402
from storage import loop_device  # noqa: E402

HERE = "@HERE@"  # In a sample, it stands for the folder that the scene ran in.
STATE = Path("state/ferry")
ADDRESSES = ["127.0.0.2", "127.0.0.1"]
SHARED = ["--subsystem", NQN, "--target", IQN]
LONG = "n" * 64
FILES = ["first", "gone", "Caf\u00e9", "Re\u0301sume\u0301", "My_Disk", LONG, "scsi", "nvme",
         "tagged", "secret", "private", "added", "Gr\u00f6\u00dfe", "behind-loop"]
CONFIG = f"""\
listen: [{", ".join(ADDRESSES)}]
allow: 127.0.0.0/8
volumes:
  - {{source: gone.img, subsystem: "{NQN}", target: "{IQN}"}}
  - {{source: first.img, subsystem: "{NQN}", target: "{IQN}"}}
  - {{source: Caf\u00e9.img, subsystem: "{NQN}", target: "{IQN}"}}
  - {{source: "mem:64K", name: M\u00e9moire, subsystem: "{NQN}", target: "{IQN}"}}
  - {{source: My_Disk.img, subsystem: "{NQN}", nsid: 9, target: "{IQN}", lun: 7}}
  - {{source: Re\u0301sume\u0301.img}}
  - {{source: {LONG}.img, name: {LONG}}}
  - {{source: scsi.img}}
  - {{source: nvme.img}}
  - {{source: tagged.img, protection: 1}}
  - {{source: private.img, allow: ["{scsi.INITIATOR}1", "{nvme.HOST_NQN}1"]}}
"""
LISTEN = [word for address in ADDRESSES for word in ("--listen", address)]
SCENES = {
    "flags": [*LISTEN, *SHARED, "My_Disk.img", "Caf\u00e9.img", "Re\u0301sume\u0301.img",
              "scsi.img", "nvme.img", f"{LONG}.img"],
    "config": ["--config", "ferry.yaml"],
    "applied": ["--state-dir", STATE],
    "device": [*LISTEN, "--protection", 1, "scsi=device"],
}


def contents(name):
    return name.encode().ljust(BLOCK, b".")


def make_disks(scene, keep):
    for name in FILES:
        Path(f"{name}.img").write_bytes(contents(name).ljust(64 * KIB, b"\0"))
    Path("chap").write_text("a-secret-of-16-b\n")
    if scene == "device":
        os.symlink(keep(loop_device("behind-loop.img")), "device")


def session_to(server, volume, address, number=1):
    session = scsi.Session(server, login=False, name=f"{scsi.INITIATOR}{number}", isid=number,
                           host=address, target=volume["iqn"])
    reply = session.login(**session.names)
    if reply.login_status:
        return None
    session.portal_group = dict(reply.pairs)["TargetPortalGroupTag"]
    session.outcome(scsi.TEST_UNIT_READY, lun=volume["lun"])
    return session


def host_of(server, volume, address, number=1):
    names = {"hostid": bytes([number]) * 16, "host_nqn": f"{nvme.HOST_NQN}{number}"}
    if nvme.TcpQueue(server.port, host=address).connect(nqn=volume["nqn"], **names).status:
        return None
    return nvme.Host(server, nqn=volume["nqn"], host=address, **names)


def seen_over_scsi(session, volume, lasts):
    def ask(cdb):
        reply = session.execute(cdb, length=BLOCK, lun=volume["lun"])
        return reply.outcome or reply.data.rstrip(b"\0").hex()

    return session and {
        "portal group": session.portal_group,
        "names": lasts and ask(b"\x12\x01\x83\x02\x00"),
        "capacity": ask(scsi.blocks(0x9E, 0, 32, 0x10)),
        "port groups": ask(struct.pack(">BB4xI", 0xA3, 0x0A, BLOCK)),
        "registrants": ask(struct.pack(">BB5xH", 0x5E, 3, BLOCK)),
        "data": ask(scsi.blocks(scsi.READ, 0, 1))[:32] if session.outcome(
            scsi.TEST_UNIT_READY, lun=volume["lun"]) == 0 else None,
        "write": session.write(1, bytes(BLOCK), lun=volume["lun"]),
    }


def seen_over_nvme(host, volume, lasts):
    if not host:
        return None
    nsid, flags = volume["nsid"], PRACT * bool(volume["protection"])
    report = host.io.execute(nvme.command(nvme.REPORT, nsid, 127, 1), length=BLOCK)
    read = host.io.execute(nvme.blocks(nvme.READ, 0, 1, flags, nsid), length=BLOCK)
    return {
        "names": lasts and host.identify(3, nsid).rstrip(b"\0").hex(),
        "blocks": struct.unpack_from("<Q", host.identify(0, nsid))[0],
        # A registrant's entry begins with its controller, which does not last.
        "reservation": report.status or [report.data[:10].hex(), report.data[66:96].hex()],
        "data": read.status or read.data[:16].hex(),
        "write": host.io.status(nvme.command(nvme.WRITE, nsid, 1, 0, flags, 0, 1), bytes(BLOCK)),
    }


def seen(server, program):
    """By source. Two hosts look at each volume through each address."""
    volumes = {}
    for volume in json.loads(run(program, "ctl", "list", "--json").stdout)["volumes"]:
        source = os.path.basename(volume["source"])
        lasts = not source.startswith("mem:")
        assert volume["state"] == "serving", volume
        facts = volumes[source] = {key: volume[key] for key in (
            "iqn", "lun", "size_bytes", "protection", "iops_limit", "reserved", "paths",
            *["uuid"] * lasts)}
        if source == "secret.img":
            url = f"127.0.0.1:{server.iscsi_port}/{volume['iqn']}/0"
            facts["logins"] = [run(program, "info", f"iscsi://{account}{url}", status=None)
                               .returncode for account in ("", "me%a-secret-of-16-b@")]
            continue
        facts.update(nqn=volume["nqn"], nsid=volume["nsid"])
        for address in ADDRESSES:
            for number in (1, 2):
                facts[f"host {number} at {address}"] = " ".join(map(json.dumps, (
                    seen_over_scsi(session_to(server, volume, address, number), volume, lasts),
                    seen_over_nvme(host_of(server, volume, address, number), volume, lasts)))
                ).replace('"', "")
    return volumes


def reserve(server, program):
    """Host 1 takes persistent Write Exclusive reservations, through the second port."""
    for volume in json.loads(run(program, "ctl", "list", "--json").stdout)["volumes"]:
        if volume["name"] == "scsi":
            session = session_to(server, volume, ADDRESSES[1])
            for action, kind, keys in ((0, 0, (0, 0xA1, 1)), (1, 1, (0xA1, 0, 0))):
                session.ok(struct.pack(">BBBxxI", 0x5F, action, kind, 24),
                           struct.pack(">QQ4xB3x", *keys), lun=volume["lun"])
        if volume["name"] == "nvme":
            queue = host_of(server, volume, ADDRESSES[1]).io
            for opcode, word, keys in ((nvme.REGISTER, 3 << 30, (0, 0xB2)),
                                       (nvme.ACQUIRE, 1 << 8, (0xB2, 0))):
                queue.ok(nvme.command(opcode, volume["nsid"], word), struct.pack("<QQ", *keys))


def play(scene, program):
    def ctl(*arguments):
        run(program, "ctl", *arguments)

    Path("ferry.yaml").write_text(CONFIG)
    if scene == "flags":  # So that the numbers have a gap, and are not in the order of the flags.
        Server(*SHARED, "gone.img", "Re\u0301sume\u0301.img", "Caf\u00e9.img", nqn=None,
               program=program).stop()
    server = Server(*SCENES[scene], nqn=None, program=program)
    try:
        if scene in ("config", "applied"):
            ctl("apply", "ferry.yaml")
            ctl("add", *SHARED, "--iops-limit", 50000, "added.img")
            ctl("add", *SHARED, "--lun", 20, "Zw\u00f6lf_Mem=mem:128K")
            ctl("add", "--allow", "127.0.0.5/24", "Gr\u00f6\u00dfe.img")
            ctl("add", "--allow", "any", "--chap-user", "me", "--chap-secret-file", "chap",
                "secret.img")
            Path("ferry.yaml").write_text(CONFIG.replace("  - {source: gone", "# {source: gone"))
            ctl("apply", "ferry.yaml")
            ctl("resize", "M\u00e9moire", "1M")
            ctl("resize", "Zw\u00f6lf_Mem", "2M")
            ctl("path", "M\u00e9moire", ADDRESSES[1], "non-optimized")
        if scene != "device":
            ctl("path", "Caf\u00e9", ADDRESSES[1], "standby")
            ctl("path", "Re\u0301sume\u0301", ADDRESSES[0], "non-optimized")
            ctl("path", LONG, ADDRESSES[0], "inaccessible")
        reserve(server, program)
    finally:
        server.stop()
    server = Server(*SCENES[scene], nqn=None, program=program)
    try:
        return seen(server, program)
    finally:
        server.stop()


def record(scene, program, sample):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = f"{folder}/state"
        make_disks(scene, stack.enter_context)
        Path("seen.json").write_text(json.dumps(play(scene, program), indent=1) + "\n")
        for path in [*STATE.rglob("*.json"), *STATE.rglob("*.retired"), *Path().rglob("*.tags"),
                     Path("seen.json"), *[Path("ferry.yaml")] * (scene == "config")]:
            (sample / path).parent.mkdir(parents=True, exist_ok=True)
            (sample / path).write_bytes(path.read_bytes().replace(folder.encode(), HERE.encode()))


if __name__ == "__main__":
    released, samples = (Path(word).resolve() for word in sys.argv[1:])
    for each in SCENES:
        shutil.rmtree(samples / each, ignore_errors=True)
        record(each, released, samples / each)
