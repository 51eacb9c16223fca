# shellcheck shell=bash
# What the lab's suites share. A suite is a guest script: it sources this file, defines functions
# named test_*, and ends with run_tests. Both the guest and tests/lab/host read this file.

# shellcheck disable=SC2034 # The suites use these.
host=192.0.2.1 guest=192.0.2.2 nqn=nqn.2026-01.test:disk iqn=iqn.2026-01.test:disk
initiator=iqn.2026-01.test:host second_host=192.0.2.3
ferry=$PWD/build/ferry checked_ferry=$PWD/build/asan/ferry
# A server prints all that it prints in one write.
listening='On a Linux host'
export XDG_STATE_HOME=/dev/shm/state

fail() { echo "failed: $*" >&2; return 1; }

await() {
  local deadline=$((SECONDS + 90))
  while ((SECONDS < deadline)); do "$@" && return; sleep 0.2; done
  fail "timed out: $*"
}

# Runs a command outside the guest, through tests/lab/host, with its output and status.
on_host() {
  rm -f "$LAB/reply.status"
  printf '%q ' "$@" >"$LAB/request.new"
  mv "$LAB/request.new" "$LAB/request"
  await test -s "$LAB/reply.status"
  cat "$LAB/reply"
  return "$(<"$LAB/reply.status")"
}

# start_server COMMAND...: a server, on whichever side this runs, until stop_server.
start_server() {
  rm -f "$scratch"/server.{out,pid,status}
  (
    set +e
    "$@" >"$scratch/server.out" 2>>"$scratch/server.log" &
    echo $! >"$scratch/server.pid"
    wait $!
    echo $? >"$scratch/server.status"
  ) </dev/null >/dev/null 2>&1 &
  await server_settled
  [[ ! -s $scratch/server.status ]] || fail "the server ended: $(cat "$scratch/server.log")"
}

server_settled() { grep -qs "$listening" "$scratch/server.out" || [[ -s $scratch/server.status ]]; }
ctl() { "$ferry" ctl --state-dir "$scratch/state" "$@"; }
has_size() { [[ $(blockdev --getsize64 "$1" 2>/dev/null) == "$2" ]]; }
server_pid() { cat "$scratch/server.pid"; }
printed_commands() { cat "$scratch/server.out"; }
# A line may reach the log after a host has seen its effect.
logged() { await grep -q "$1" "$scratch/server.log"; }

# A device's node appears before the device can be opened, and dm's before it has a size.
usable() { [[ -b $1 && $(blockdev --getsz "$1" 2>/dev/null) -gt 0 ]]; }

# serve PROGRAM... -- OPTION...: in the guest.
serve() {
  local command=()
  while [[ $1 != -- ]]; do command+=("$1") && shift; done
  start_server "${command[@]}" serve --allow any --nqn $nqn --iqn $iqn --size 64M \
    --state-dir "$scratch/state" --threads 2 "${@:2}" "$scratch/disk.img"
}

# limited KIB: the prefix for a server that has no root, and that much locked memory.
limited() {
  cp "$ferry" "$scratch/ferry"
  chmod 666 /dev/infiniband/* # As udev would.
  echo prlimit --memlock=$(($1 * 1024)) setpriv --reuid=65534 --regid=65534 --clear-groups "$scratch/ferry"
}

# Without a signal: SIGTERM, and the server has to exit 0, which it does not after a sanitizer's report.
stop_server() {
  kill "-${1:-TERM}" "$(server_pid)"
  await test -s "$scratch/server.status"
  rm "$scratch/server.pid"
  [[ -n ${1:-} || $(<"$scratch/server.status") == 0 ]] || fail "the server did not exit 0"
}

# on_gateway NAME COMMAND...: each of several servers has a scratch folder of its own.
on_gateway() { scratch=$scratch/gateway-$1 "${@:2}"; }

clean_scratch() {
  local folder
  for folder in $(compgen -G "$scratch/gateway-*"); do scratch=$folder clean_scratch; done
  [[ ! -s $scratch/server.pid ]] || stop_server KILL || true
  cat "$scratch/server.log" 2>/dev/null || true
  rm -rf "${scratch:?}"/*
}

# The block device of the only connected subsystem, if that has one namespace.
disk() {
  local devices
  devices=$(compgen -G "/dev/nvme[0-9]*n1") && [[ ! -f $devices ]] && echo "$devices"
}

# namespace NSID: its block device. Linux scans namespaces in parallel and numbers their devices as
# they finish, so nvme0n1 need not be namespace 1.
namespace() {
  local file
  for file in /sys/class/nvme-subsystem/*/nvme*n*/nsid; do
    grep -qsx "$1" "$file" && echo "/dev/$(basename "${file%/nsid}")" && return
  done
  return 1
}

