# shellcheck shell=bash
# In the lab's guest: boots the package's system with rxe's devices, and uses it from Linux's host.
set -euxo pipefail
IFS=: read -r root package <<<"$LAB_ARGUMENT"
nqn=nqn.2026-01.test:disk

mount -t cgroup2 none /sys/fs/cgroup
mkdir /run/{upper,work,root}
mount -t overlay none -o "lowerdir=$root,upperdir=/run/upper,workdir=/run/work" /run/root
cp "$package" /run/root/root/ferry.deb
chroot /run/root dpkg --install /root/ferry.deb

describe() {
  echo "{listen: [$1], fabric: verbs, protocols: nvme-rdma, allow: any,
    volumes: [{source: 'mem:1M', nqn: '$nqn'}]}" >/run/root/etc/ferry/ferry.yaml
}

describe '192.0.2.2, 192.0.2.3'
systemd-nspawn --directory /run/root --boot --keep-unit --register=no --link-journal=no \
  --resolv-conf=off --console=pipe --bind /dev/infiniband --rlimit RLIMIT_MEMLOCK=infinity \
  </dev/null &

inside() {
  nsenter --target "$(sort -n /sys/fs/cgroup/payload/init.scope/cgroup.procs | head -1)" \
    --mount --pid --uts --ipc "$@"
}

await_discovery() {
  for _ in {1..50}; do
    if nvme discover -t rdma -a "$1" -s 4420 | grep $nqn; then return; fi
    sleep 0.2
  done
  return 1
}

until inside systemctl is-active ferry; do
  kill -0 $!
  sleep 2
done
inside ferry doctor | grep 'the user ferry can use /dev/infiniband/uverbs0'
modprobe nvme-rdma
nvme connect -t rdma -a 192.0.2.2 -s 4420 -n $nqn
until [[ -b /dev/nvme0n1 ]]; do sleep 0.2; done
head -c 1M /dev/urandom >/run/data
dd if=/run/data of=/dev/nvme0n1 bs=256K oflag=direct
dd if=/dev/nvme0n1 bs=256K iflag=direct | cmp - /run/data
nvme disconnect -n $nqn

# The verbs listeners follow a late address, and give way to a wildcard and back.
ip address add 192.0.2.3/24 dev eth0
await_discovery 192.0.2.3
for addresses in 0.0.0.0 192.0.2.2; do
  describe $addresses
  inside ferry ctl apply /etc/ferry/ferry.yaml
  await_discovery 192.0.2.2
done
if nvme discover -t rdma -a 192.0.2.3 -s 4420; then exit 1; fi

chmod 600 /dev/infiniband/uverbs0
if inside systemctl restart ferry; then exit 1; fi
inside journalctl --sync
inside journalctl --unit=ferry | grep 'the user ferry may not read and write /dev/infiniband/uverbs0'
if inside ferry doctor >/run/findings; then exit 1; fi
grep 'the user ferry cannot use /dev/infiniband/uverbs0' /run/findings
