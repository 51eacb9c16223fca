# shellcheck shell=bash
# A guest script: one program on rxe, under ferry run and under rdma-core's rsockets in turn.
# $LAB_ARGUMENT is the number of rounds.
set -euo pipefail
# shellcheck source=tests/lab/lib.sh
source tests/lab/lib.sh
scratch=$(mktemp -d -p /dev/shm)
listening=listening port=7000

# measure NAME PREFIX...
measure() {
  port=$((port + 1))
  start_server "${@:2}" build/bench/streams serve $guest $port
  for work in trips bulk; do
    echo "rxe: $1 $work $("${@:2}" build/bench/streams $work $guest $port 1)"
  done
  stop_server KILL
}

for ((round = 0; round < LAB_ARGUMENT; round++)); do
  measure ferry "$ferry" run --fabric verbs --
  measure rsockets env LD_PRELOAD="$(dpkg -L librdmacm1 | grep -m1 librspreload.so)"
done
