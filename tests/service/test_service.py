"""The package under a booted systemd. `make test-service` runs these, as root."""
import json
import os
import re
import textwrap

import pytest

from harness import IQN, NQN, ROOT, await_true, run
from machine import Machine, debian_root, package, released_package

OWN_FOLDER = "install -d -m 700 -o ferry /srv/ferry"
TWO_DISKS = json.dumps({"volumes": [
    {"name": name, "source": f"/srv/ferry/{name}.img", "size": "1M", "subsystem": NQN,
     "target": IQN} for name in ("first", "second")]})


@pytest.fixture(scope="module")
def root():
    return debian_root()


@pytest.fixture
def bare(root, keep):
    return keep(Machine(root))


@pytest.fixture
def machine(bare):
    bare.install(package())
    return bare


def remedy(message):
    return re.search(r"(?:run|makes with): (.*)", message)[1]


def known_by(machine):
    """What hosts know the disks by."""
    return {name: [volume[key] for key in ("uuid", "nqn", "nsid", "iqn", "lun")]
            for name, volume in machine.volumes().items()}


def test_it_starts_as_its_own_user_on_loopback(machine):
    assert machine.sh(f"stat -c %U /proc/{machine.property('MainPID')}") == "ferry"
    listening = {line.split()[3].rpartition(":")[0] for line in machine.sh("ss -Hltn").split("\n")}
    assert listening == {"127.0.0.1", "[::1]"} and machine.volumes() == {}
    assert "service: ferry.service is active" in machine.sh("ferry doctor")


def test_a_disk_in_srv_is_refused_with_a_remedy_that_works_and_outlasts_a_reboot(machine):
    refusal = machine.sh("ferry ctl add --size 1M vm=/srv/vm.img", 1)
    assert "the user ferry may not create files in /srv;" in refusal
    assert remedy(refusal) == OWN_FOLDER
    machine.sh(f"{OWN_FOLDER}; ferry ctl add --size 1M vm=/srv/ferry/vm.img")
    machine.write("vm", "kept")
    machine.reboot()
    assert machine.read("vm") == "kept"


def test_each_missing_right_is_named_in_turn(machine):
    machine.sh("mkdir -m 700 '/srv/root only'; truncate -s 1M '/srv/root only/vm.img'; "
               "ln -s 'root only/vm.img' /srv/link")
    for lack in ("enter /srv/root only;", "read and write /srv/root only/vm.img;"):
        refusal = machine.sh("ferry ctl add vm=/srv/link", 1)
        assert f"the user ferry may not {lack}" in refusal
        machine.sh(remedy(refusal))
    machine.sh("ferry ctl add vm=/srv/link")


def test_a_folder_that_is_emptied_or_in_the_sandbox_is_refused(machine):
    for folder, cause in [("/tmp", "the system deletes files there"),
                          ("/var/tmp", "the system deletes files there"),
                          ("/home", "ProtectHome="), ("/root", "ProtectHome="),
                          ("/usr/local", "ProtectSystem="),
                          ("/run", "the user ferry may not create files in /run")]:
        assert cause in machine.sh(f"ferry ctl add --size 1M {folder}/new.img", 1)
    machine.sh("truncate -s 1M /var/tmp/old.img; chown ferry /var/tmp/old.img")
    assert "the system deletes files there" in machine.sh("ferry ctl add /var/tmp/old.img", 1)
    assert machine.volumes() == {}


def test_a_disk_in_memory_outlasts_the_service_and_is_not_replaced_after_a_reboot(machine):
    machine.sh("ferry ctl add --size 1M fast=/dev/shm/fast.img")
    machine.write("fast", "kept")
    machine.sh("systemctl stop ferry; systemd-tmpfiles --clean; systemctl start ferry")
    assert machine.read("fast") == "kept"
    machine.reboot()
    assert "an empty disk is not made in its place" in machine.sh("ferry doctor", 1)