# nvme_path ADDRESS: the name in /sys/block of the path through that address to the one namespace.
nvme_path() {
  local file path
  file=$(grep -ls "^traddr=$1," /sys/class/nvme/nvme*/address) &&
    path=$(compgen -G "${file%/address}/nvme*n1") && basename "$path"
}

controller() { basename "$(compgen -G '/sys/class/nvme/nvme*' | head -n 1)"; }
all_live() { ! grep -sqvx live /sys/class/nvme/nvme*/state; }

# connect TRANSPORT ADDRESS [OPTION]...
connect() {
  nvme connect -t "$1" -a "$2" -s 4420 -n "$nqn" --reconnect-delay=1 --keep-alive-tmo=30 "${@:3}"
  await scanned
}

# The scan for namespaces goes on after nvme connect has returned.
scanned() {
  local folder path
  for folder in /sys/class/nvme/nvme*; do
    grep -qsxF "$nqn" "$folder/subsysnqn" || continue
    path=$(compgen -G "$folder/nvme*n*") && [[ -e /sys/block/${path##*/} ]] || return
  done
  usable "$(disk)"
}

# nvme-cli declines a second connection to the same place, whatever it is told.
connect_again() {
  echo "transport=$1,traddr=$2,trsvcid=4420,nqn=$nqn,keep_alive_tmo=30,duplicate_connect" >/dev/nvme-fabrics
}

disconnect() { nvme disconnect-all; }

scsi_disk() {
  local device
  device=$(compgen -G '/dev/sd?') && usable "$device" && echo "$device"
}

# scsi_path ADDRESS: the name in /sys/block of the one LUN behind that address. Disks are probed in
# parallel, so their letters need not follow the order of the logins.
scsi_path() {
  local file path
  file=$(grep -lsxF "$1" /sys/class/iscsi_connection/*/persistent_address) &&
    path=$(compgen -G "${file%/*}/device/../target*/*/block/sd*") &&
    usable "/dev/${path##*/}" && echo "${path##*/}"
}

start_iscsid() {
  [[ ! -e /run/iscsid.started ]] || return 0
  modprobe -a ib_iser iscsi_tcp sd_mod sg crc32c_generic
  echo InitiatorName=$initiator >/etc/iscsi/initiatorname.iscsi
  mkdir -p /run/lock
  iscsid </dev/null >/dev/null 2>&1
  touch /run/iscsid.started
}

# log_in iser|default ADDRESS [SETTING VALUE]...: discovers the one target there, and logs in.
log_in() {
  start_iscsid
  iscsiadm -m discovery -t sendtargets -I "$1" -p "$2" | grep -x "$2:3260,1 $iqn"
  set -- "${@:3}" node.conn[0].timeo.noop_out_timeout 30 node.conn[0].timeo.login_timeout 5
  for (( ; $#; )); do iscsiadm -m node -o update -n "$1" -v "$2" && shift 2; done
  # libiscsi (6.12) passes a login response up before it frees the login's task. On two CPUs of a busy
  # machine, iscsid's next request can come between the two, and is refused.
  iscsiadm -m node --login || { dmesg | grep 'Login/Text in progress' && iscsiadm -m node --login; }
  await scsi_disk >/dev/null
}

log_out() {
  [[ -e /run/iscsid.started ]] || return 0
  iscsiadm -m node --logout >/dev/null 2>&1 || true
  rm -rf /etc/iscsi/{nodes,send_targets}/*
}

chap=(node.session.auth.authmethod CHAP node.session.auth.username alice
  node.session.auth.password secret-of-alice node.session.auth.username_in ferry
  node.session.auth.password_in secret-of-ferry)
chap_options=(--chap-user alice --mutual-chap-user ferry)
export FERRY_CHAP_SECRET=secret-of-alice FERRY_MUTUAL_CHAP_SECRET=secret-of-ferry

rnbd_disk() { [[ -b /dev/rnbd0 ]] && echo /dev/rnbd0; }
rnbd_paths=/sys/class/rtrs-client/lab/paths

# map NAME [OPTION]...: by default over one path.
map() {
  modprobe rnbd-client
  [[ $* == *path=* ]] || set -- "$@" path=ip:$guest
  echo "sessname=lab device_path=$*" >/sys/class/rnbd-client/ctl/map_device || return
  await rnbd_disk >/dev/null
}

unmap() {
  local control
  for control in $(compgen -G '/sys/block/rnbd*/rnbd/unmap_device'); do echo force >"$control"; done
  await test ! -b /dev/rnbd0
}

second=198.51.100.2

# Its address is $second.
add_second_device() {
  [[ ! -e /sys/class/infiniband/rxe1 ]] || return 0
  modprobe dummy
  ip link add second mtu 9000 type dummy
  ip addr add $second/24 dev second
  ip link set second up
  rdma link add rxe1 type rxe netdev second
}
map_two_paths() { map disk path=ip:$guest,ip:$guest path=ip:$second,ip:$second; }

near=203.0.113.1 far=203.0.113.2

# shellcheck disable=SC2120
# Two devices (rxe, or the kind given) at the ends of a cable, routed so that $far is another machine
# to whoever connects.
add_distant_device() {
  [[ ! -e /sys/class/net/near ]] || return 0
  modprobe veth
  ip link add near mtu 9000 type veth peer far mtu 9000
  ip rule add pref 100 lookup local
  ip rule del pref 0
  local end name own other table
  for end in "near $near $far 10" "far $far $near 11"; do
    read -r name own other table <<<"$end"
    ip addr add "$own/32" dev "$name"
    ip link set "$name" up
    echo 1 >"/proc/sys/net/ipv4/conf/$name/accept_local"
    ip route add "$other" dev "$name" src "$own" table "$table"
    ip rule add pref "$table" iif lo to "$other" lookup "$table"
    ip rule add pref "$table" oif "$name" to "$other" lookup "$table" # The RDMA CM checks this.
    rdma link add "${1:-rxe}_$name" type "${1:-rxe}" netdev "$name"
  done
}

sdp() { "$ferry" run --verbose --fabric verbs -- "$@"; }
scene() { SCENE_HOST=$far sdp /usr/bin/python3 -S tests/interop/socket_scenes.py "$@" 2>"$scratch/paths"; }
took() { cat "$scratch/paths" && [[ $(grep -oP '^ferry: (to|\S+ from) \S+: \K\w+' "$scratch/paths" | sort -u) == "$1" ]]; }

path_ios() { awk '{ print $1 + $3 }' "$rnbd_paths/ip:$1@"*/stats/rdma; }
path_busier() { (($(path_ios "$1") > $2 + 50)); }
path_is() { grep -qx "$2" "$rnbd_paths/ip:$1@"*/state; }
path_carries() { await path_is "$1" connected && await path_busier "$1" "$(path_ios "$1")"; }

# verify DEVICE [FIO_OPTION]...
verify() {
  fio --name=verify --filename="$1" --direct=1 --ioengine=libaio --rw=randwrite --iodepth=16 \
    --size=16M --bssplit=512/20:4k/30:8k/10:36k/15:128k/15:1M/10 --blockalign=512 \
    --serialize_overlap=1 --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
    --allow_file_create=0 "${@:2}" >/dev/null
}

ios() { cat /sys/block/{nvme*c*n*,sd?,rnbd0}/stat 2>/dev/null | awk '{ sum += $1 + $5 } END { print sum + 0 }' || true; }
busier() { (($(ios) > $1 + 50)); }
flowing() { await all_live && await busier "$(ios)"; }

# shellcheck disable=SC2120 # It may be given a device.
# Verifying I/O in the background until stop_load, which any error fails. Each round has a pattern
# of its own, so that a lost write cannot pass for the one before.
start_load() {
  local device
  device=${1:-$(disk || scsi_disk || rnbd_disk)}
  touch "$scratch/loading"
  while [[ -e $scratch/loading ]]; do
    verify "$device" --size=4M --bssplit=4k/50:64k/50 --blockalign=4k \
      --verify=pattern --verify_pattern="0x$(printf %08x $SRANDOM)%o" || exit 1
  done 2>>"$scratch/load.log" &
  load=$!
  flowing
}

stop_load() { rm "$scratch/loading" && wait "$load"; }

upgrade() { ctl upgrade --json; }

commands_served() {
  socat -t 5 - "UNIX:$scratch/state/control" <<<'{"command": "usage"}' |
    jq '[.volumes[].usage[] | .reads + .writes] | add // 0'
}

served_beyond() { (($(commands_served) > $1)); }

# upgrade_amid_io COUNT: each upgrade comes just after the server has been seen to serve I/O.
upgrade_amid_io() {
  for _ in $(seq "$1"); do
    await served_beyond "$(commands_served)"
    upgrade
  done
}

hosts_logged_nothing() {
  if dmesg | grep -iE 'nvme|scsi|iser|siw|connection[0-9]|session[0-9]|\bsd |I/O'; then fail "Linux noticed"; fi
}

# notices_nothing COUNT UPGRADE...: under load. UPGRADE is given a number of upgrades to make.
notices_nothing() {
  # shellcheck disable=SC2119 # It takes the one disk.
  start_load
  dmesg -C
  for ((left = $1; left > 0; left -= 20)); do "${@:2}" $((left < 20 ? left : 20)); done >"$scratch/replies"
  flowing
  stop_load
  jq -se --argjson count "$1" '(map(.pid) | unique | length) == $count and all(.reconnecting == [])' \
    "$scratch/replies"
  hosts_logged_nothing
}

device_ios() { awk '{ print $1 + $5 }' "/sys/block/$1/stat"; }
device_busier() { (($(device_ios "$1") > $2 + 50)); }
device_carries() { await device_busier "$1" "$(device_ios "$1")"; }

# start_multipath INTERFACE:ADDRESS...: dm-multipath over these paths, as /dev/dm-0.
start_multipath() {
  local way
  modprobe -a scsi_dh_alua dm-multipath dm-service-time
  printf '%s\n' 'defaults {' 'find_multipaths no' 'polling_interval 1' '}' 'overrides {' \
    'path_grouping_policy group_by_prio' 'failback immediate' 'no_path_retry 120' \
    'fast_io_fail_tmo 2' '}' >/etc/multipath.conf
  /lib/systemd/systemd-udevd --daemon
  start_iscsid
  for way; do
    iscsiadm -m node -T $iqn -p "${way#*:}" -I "${way%%:*}" -o new
    iscsiadm -m node -T $iqn -p "${way#*:}" -I "${way%%:*}" --login
    await scsi_path "${way#*:}"
    udevadm settle
  done
  multipathd
  await usable /dev/dm-0
}

stop_multipath() {
  [[ -e /etc/multipath.conf ]] || return 0
  multipathd disablequeueing maps
  multipathd shutdown
  dmsetup remove_all --force
  udevadm control --exit
  rm /etc/multipath.conf
}

mount_configfs() { mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config; }

# Linux's own target: start_nvmet DEVICE TRANSPORT:PORT...
start_nvmet() {
  local root=/sys/kernel/config/nvmet number=0 way
  modprobe -a nvmet-rdma nvmet-tcp
  mount_configfs
  mkdir -p "$root/subsystems/$nqn/namespaces/1"
  echo 1 >"$root/subsystems/$nqn/attr_allow_any_host"
  echo "$1" >"$root/subsystems/$nqn/namespaces/1/device_path"
  [[ -b $1 ]] || echo 1 >"$root/subsystems/$nqn/namespaces/1/buffered_io"
  echo 1 >"$root/subsystems/$nqn/namespaces/1/enable"
  for way in "${@:2}"; do
    mkdir "$root/ports/$((++number))"
    echo "${way%:*}" >"$root/ports/$number/addr_trtype"
    echo ipv4 >"$root/ports/$number/addr_adrfam"
    echo $guest >"$root/ports/$number/addr_traddr"
    echo "${way#*:}" >"$root/ports/$number/addr_trsvcid"
    ln -s "$root/subsystems/$nqn" "$root/ports/$number/subsystems/"
  done
}

stop_nvmet() {
  local root=/sys/kernel/config/nvmet
  [[ -d $root/subsystems/$nqn ]] || return 0
  rm -f "$root"/ports/*/subsystems/*
  rmdir "$root"/ports/* "$root/subsystems/$nqn/namespaces/1" "$root/subsystems/$nqn"
}

lio=/sys/kernel/config/target lio_group=/sys/kernel/config/target/iscsi/$iqn/tpgt_1 lio_port=3260

# start_lio DEVICE|FILE [tcp]: Linux's target, with that as LUN 0, over iSER too unless told.
start_lio() {
  local store=$lio/core/iblock_0/disk control=udev_path=$1
  [[ -b $1 ]] || store=$lio/core/fileio_0/disk control=fd_dev_name=$1,fd_dev_size=$(stat -c %s "$1"),fd_buffered_io=1
  modprobe -a ib_isert target_core_iblock target_core_file
  mount_configfs
  mkdir -p "$store" "$lio_group"/{lun/lun_0,"np/$guest:$lio_port"}
  echo "$control" >"$store/control"
  echo 1 >"$store/enable"
  ln -s "$store" "$lio_group/lun/lun_0/"
  echo 0 | tee "$lio_group"/attrib/{authentication,demo_mode_write_protect} >/dev/null
  [[ ${2:-} == tcp ]] || echo 1 >"$lio_group/np/$guest:$lio_port/iser"
  echo 1 | tee "$lio_group"/{attrib/generate_node_acls,enable} >/dev/null
}

stop_lio() {
  [[ -d $lio_group ]] || return 0
  echo 0 >"$lio_group/enable"
  rm "$lio_group/lun/lun_0/disk"
  rmdir "$lio_group"/{np/*,lun/lun_0,} "$lio/iscsi/$iqn" $lio/core/*_0/{disk,}
}

# start_tgt FILE [BACKEND]: tgt's iSER target, with the file as LUN 1. stop_server KILL ends it.
start_tgt() {
  listening='^' start_server sh -c 'echo && exec tgtd -f --iser pool_sz_mb=128 --iscsi portal=127.0.0.1:1'
  await tgtadm -L iser -m target -o new -t 1 -T $iqn 2>/dev/null
  tgtadm -L iser -m logicalunit -o new -t 1 -l 1 -b "$1" --bstype "${2:-rdwr}"
  # Over iSER, tgt 1.0.85 wants the address and the name each on a list.
  tgtadm -L iser -m target -o bind -t 1 -I ALL
  tgtadm -L iser -m target -o bind -t 1 -Q $initiator
}

reconnect() { disconnect && connect "$@"; }
remap() { unmap && map "$@"; }

# holds_ext4 COMMAND...: a file system on the disk survives that new connection, and checks clean.
holds_ext4() {
  modprobe ext4
  mkfs.ext4 -q -F "$(disk || rnbd_disk)"
  mkdir -p /mnt/disk
  mount "$(disk || rnbd_disk)" /mnt/disk
  head -c 6M /dev/urandom >"$scratch/sample"
  for copy in {1..20}; do head -c $((copy * 7001)) "$scratch/sample" >"/mnt/disk/$copy"; done
  cp "$scratch/sample" /mnt/disk/
  umount /mnt/disk
  "$@"
  fsck.ext4 -fn "$(disk || rnbd_disk)"
  mount -o ro "$(disk || rnbd_disk)" /mnt/disk
  cmp "$scratch/sample" /mnt/disk/sample
  umount /mnt/disk
}

# rides_out RESTART...: under load, a reset, and then a command that kills and restarts the server.
rides_out() {
  start_load
  nvme reset "/dev/$(controller)"
  flowing
  local before
  before=$(cat /sys/class/nvme/nvme*/cntlid)
  "$@"
  await new_controller "$before"
  flowing
  stop_load
}

new_controller() { [[ $(cat /sys/class/nvme/nvme*/cntlid) != "$1" ]]; }

session_returned() { (($(dmesg | grep -c 'Power-on or device reset') > $1)); }

# scsi_rides_out RESTART...: under load, resets, and then a command that kills and restarts the server.
scsi_rides_out() {
  local before
  start_load
  for what in device target; do sg_reset --no-escalate --$what "$(scsi_disk)" && flowing; done
  before=$(dmesg | grep -c 'Power-on or device reset')
  "$@"
  await session_returned "$before"
  flowing
  stop_load
}

# copies_both_ways FERRY URL [OPTION]...: leaves what it wrote in $LAB/sample.
copies_both_ways() {
  { head -c 3M /dev/urandom && head -c 1M /dev/zero && head -c 1234944 /dev/urandom; } >"$scratch/sample"
  "$1" copy "${@:3}" "$scratch/sample" "$2"
  "$1" copy "${@:3}" "$2" "$scratch/back"
  cmp -n "$(stat -c %s "$scratch/sample")" "$scratch/sample" "$scratch/back"
  cp "$scratch/sample" "$LAB/sample"
}

holds_sample() { blockdev --flushbufs "$1" && cmp -n "$(stat -c %s "$LAB/sample")" "$LAB/sample" "$1"; }

# A suite may replace these, which run as part of each test.
before_test() { :; }
after_test() { :; }

# Prints "ok NAME" or "not ok NAME" for each test, after its output. LAB_ONLY is a pattern of names.
run_tests() {
  local name failures=0 started
  scratch=/dev/shm/scratch
  mkdir -m 777 $scratch
  modprobe -a nvme-rdma nvme-tcp
  modprobe brd rd_nr=1 rd_size=8192
  # shellcheck disable=SC2013 # Names have no spaces.
  for name in $(grep -oP '^test_\w+(?=\(\))' "$0" | grep -E "${LAB_ONLY:-.}"); do
    started=$SECONDS
    dmesg -C
    (
      set -euo pipefail
      before_test
      "$name"
      after_test
    ) 2>&1
    # shellcheck disable=SC2181 # As a condition, the test would run without set -e.
    if (($? == 0)); then result=ok; else result='not ok' failures=$((failures + 1)) && dmesg | tail -n 20; fi
    # What a load says after this point is only that its device has been taken away.
    [[ $result == ok ]] || cat $scratch/load.log 2>/dev/null
    rm -f $scratch/loading
    mountpoint -q /mnt/disk && umount -l /mnt/disk
    stop_multipath
    disconnect
    log_out
    unmap
    [[ ! -d /sys/module/rnbd_server ]] || rmmod rnbd_server rtrs_server
    stop_nvmet
    stop_lio
    clean_scratch
    on_host clean_scratch
    echo "$result $name # $((SECONDS - started)) s"
  done
  ((failures == 0))
}
