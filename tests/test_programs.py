"""Runs the C tests one by one, and each fuzzer briefly from a fixed seed."""
import shutil

import pytest

from harness import CHECKED, ROOT, run

PROGRAMS = CHECKED / "tests"
FUZZ_RUNS = {"backup": 1500, "nbd": 1500,
             "commands": 10000, "keys": 30000, "record": 30000, "scsi": 10000, "text": 8000,
             "sdp": 3000, "wire": 3000, "config": 20000, "dhchap": 500, "state": 3000,
             "handover": 3000, "api": 20000}


def unit_tests():
    for source in sorted((ROOT / "tests/unit").glob("test_*.c")):
        program = PROGRAMS / source.stem
        for name in run(program, "--list").stdout.split():
            yield pytest.param([program, name], id=f"{source.stem[5:]}-{name}")
            if source.stem == "test_fabric_contract":
                yield pytest.param([program, "--between", "iwarp", "crc", "127.0.0.1", name],
                                   id=f"fabric_contract_with_crc-{name}")
                yield pytest.param([program, "--between", "shm", "shm", "127.0.0.1", name],
                                   id=f"fabric_contract_on_shm-{name}")


@pytest.mark.parametrize("command", unit_tests())
def test_unit(command):
    assert "[  PASSED  ] 1 test(s)" in run(*command, timeout=180).stderr


@pytest.mark.parametrize("name", sorted(p.stem[5:] for p in ROOT.glob("tests/fuzz/fuzz_*.c")))
def test_fuzzer(name):
    shutil.copytree(ROOT / "tests/samples", "corpus")
    done = run(PROGRAMS / f"fuzz_{name}", "-seed=1", f"-runs={FUZZ_RUNS[name]}", "-len_control=0",
               f"-max_len={8192 if name == 'config' else 1024}", "-max_total_time=60",
               "corpus", timeout=300)
    assert "DONE" in done.stderr
