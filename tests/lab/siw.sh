# shellcheck shell=bash
# Linux on siw and on TCP, against a ferry outside the guest that has no root and no RDMA device.
# shellcheck source=tests/lab/lib.sh
source tests/lab/lib.sh

serve() { on_host serve_unprivileged --listen $host "$@"; }
restart() { on_host stop_server KILL && serve; }

discovers_and_verifies() {
  on_host serve_unprivileged --listen '*'
  nvme discover -t "$1" -a $host -s 8009 -o json >"$scratch/log"
  jq -e --arg own "$1" --arg nqn $nqn --arg host $host \
    '.records | length == 2 and .[0].trtype == $own
       and all(.subnqn == $nqn and .traddr == $host and .trsvcid == "4420")' "$scratch/log"
  connect "$1" $host
  verify "$(disk)"
  holds_ext4 reconnect "$1" $host
  disconnect
  on_host stop_server
}

test_rdma_discovers_verifies_and_holds_ext4() { discovers_and_verifies rdma; }
test_tcp_discovers_verifies_and_holds_ext4() { discovers_and_verifies tcp; }

test_rdma_rides_out_reset_and_kill() {
  serve
  connect rdma $host
  rides_out restart
  on_host stop_server
}

test_tcp_rides_out_reset_and_kill() {
  serve
  connect tcp $host
  rides_out restart
  on_host stop_server
}

token=the-token-of-the-lab

# call STATUS METHOD PATH [BODY]: prints the answer.
call() {
  [[ $(curl -s --cacert "$LAB/certificate" --oauth2-bearer $token -o "$scratch/answer" -w '%{http_code}' \
    -X "$2" -d "${4:-}" "https://$host:8443/v1/$3") == "$1" ]] || fail "$2 $3: $(<"$scratch/answer")"
  cat "$scratch/answer"
}

connect_as_told() {
  call 200 GET "volumes/$1" | jq -r '.commands[] | select(test("nvme connect -t tcp"))' | sh
}

attach_volume() {
  call 201 PUT "volumes/$1/access/$guest"
  connect_as_told "$1"
  await disk
}

test_curl_alone_provisions_a_disk() {
  on_host serve_api $token
  call 201 PUT volumes/vm '{"pool": "tank", "size": "8M"}' >/dev/null
  if connect_as_told vm; then fail "a host was admitted before its grant"; fi
  attach_volume vm
  head -c 1M /dev/urandom | tee "$scratch/data" | dd of="$(disk)" bs=1M iflag=fullblock oflag=direct
  call 201 PUT volumes/vm/snapshots/first
  dd if=/dev/zero of="$(disk)" bs=1M count=1 oflag=direct
  call 201 PUT volumes/copy '{"pool": "tank", "cloned_from": "vm@first"}' >/dev/null
  call 200 PATCH volumes/vm '{"size": "16M"}' >/dev/null
  await has_size "$(disk)" $((16 << 20))
  call 409 DELETE volumes/vm
  disconnect
  call 204 DELETE volumes/vm
  attach_volume copy
  cmp -n 1M "$scratch/data" "$(disk)"
  disconnect
  call 204 DELETE volumes/copy
  on_host pool_is_empty
  on_host stop_server
}

test_rdma_notices_no_upgrade() {
  serve
  connect rdma $host
  notices_nothing 3 on_host upgrade_amid_io
  on_host stop_server
}

test_rdma_with_crc_and_4096_byte_blocks() {
  serve --crc --block-size 4096
  connect rdma $host
  [[ $(blockdev --getss "$(disk)") == 4096 ]]
  verify "$(disk)" --size=8M --bssplit=4k/40:36k/30:1M/30 --blockalign=4k
  on_host stop_server
}

test_tcp_with_digests_and_no_flow_control() {
  serve
  connect tcp $host --hdr-digest --data-digest --disable-sqflow
  verify "$(disk)" --size=8M
  on_host stop_server
}

