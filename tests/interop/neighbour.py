"""A second host for the benchmarks: neighbour.py PORT NQN reserve HOST_ID | write | swap"""
import sys
import time
import types
import uuid

from peer import ACQUIRE, REGISTER, Host

port, nqn, job, *rest = sys.argv[1:]
server = types.SimpleNamespace(port=int(port), admin_queues=[])
host = Host(server, nqn=nqn, **({"hostid": uuid.UUID(rest[0]).bytes} if rest else {}))
if job == "reserve":
    assert host.reserve(REGISTER, 0, 0, 1) == host.reserve(ACQUIRE, 2 << 8, 1) == 0
print(flush=True)
while job != "reserve":
    block = host.read(0, 1)
    assert (host.swap(0, block, block)[0] if job == "swap" else host.write(0, block)) in (0, 0x285)
    time.sleep(0.001)
