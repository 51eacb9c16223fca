# shellcheck shell=bash
# The part of the adapter profiles' matrix that `make test` has time for.
# shellcheck source=tests/lab/adapter/lib.sh
source tests/lab/adapter/lib.sh

test_linux_host_verifies_under_bnxt_re() {
  use_profile bnxt_re
  layer_holds_its_limits
  serve_adapted -- --srq 64
  connect rdma $guest
  verify "$(disk)" --size=1M
  stop_server
  noted accepting
}

test_own_client_copies_under_every_profile() {
  local name sample_bytes=300032
  for name in $("$adapter_check" | sort -k2 | cut -d' ' -f1); do
    use_profile "$name"
    serve_adapted -- --size 1M
    client_copies nvme+rdma://$guest/$nqn "$scratch/disk.img"
    stop_server
  done
}

run_tests
