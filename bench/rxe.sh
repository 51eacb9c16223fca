# shellcheck shell=bash
# A guest script: Linux's initiators on rxe, against ferry and its peers in turn, each on a filled
# file in tmpfs. $LAB_ARGUMENT is the number of rounds.
set -euo pipefail
# shellcheck source=tests/lab/lib.sh
source tests/lab/lib.sh

scratch=$(mktemp -d -p /dev/shm)
image=$scratch/disk.img
head -c 64M /dev/zero | tr '\0' x >"$image"
modprobe nvme-rdma
modprobe brd rd_nr=1 rd_size=65536
cat "$image" >/dev/ram0

# measure NAME DEVICE
measure() {
  echo "rxe: $1 $(fio --name=read --filename="$2" --direct=1 --ioengine=libaio --rw=randread --bs=4k \
    --iodepth=32 --time_based --ramp_time=1 --runtime=5 --output-format=json | jq .jobs[0].read.iops)"
}

measure_nvme() {
  connect rdma $guest
  measure "$1" "$(disk)"
  disconnect
}

measure_iser() {
  log_in iser $guest >/dev/null
  measure "$1" "$(scsi_disk)"
  log_out
}

measure_rnbd() {
  map "$2"
  measure "$1" /dev/rnbd0
  unmap
}

for ((round = 0; round < LAB_ARGUMENT; round++)); do
  start_server "$ferry" serve --listen $guest --allow any --nqn $nqn --iqn $iqn "$image"
  measure_nvme 'ferry NVMe/RDMA'
  measure_iser 'ferry iSER'
  measure_rnbd 'ferry RNBD' disk
  stop_server

  # It serves only block devices, and a RAM disk is its quickest.
  modprobe rnbd-server
  measure_rnbd rnbd-server /dev/ram0
  rmmod rnbd_server

  start_nvmet "$image" rdma:4420
  measure_nvme nvmet-rdma
  stop_nvmet

  start_lio "$image"
  measure_iser ib_isert
  stop_lio

  for backend in rdwr aio; do
    start_tgt "$image" $backend
    measure_iser "tgt, $backend"
    stop_server KILL
  done
done
