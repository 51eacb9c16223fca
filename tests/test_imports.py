"""Which module may include which. docs/architecture.md gives the reasons."""
import re

import pytest

from harness import ROOT

SOURCES = ROOT / "src"
MAY_IMPORT = {
    "base": set(),
    "net": set(),
    "auth": {"net"},
    "fabric": {"net"},
    "volume": set(),
    "backup": {"volume"},
    "export": {"auth", "volume"},
    "target": {"auth", "export", "fabric", "net"},
    "initiator": {"auth", "fabric", "net", "volume"},
    "nvme": {"auth", "export", "fabric", "initiator", "net", "target", "volume"},
    "scsi": {"export", "volume"},
    "iscsi": {"auth", "export", "fabric", "initiator", "net", "scsi", "target", "volume"},
    "rtrs": {"fabric", "target"},
    "rnbd": {"auth", "export", "initiator", "rtrs", "volume"},
    "nbd": {"net", "target", "volume"},
    "sdp": {"fabric"},
    "socket": {"fabric", "net", "sdp"},
    "bypass": {"net", "socket"},
    "preload": {"bypass", "net", "socket"},
    "lib": {"bypass", "initiator", "iscsi", "net", "nvme", "rnbd", "socket"},
    "server": {"auth", "fabric", "iscsi", "nbd", "net", "nvme", "rnbd", "volume", "export",
               "target"},
    "import": {"server"},
    "cli": {"auth", "backup", "import", "net", "server"},
}
# Headers that only the files under a folder may include.
PRIVATE = {
    r"(rdma|infiniband)/.*": "fabric/verbs/",
    r"fabric/verbs/.*": "fabric/verbs/",
    r"fabric/iwarp/.*": "fabric/iwarp/",
    r"fabric/(provider|pinned)\.h": "fabric/",
    r"volume/backend.*": "volume/",
    r"nvme/target/(?!target\.h).*": "nvme/target/",
    r"nvme/host/(?!host\.h).*": "nvme/host/",
    r"scsi/disk\.h": "scsi/",
    r"iscsi/target/(?!target\.h).*": "iscsi/target/",
    r"iscsi/initiator/(?!initiator\.h).*": "iscsi/initiator/",
    r"nbd/connection\.h": "nbd/",
    r"rtrs/server/path\.h": "rtrs/server/",
    r"rtrs/client/path\.h": "rtrs/client/",
    r"liburing\.h": "base/",
}
# What has to go through the seam, and the few files that stand behind it or beside it.
SEAM = re.compile(r"(?<![\w>.])(clock_gettime|time|getrandom|arc4random\w*|rand|random|epoll_\w+|"
                  r"socket|accept4|recv|recvmsg|send|sendmsg|pread|pwrite|fdatasync|fallocate|"
                  r"pthread_create|uuid_generate(_random)?)\((?!struct)")
BEHIND_THE_SEAM = {"base/handover.c", "base/sys_linux.c", "base/threads.c", "net/changes.c",
                   "net/local.c", "server/control.c", "server/keeper.c", "server/state_socket.c",
                   "server/supervisor.c", "cli/checks_url.c"}
BESIDE_THE_SEAM = ("socket/", "bypass/", "preload/")  # They run on a program's own threads.


def breaches(name, text):
    module = name.split("/")[0]
    for quote, header in re.findall(r'^#include (["<])(.*)[">]', text, re.MULTILINE):
        if quote == '"' and header.split("/")[0] not in MAY_IMPORT[module] | {module, "base"}:
            yield header
        elif any(re.fullmatch(private, header) and not name.startswith(folder)
                 for private, folder in PRIVATE.items()):
            yield header
    if name not in BEHIND_THE_SEAM and not name.startswith(BESIDE_THE_SEAM):
        code = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
        yield from (call.group(1) for call in SEAM.finditer(code))


def test_every_file_keeps_the_rules():
    names = [str(path.relative_to(SOURCES)) for path in SOURCES.rglob("*.[ch]")]
    assert {name.split("/")[0] for name in names} == set(MAY_IMPORT)
    assert [(name, breach) for name in names
            for breach in breaches(name, (SOURCES / name).read_text())] == []


@pytest.mark.parametrize("name, line", [
    ("volume/a.c", '#include "net/url.h"'),
    ("nvme/a.c", '#include "fabric/iwarp/link.h"'),
    ("nvme/a.c", "#include <infiniband/verbs.h>"),
    ("server/a.c", '#include "nvme/target/core.h"'),
    ("nvme/a.c", "clock_gettime(CLOCK_MONOTONIC, &now);"),
])
def test_a_breach_is_found(name, line):
    assert len(list(breaches(name, line))) == 1