def test_a_block_device_is_served_once_the_user_has_it(machine):
    run("truncate", "-s", "1M", "device.img")
    loop = run("losetup", "--find", "--show", "device.img").stdout.strip()
    try:
        number = os.stat(loop).st_rdev
        machine.sh(f"mknod -m 660 /dev/vdz b {os.major(number)} {os.minor(number)}; "
                   "chgrp disk /dev/vdz")
        refusal = machine.sh("ferry ctl add /dev/vdz", 1)
        assert "the user ferry may not read and write /dev/vdz" in refusal and "udev" in refusal
        machine.sh(f"{remedy(refusal)}; ferry ctl add /dev/vdz")
        machine.write("vdz", "landed")
        machine.sh("systemctl stop ferry")
    finally:
        run("losetup", "--detach", loop)
    assert run("head", "-c", 6, "device.img").stdout == "landed"


def test_a_secret_and_a_configuration_that_only_root_can_read(machine):
    machine.sh("umask 077; echo a-long-enough-secret >/etc/ferry/chap")
    machine.configure("chap-user: host\nchap-secret-file: /etc/ferry/chap\nvolumes: []\n")
    refusal = machine.sh("ferry ctl apply /etc/ferry/ferry.yaml", None)
    assert "the user ferry may not read /etc/ferry/chap" in refusal
    machine.sh(f"{remedy(refusal)}; chmod 600 /etc/ferry/ferry.yaml")
    refusal = machine.sh("ferry ctl reload", None)
    assert "the user ferry may not read /etc/ferry/ferry.yaml" in refusal
    machine.sh(f"{remedy(refusal)}; systemctl reload ferry")


def test_one_address_of_two_comes_up_late(machine):
    machine.configure("listen: [192.0.2.1, 127.0.0.1]\nallow: any\nvolumes: [{source: 'mem:1M'}]")
    machine.reboot()
    machine.write("mem", "early")
    assert "warning  listener: 192.0.2.1" in machine.sh("ferry doctor")
    machine.sh("ip address add 192.0.2.1/32 dev lo")
    await_true(lambda: "//192.0.2.1:" in machine.volumes()["mem"]["urls"][0])
    assert machine.read("mem") == "early" and machine.property("NRestarts") == "0"


def test_the_manual_turns_the_api_on_and_its_address_may_come_late(machine):
    secrets, settings, calls = (
        textwrap.dedent(block) for block in
        re.findall(r"(?m)(?:^    .*\n+)+", (ROOT / "docs/api.md").read_text()))
    machine.sh(f"ip address add 192.0.2.1/32 dev lo\n{secrets}")
    machine.configure(settings)
    machine.sh("ferry ctl upgrade && ferry ctl reload")
    machine.reboot()
    machine.sh(f"""ip address add 192.0.2.1/32 dev lo; cd /etc/ferry/api; TOKEN=$(cat tokens)
        mkdir /etc/nvme; echo {NQN} >/etc/nvme/hostnqn
        {calls}""")
    assert list(machine.volumes()) == ["copy"] and machine.property("NRestarts") == "0"
    assert "copy" in machine.sh("""cd /etc/ferry/api
        ferry ctl --server https://192.0.2.1:8443 --token-file tokens --ca-file cert.pem list""")


def test_a_typo_fails_the_reload_and_a_restart_serves_the_last_good_file(machine):
    good = "volumes:\n- source: /srv/ferry/vm.img\n  size: 1M\n"
    machine.configure(good)
    machine.sh(f"{OWN_FOLDER}; systemctl reload ferry")
    machine.write("vm", "kept")
    machine.configure(good + "  read-olny: true\n")
    machine.sh("systemctl reload ferry", 1)
    assert "/etc/ferry/ferry.yaml:4" in machine.log() and machine.read("vm") == "kept"
    machine.sh("systemctl restart ferry")
    assert machine.read("vm") == "kept"
    assert "/etc/ferry/ferry.yaml:4" in machine.property("StatusText")
    assert re.search("failed +configuration: .*ferry.yaml:4", machine.sh("ferry doctor", 1))
    machine.configure(good)
    machine.sh("systemctl reload ferry; ferry doctor")
    assert "ferry.yaml:4" not in machine.property("StatusText")