test_multipath_sees_one_disk_and_fails_over() {
  serve
  connect rdma $host
  connect tcp $host
  [[ $(disk | wc -l) == 1 && $(compgen -G '/sys/block/nvme*c*n1' | wc -l) == 2 ]]
  start_load
  nvme disconnect -d "$(controller)"
  flowing
  stop_load
  on_host stop_server
}

test_nvme_cli_reads_identity_logs_and_features() {
  serve
  connect tcp $host
  local uuid control
  control=/dev/$(controller)
  uuid=$("$ferry" info --json nvme+tcp://$host/$nqn | jq -r .uuid)
  [[ $(<"/sys/block/$(basename "$(disk)")/uuid") == "$uuid" ]]
  nvme id-ctrl "$control" -o json | jq -e '.mn | startswith("ferry")'
  dd if=/dev/urandom of="$(disk)" bs=1M count=2 oflag=direct status=none
  nvme smart-log "$control" -o json | jq -e '(.data_units_written | tonumber) == 5'
  nvme fw-log "$control" | grep -a frs1
  nvme error-log "$control" | grep error_count
  nvme effects-log --csi 0 "$control" | grep 'Write Zeroes'
  nvme get-feature "$control" -f 6 | grep -E 'value:(0x)?0*1$'
  blkdiscard -z -l 512K "$(disk)"
  blkdiscard -o 512K -l 1536K "$(disk)"
  cmp -n 2M "$(disk)" /dev/zero
  on_host stop_server
}

test_read_only_and_allow_bind_linux() {
  on_host serve_unprivileged --listen $host --read-only
  connect rdma $host
  [[ $(blockdev --getro "$(disk)") == 1 ]]
  ip addr add 192.0.2.9/24 dev eth0
  if nvme discover -t tcp -a $host -s 4420 -w 192.0.2.9; then fail "a stranger was admitted"; fi
  ip addr del 192.0.2.9/24 dev eth0
  on_host logged 'refused the host'
  on_host stop_server
}

test_embedded_host_copies_with_nvmet() {
  start_nvmet /dev/ram0 rdma:4420 tcp:4421
  [[ $(on_host "$checked_ferry" ls nvme+rdma://$guest) == "nvme+rdma://$guest:4420/$nqn" ]]
  for way in "nvme+rdma://$guest/$nqn" "nvme+rdma://$guest/$nqn --crc" \
    "nvme+tcp://$guest:4421/$nqn" "nvme+tcp://$guest:4421/$nqn --digests"; do
    # shellcheck disable=SC2086 # A URL and its option.
    on_host copies_both_ways "$checked_ferry" $way
    holds_sample /dev/ram0
  done
}

# The host cuts its sends into segments, so siw sees each one by itself.
test_crc_at_mtu_1500_in_both_roles() {
  ip link set eth0 mtu 1500
  on_host ip link set tap0 gso_max_segs 1
  serve --crc
  connect rdma $host
  verify "$(disk)" --size=8M
  disconnect
  on_host stop_server
  start_nvmet /dev/ram0 rdma:4420
  on_host copies_both_ways "$checked_ferry" nvme+rdma://$guest/$nqn --crc
  holds_sample /dev/ram0
  on_host ip link set tap0 gso_max_segs 65535
  ip link set eth0 mtu 9000
}

# logs_in_and_verifies iser|default [SETTING VALUE]...
logs_in_and_verifies() {
  serve
  log_in "$1" $host
  verify "$(scsi_disk)"
  scsi_rides_out restart
  log_out
  on_host stop_server
  serve "${chap_options[@]}"
  log_in "$1" $host "${chap[@]}" "${@:2}"
  verify "$(scsi_disk)" --size=4M
  on_host stop_server
}

test_iser_verifies_with_and_without_chap() { logs_in_and_verifies iser; }

test_iscsi_verifies_with_and_without_chap() {
  logs_in_and_verifies default 'node.conn[0].iscsi.HeaderDigest' CRC32C node.session.auth.chap_algs SHA256
}

log_in_as_printed() {
  start_iscsid
  eval "$(on_host printed_commands | grep -m1 'I iser')"
  await scsi_disk
}

test_the_printed_command_logs_in_with_chap() {
  serve "${chap_options[@]}"
  log_in_as_printed
  on_host stop_server
}

test_nvme_and_iser_show_one_disk() {
  serve
  connect rdma $host
  log_in_as_printed
  sg_inq -p 0x83 "$(scsi_disk)" | grep -F "[0x$(nvme id-ns "$(disk)" -o json | jq -r .nguid)]"
  head -c 3M /dev/urandom >"$LAB/sample"
  dd if="$LAB/sample" of="$(disk)" bs=1M oflag=direct status=none
  holds_sample "$(scsi_disk)"
  blkdiscard -l 1M "$(scsi_disk)"
  blkdiscard -z -o 1M -l 2M "$(scsi_disk)"
  cmp -n 3M "$(disk)" /dev/zero
  sg_persist -n -o --register --param-sark=7 "$(scsi_disk)"
  sg_persist -n -o --reserve --param-rk=7 --prout-type=1 "$(scsi_disk)"
  sg_persist -n -s "$(scsi_disk)" | grep 'iqn.2026-01.test:host,i,0x'
  if dd if=/dev/zero of="$(disk)" count=1 oflag=direct; then fail "NVMe wrote past a reservation"; fi
  on_host stop_server
}

test_embedded_initiator_copies_with_lio() {
  start_lio /dev/ram0 tcp
  on_host copies_both_ways "$checked_ferry" iscsi://$guest/$iqn/0 --digests
  holds_sample /dev/ram0
}

test_verbs_target_on_an_iwarp_device() {
  start_server "$ferry" serve --listen $guest --allow any --nqn $nqn --nvme-port 4421 \
    --nvme-verbs-port 4420 --iqn $iqn --iscsi-port 3261 --iscsi-verbs-port 3260 \
    --rtrs-port 1235 --rtrs-verbs-port 1234 mem:64M
  logged 'listening for RDMA on siw0'
  connect rdma $guest
  verify "$(disk)" --size=8M
  copies_both_ways "$ferry" iser://$guest/$iqn/0 --fabric verbs
  copies_both_ways "$ferry" rnbd://$guest/mem --fabric verbs
  stop_server
}

test_verbs_client_nudges_a_target_that_has_overlooked_it() {
  on_host serve_silently
  if "$ferry" info --fabric verbs --timeout 5 --reconnect 0 nvme+rdma://$host/$nqn; then fail "it answered"; fi
  on_host server_succeeds
}

test_rnbd_on_siw_is_rejected_for_linux_and_works_for_ferry() {
  serve
  if map disk path=ip:$host; then fail "it mapped"; fi
  on_host logged 'needs immediate data, which iWARP does not have'
  copies_both_ways "$ferry" rnbd://$host/disk --fabric verbs
  on_host stop_server
}

test_contract_on_siw() { build/asan/tests/test_fabric_contract --between verbs verbs $guest; }

test_siw_connects_although_tcp_has_the_port_that_it_first_picks() {
  local range=/proc/sys/net/ipv4/ip_local_port_range usual status=0
  start_server "$ferry" serve --listen $guest --allow any --fabric iwarp --state-dir "$scratch/state" mem:1M
  usual=$(<$range)
  echo 4420 4423 >$range
  build/asan/tests/test_fabric_contract --between verbs verbs $guest one_connection_can_follow_another || status=$?
  echo "$usual" >$range
  stop_server
  return $status
}

test_contract_from_siw_to_embedded() { build/asan/tests/test_fabric_contract --between verbs iwarp $guest; }
test_contract_from_embedded_to_siw() { build/asan/tests/test_fabric_contract --between iwarp verbs $guest; }

test_self_test_on_siw_passes_without_sdp() {
  "$ferry" doctor --self-test $guest --json | tee "$scratch/report"
  jq -e <"$scratch/report" '[.checks[-4:][] | .name + " " + .status] ==
    ["nvme-rdma ok", "iser ok", "rnbd ok", "sdp warning"]'
  jq -e <"$scratch/report" '.checks[-1].detail | contains("an iWARP device uses the ports of TCP")'
}

run_tests
