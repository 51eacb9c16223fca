# shellcheck shell=bash
# A Linux host with a path to each of two gateways, which run outside the guest beside a Ceph cluster.
# shellcheck source=tests/lab/lib.sh
source tests/lab/lib.sh

# fails_over DEVICE_ON_A DEVICE_ON_B: under load, a is killed and comes back, and then b is stopped.
fails_over() {
  device_carries "$1"
  on_host on_gateway a stop_server KILL
  device_carries "$2"
  on_host start_gateway a $host
  on_host signal_gateway b STOP
  device_carries "$1"
  on_host signal_gateway b CONT
  await on_host is_standby b
  device_carries "$1"
  stop_load
}

start_gateways() {
  on_host start_ceph
  on_host start_gateway a $host
  on_host start_gateway b $second_host
}

test_nvme_multipath_rides_out_a_killed_and_a_stopped_gateway() {
  start_gateways
  await eval "nvme discover -t tcp -a $host -s 4420 | grep 'traddr: *$second_host'"
  connect rdma $host --keep-alive-tmo=5
  connect tcp $second_host --keep-alive-tmo=5
  start_load
  fails_over "$(nvme_path $host)" "$(nvme_path $second_host)"
}

test_dm_multipath_rides_out_a_killed_and_a_stopped_gateway() {
  start_gateways
  start_multipath iser:$host default:$second_host
  start_load /dev/dm-0
  fails_over "$(scsi_path $host)" "$(scsi_path $second_host)"
}

run_tests