def test_doctor_gives_the_cause_of_a_failure_and_the_service_recovers_by_itself(machine):
    machine.sh("systemctl stop ferry")
    assert "warning  service: ferry.service is inactive" in machine.sh("ferry doctor")
    machine.sh("systemd-run --unit=squatter --service-type=notify "
               "ferry serve --state-dir /run/squatter mem:1M")
    machine.sh("systemctl start ferry", 1)
    await_true(lambda: re.search("failed +service: .*Address already in use",
                                 machine.sh("ferry doctor", 1)))
    assert "ferry.service has failed" in machine.sh(
        "setpriv --reuid=nobody --regid=nogroup --clear-groups ferry doctor", 1)
    machine.sh("systemctl stop squatter")
    await_true(lambda: machine.property("ActiveState") == "active")
    machine.sh("ferry doctor")


def test_doctor_gives_the_line_that_keeps_a_new_service_from_starting(machine):
    machine.configure("volumes: []\nlisen: localhost\n")
    machine.sh("systemctl stop ferry; rm -r /var/lib/ferry; systemctl start ferry", 1)
    assert machine.property("ActiveState") == "failed"
    await_true(lambda: re.search("failed +service: .*ferry.yaml:2", machine.sh("ferry doctor", 1)))


def test_upgrade_removal_and_purge_keep_every_disk_as_hosts_know_it(bare):
    bare.install(released_package())
    bare.configure(TWO_DISKS)
    bare.sh(f"{OWN_FOLDER}; systemctl restart ferry; "
            "ferry ctl add --size 1M added=/srv/ferry/added.img")
    before = known_by(bare)
    for name in before:
        bare.write(name, name)

    def is_as_before():
        return known_by(bare) == before and all(bare.read(name) == name for name in before)

    released = bare.property("MainPID")
    bare.install(package())
    assert len(before) == 3 and bare.property("MainPID") != released and is_as_before()
    bare.sh("dpkg --remove ferry")
    assert bare.sh("ss -Hltn") == ""
    bare.install(package())
    assert is_as_before()
    bare.sh("dpkg --purge ferry; test ! -e /etc/ferry/ferry.yaml")
    bare.install(package())
    bare.configure(TWO_DISKS)
    bare.sh("systemctl restart ferry")
    assert is_as_before()


def test_an_upgrade_keeps_the_meaning_of_the_released_file(bare):
    bare.install(released_package())
    bare.sh("sed -i 's/^listen: .*/listen: 127.0.0.2/' /etc/ferry/ferry.yaml; "
            "systemctl restart ferry; ferry ctl add mem:1M")
    released = bare.property("MainPID")
    bare.install(package())
    assert bare.property("MainPID") != released
    assert "//127.0.0.2:" in bare.volumes()["mem"]["urls"][0]


def test_an_upgrade_leaves_the_old_server_running_if_the_new_one_refuses_its_file(bare):
    bare.install(released_package())
    bare.configure("allow: 127.0.0.5/8\nvolumes: [{source: 'mem:1M'}]")
    bare.sh("systemctl restart ferry")
    bare.write("mem", "served")
    said = bare.install(package())
    assert "ferry.yaml:1" in said and "was not upgraded" in said
    assert bare.read("mem") == "served"
    released = bare.property("MainPID")
    bare.configure("volumes: [{source: 'mem:1M'}]")
    bare.sh("dpkg-reconfigure ferry")
    assert bare.property("MainPID") not in (released, "0")


def install_again(machine):
    """Returns once systemd follows the new server, and the old one has gone."""
    old = machine.property("MainPID")
    machine.install(package())
    await_true(lambda: machine.sh(f"test -e /proc/{old} || echo gone"))
    assert machine.property("MainPID") == str(machine.listed()["pid"]) != old


def connections(machine):
    return sorted(machine.sh("ss -Htn state established sport = 4420 | cut -d: -f3").split())


