# shellcheck shell=bash
# A guest script: Linux's initiators on rxe, against ferry and its peers, each on a filled file in
# tmpfs. All stay connected, and one fio visits them in turn, so that a slow moment of the emulator
# falls on each alike. $LAB_ARGUMENT is the number of rounds.
set -euo pipefail
# shellcheck source=tests/lab/lib.sh
source tests/lab/lib.sh

scratch=$(mktemp -d -p /dev/shm)
for owner in ferry nvmet lio rdwr aio; do head -c 64M /dev/zero | tr '\0' x >"$scratch/$owner.img"; done
modprobe -a nvme-rdma rnbd-server
modprobe brd rd_nr=1 rd_size=65536
cat "$scratch/ferry.img" >/dev/ram0
start_iscsid
jobs=()

# add NAME DEVICE
add() {
  await usable "$2"
  jobs+=(--name="$1" --filename="$2" --stonewall)
}

# tgt_lun NUMBER: Linux probes a target's LUNs in parallel, so their letters come in any order.
tgt_lun() { echo "/dev/$(basename "$(await compgen -G "/sys/class/scsi_disk/*:$1/device/block/sd*")")"; }

# iser PORT
iser() {
  iscsiadm -m node -T $iqn -p "$guest:$1" -I iser -o new
  iscsiadm -m node -T $iqn -p "$guest:$1" -I iser --login
}

start_server "$ferry" serve --listen $guest --allow any --nqn $nqn-ferry --iqn $iqn --nvme-port 4421 \
  --iscsi-port 3261 --rtrs-port 1235 disk="$scratch/ferry.img"
start_nvmet "$scratch/nvmet.img" rdma:4420
lio_port=3262 start_lio "$scratch/lio.img"
mkdir "$scratch/gateway-tgt"
on_gateway tgt start_tgt "$scratch/rdwr.img" rdwr
tgtadm -L iser -m logicalunit -o new -t 1 -l 2 -b "$scratch/aio.img" --bstype aio

nvme connect -t rdma -a $guest -s 4421 -n $nqn-ferry --keep-alive-tmo=30
add 'ferry NVMe/RDMA' /dev/nvme0n1
nvme connect -t rdma -a $guest -s 4420 -n $nqn --keep-alive-tmo=30
add nvmet-rdma /dev/nvme1n1
iser 3262
add ib_isert /dev/sda
iser 3261
add 'ferry iSER' /dev/sdb
iser 3260
add 'tgt, rdwr' "$(tgt_lun 1)"
add 'tgt, aio' "$(tgt_lun 2)"
map disk dest_port=1235
add 'ferry RNBD' /dev/rnbd0
map /dev/ram0 sessname=linux
add rnbd-server /dev/rnbd1

visits=()
for ((visit = 0; visit < LAB_ARGUMENT; visit++)); do visits+=("${jobs[@]}"); done
fio --thread --direct=1 --ioengine=libaio --rw=randread --bs=4k --iodepth=32 --time_based \
  --ramp_time=200ms --runtime=1 --output-format=json "${visits[@]}" |
  jq -r '.jobs[] | "rxe: \(.jobname) \(.read.iops)"'
