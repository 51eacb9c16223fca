"""ferry doctor --self-test, where there is no device. The lab runs it on rxe and siw."""
import json
import os
import re

import pytest

from harness import ferry, refusal


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_an_address_without_a_device_fails_and_runs_nothing(address):
    report = json.loads(ferry("doctor", "--self-test", address, "--json", status=1).stdout)
    versions, device, *others = report["checks"]
    assert re.fullmatch(rf"ferry \S+, Linux {re.escape(os.uname().release)} on \S+, "
                        r"rdma-core [\d.]+", versions["detail"])
    assert (device["status"], device["detail"]) == (
        "failed", f"no RDMA device has the address {address}")
    assert not report["ok"] and "iser" not in [check["name"] for check in others]


@pytest.mark.parametrize("arguments, cause", [
    (["eth0"], "not an IPv4 or IPv6 address"),
    (["127.0.0.1", "iser://127.0.0.1"], "only with --json"),
    (["127.0.0.1", "--state-dir", "state"], "only with --json"),
    (["127.0.0.1", "--fabric", "iwarp"], "only with --json"),
])
def test_what_it_cannot_honour_is_refused(arguments, cause):
    assert cause in refusal("doctor", "--self-test", *arguments, status=2)
