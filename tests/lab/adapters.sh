# shellcheck shell=bash
# Every protocol under the adapter profile that LAB_ARGUMENT names; see docs/adapters.md.
# shellcheck source=tests/lab/adapter/lib.sh
source tests/lab/adapter/lib.sh
use_profile "$LAB_ARGUMENT" || exit

urls=("nvme+rdma://$guest/$nqn" "iser://$guest/$iqn/0" "rnbd://$guest/disk")
# The layer notes opcodes by number.
bind_window=8 send_with_invalidate=9

# noted_only_under NOTE PROFILE...
noted_only_under() {
  if profile_is "${@:2}"; then noted "$1" || fail "it never $1"; else ! noted "$1" || fail "it $1"; fi
}

clients_copy() {
  local url
  for url in "${urls[@]}"; do client_copies "$url" "$scratch/disk.img"; done
}

# Linux's RNBD needs immediate data, which iWARP does not have.
linux_hosts_verify() {
  connect rdma $guest
  verify "$(disk)" --size=2M
  disconnect
  log_in iser $guest
  verify "$(scsi_disk)" --size=2M
  log_out
  [[ $carrier == rxe ]] || return 0
  map disk
  verify /dev/rnbd0 --size=2M
  unmap
}

test_the_layer_holds_its_limits() { layer_holds_its_limits; }

test_own_clients_copy_and_use_windows_where_they_work() {
  serve_adapted -- --size 2M
  clients_copy
  stop_server
  noted accepting
  noted_only_under "posted opcode $bind_window" mlx5 irdma-roce
}

test_linux_hosts_verify_and_get_invalidation_where_it_works() {
  serve_adapted --
  linux_hosts_verify
  stop_server
  noted_only_under "posted opcode $send_with_invalidate" mlx5 irdma-{roce,roce-44,iwarp} cxgb4 qedr hfi1
}

test_clients_copy_with_linux_targets() {
  start_nvmet /dev/ram0 rdma:4420
  client_copies "${urls[0]}" /dev/ram0
  stop_nvmet
  [[ $carrier == rxe ]] || return 0 # LIO's portal takes the TCP port that siw would need.
  start_lio /dev/ram0
  client_copies "${urls[1]}" /dev/ram0
  stop_lio
  modprobe rnbd-server
  client_copies rnbd://$guest/dev/ram0 /dev/ram0
}

test_shared_receives_serve_all_and_outlast_resets() {
  serve_adapted -- --size 4M --srq 64
  clients_copy
  linux_hosts_verify
  connect rdma $guest
  start_load
  nvme reset "/dev/$(controller)"
  flowing
  stop_load
  stop_server
  noted_only_under 'made a shared receive queue' mlx5 bnxt_re{,-44} qedr hfi1
}

test_8_mib_of_locked_memory_serve_all() {
  # shellcheck disable=SC2046 # A command's words.
  serve_adapted $(limited 8192) -- --size 2M
  clients_copy
  linux_hosts_verify
  stop_server
}

# It is ferry's own count that has to refuse a host, before the kernel refuses a queue.
test_locked_memory_is_counted_as_the_provider_does() {
  local limit_kib=2048
  # cxgb4 pins no queues, so that many would fit that siw, which carries it, would refuse one.
  if profile_is cxgb4; then limit_kib=512; fi
  # shellcheck disable=SC2046
  serve_adapted $(limited $limit_kib) -- --size 2M
  connect rdma $guest
  for _ in {1..40}; do connect_again rdma $guest || break; done
  after_test
  logged "it needs a locked-memory limit of [0-9]* KiB, and the limit is $limit_kib KiB"
  verify "$(disk)" --size=2M
  stop_server
}

# SDP does not use an iWARP device, which would send its request to the program's own TCP port.
test_sdp_carries_streams() {
  add_distant_device "$carrier"
  local name
  for name in vectors_messages_and_peeking half_close_then_sigpipe 'checksum 4'; do
    # shellcheck disable=SC2086 # A name, and its argument.
    adapted scene $name || fail "$name: $(cat "$scratch/paths")"
    if [[ $carrier == rxe ]]; then took verbs; else took tcp; fi
  done
  [[ $carrier == rxe ]] || return 0
  noted connecting
  noted accepting
}

run_tests
