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

for ((round = 0; round < LAB_ARGUMENT; round++)); do
  start_server "$ferry" serve --listen $guest --allow any --nqn $nqn "$image"
  measure_nvme 'ferry NVMe/RDMA'
  stop_server

  start_nvmet "$image" rdma:4420
  measure_nvme nvmet-rdma
  stop_nvmet
done
