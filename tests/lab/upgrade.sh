# shellcheck shell=bash
# Linux's hosts verify their I/O while the server is upgraded again and again. On TCP and siw the
# server runs outside the guest, and on rxe inside. LAB_ARGUMENT is the number of upgrades.
# shellcheck source=tests/lab/lib.sh
source tests/lab/lib.sh

upgrades=${LAB_ARGUMENT:-100}

# stays_connected CONNECT...
stays_connected() {
  on_host serve_unprivileged --listen $host "${options[@]}"
  "$@"
  notices_nothing "$upgrades" on_host upgrade_amid_io
  on_host stop_server
}

test_nvme_tcp_notices_nothing() { stays_connected connect tcp $host --hdr-digest --data-digest; }
test_iscsi_notices_nothing() { stays_connected log_in default $host 'node.conn[0].iscsi.HeaderDigest' CRC32C; }
test_nvme_on_siw_notices_nothing() { options=(--crc) && stays_connected connect rdma $host; }
test_iser_on_siw_notices_nothing() { stays_connected log_in iser $host; }

test_a_host_of_two_gateways_sees_no_failover() {
  on_host start_ceph
  on_host start_gateway a $host
  on_host start_gateway b $second_host
  connect rdma $host
  connect tcp $second_host
  notices_nothing $((upgrades / 10 + 1)) upgrade_both_gateways
  on_host is_standby b
  (($(device_ios "$(nvme_path $second_host)") == 0))
}

upgrade_both_gateways() {
  for _ in $(seq "$1"); do
    on_host on_gateway b upgrade >/dev/null
    on_host on_gateway a upgrade_amid_io 1
  done
}

serve_on_rxe() {
  add_second_device
  serve "$ferry" -- --listen $second
}

# reconnects PROTOCOL CONNECT...: Linux waits a second or two each time, so there are fewer upgrades.
reconnects() {
  serve_on_rxe
  "${@:2}"
  start_load
  dmesg -C
  for _ in $(seq $((upgrades / 5 + 1))); do
    upgrade | jq -e --arg protocol "$1" '.reconnecting | map(.protocol) | unique == [$protocol]'
    await has_session "$1"
    flowing
  done
  stop_load
  if dmesg | grep -E 'I/O error|Failed reconnect|Connect rejected'; then fail "Linux met an error"; fi
  stop_server
}

has_session() { ctl sessions | grep -q "$1"; }

test_nvme_on_rxe_reconnects_without_an_error() { reconnects nvme-rdma connect rdma $second; }
test_iser_on_rxe_reconnects_without_an_error() { reconnects iser log_in iser $second; }

test_discovery_is_the_same_after_an_upgrade_on_rxe() {
  serve_on_rxe
  nvme discover -t rdma -a $second -s 8009 -o json >"$scratch/before"
  upgrade
  nvme discover -t rdma -a $second -s 8009 -o json | diff "$scratch/before" -
  stop_server
}

test_a_failed_upgrade_leaves_hosts_on_rxe_connected() {
  serve_on_rxe
  connect rdma $second
  start_load
  dmesg -C
  if ctl upgrade --program /bin/false; then fail "it was upgraded"; fi
  flowing
  stop_load
  hosts_logged_nothing
  reconnect rdma $second
  stop_server
}

test_rnbd_on_rxe_keeps_the_upgrade_from_starting() {
  serve_on_rxe
  map disk path=ip:$second
  start_load
  if upgrade 2>"$scratch/refusal"; then fail "it was upgraded"; fi
  grep "RNBD.*$second" "$scratch/refusal"
  flowing
  stop_load
  unmap
  await upgrade
  map disk path=ip:$second
  verify /dev/rnbd0 --size=2M
  stop_server
}

run_tests