def test_a_new_package_upgrades_the_live_service_and_systemd_follows_it(machine):
    machine.sh(f"{OWN_FOLDER}; ferry ctl add mem:1M; ferry ctl add --size 1M /srv/ferry/vm.img")
    machine.write("mem", "carried")
    (url,) = [url for url in machine.volumes()["vm"]["urls"] if url.startswith("nvme+tcp://127")]
    machine.sh("systemd-run --unit=host ferry bench --rw randwrite --overwrite --depth 1 "
               f"--seconds 600 {url}")
    await_true(lambda: len(connections(machine)) == 2)
    before, invocation = connections(machine), machine.property("InvocationID")
    for _ in range(2):
        install_again(machine)
        main = machine.property("MainPID")
        assert machine.sh(f"readlink /proc/{main}/exe") == "/usr/bin/ferry"
        assert machine.sh("cat /sys/fs/cgroup/system.slice/ferry.service/cgroup.procs") == main
        assert connections(machine) == before
    machine.sh("systemctl is-active host; systemctl stop host; systemctl reload ferry")
    assert machine.read("mem") == "carried" and machine.property("InvocationID") == invocation
    assert "ProtectHome=" in machine.sh("ferry ctl add --size 1M /home/new.img", 1)
    assert "reception only permitted" not in machine.log() and "not our child" not in machine.log()
    machine.sh("systemctl stop ferry")
    assert machine.property("Result") == "success" and machine.sh("ss -Hltn") == ""


def test_systemd_restarts_an_upgraded_server_that_crashes(machine):
    install_again(machine)
    machine.sh(f"kill -KILL {machine.property('MainPID')}")
    await_true(lambda: machine.property("NRestarts") == "1")
    await_true(lambda: machine.property("ActiveState") == "active")


@pytest.mark.parametrize("obstacle, message", [
    ("dpkg-statoverride --add root root 700 /usr/bin/ferry", "the old version is still serving"),
    ("echo 'exit 101' | sed '1i#!/bin/sh' | install /dev/stdin /usr/sbin/policy-rc.d",
     "policy-rc.d forbids upgrading")], ids=["failure", "policy"])
def test_a_package_that_cannot_upgrade_leaves_the_old_server_serving(machine, obstacle, message):
    machine.sh(f"ferry ctl add mem:1M; {obstacle}")
    machine.write("mem", "served")
    old = machine.property("MainPID")
    assert message in machine.install(package())
    assert machine.property("MainPID") == old and machine.read("mem") == "served"
    machine.sh("chmod 755 /usr/bin/ferry; ferry ctl upgrade")
    await_true(lambda: machine.property("MainPID") != old)
    assert machine.read("mem") == "served"


def test_a_service_that_does_not_notify_keeps_its_main_process(machine):
    machine.sh("mkdir /etc/systemd/system/ferry.service.d; "
               "cat >/etc/systemd/system/ferry.service.d/simple.conf; "
               "systemctl daemon-reload; systemctl restart ferry", input="[Service]\nType=simple\n")
    await_true(lambda: machine.sh("ferry ctl list >/dev/null 2>&1 && echo up", None))
    first = machine.property("MainPID")
    machine.sh("ferry ctl add mem:1M")
    machine.write("mem", "carried")
    for _ in range(2):
        machine.install(package())
    assert machine.property("MainPID") == first != str(machine.listed()["pid"])
    assert machine.read("mem") == "carried"
    machine.sh("systemctl stop ferry")
    assert machine.property("Result") == "success" and machine.property("ExecMainStatus") == "0"


def test_an_upgrade_saves_the_disks_in_the_former_private_folders(bare):
    bare.install(released_package())
    bare.sh("ferry ctl add --size 1M /var/tmp/vm.img")
    bare.write("vm", "saved")
    kept = re.search(r"/var/tmp/ferry-kept\.\w+/tmp", bare.install(package()))[0]
    assert bare.sh(f"head -c 5 {kept}/vm.img") == "saved"
    assert "the system deletes files there" in bare.sh("ferry doctor", 1)


def test_rdma_devices_as_the_services_user(root):
    """This machine need have no RDMA device, so the system boots in the lab's guest."""
    run(ROOT / "tests/lab/setup", timeout=1800)
    run(ROOT / "tests/lab/run", ROOT / "tests/service/rdma.sh", timeout=900,
        env=dict(os.environ, LAB_ARGUMENT=f"{root}:{package()}", LAB_SECONDS="800"))
