# Everything but the commands. The program and the tests link it whole; the library exports little.
core_sources = []
subdir('auth')
subdir('backup')
subdir('base')
subdir('bypass')
subdir('export')
subdir('fabric')
subdir('import')
subdir('initiator')
subdir('iscsi')
subdir('lib')
subdir('nbd')
subdir('net')
subdir('nvme')
subdir('rnbd')
subdir('rtrs')
subdir('scsi')
subdir('sdp')
subdir('server')
subdir('socket')
subdir('target')
subdir('volume')

cli_sources = files(
  'cli/adopt.c',
  'cli/api_client.c',
  'cli/backup.c',
  'cli/backup_transfer.c',
  'cli/backups.c',
  'cli/bench.c',
  'cli/check.c',
  'cli/checks_rdma.c',
  'cli/checks_service.c',
  'cli/checks_url.c',
  'cli/child.c',
  'cli/command.c',
  'cli/consistency.c',
  'cli/copy.c',
  'cli/ctl.c',
  'cli/ctl_move.c',
  'cli/ctl_output.c',
  'cli/ctl_remote.c',
  'cli/doctor.c',
  'cli/endpoint.c',
  'cli/fingerprints.c',
  'cli/histogram.c',
  'cli/import.c',
  'cli/info.c',
  'cli/local_snapshot.c',
  'cli/local_volume.c',
  'cli/ls.c',
  'cli/main.c',
  'cli/nbd_reader.c',
  'cli/progress.c',
  'cli/replacement.c',
  'cli/restore.c',
  'cli/run.c',
  'cli/self_test.c',
  'cli/self_test_traffic.c',
  'cli/serve.c',
  'cli/serving.c',
  'cli/top.c',
)

preload_sources = files(
  'preload/connect.c',
  'preload/epoll.c',
  'preload/epoll_control.c',
  'preload/epoll_wait.c',
  'preload/exports.c',
  'preload/files.c',
  'preload/handover.c',
  'preload/options.c',
  'preload/poll.c',
  'preload/stand_in.c',
  'preload/stdio.c',
  'preload/transfer.c',
)

core_includes = include_directories('.', '../include')
core = static_library(
  'ferry-core',
  core_sources,
  c_args: fuzz_args,
  include_directories: core_includes,
  dependencies: libraries,
)
core_dep = declare_dependency(
  link_with: core,
  include_directories: core_includes,
  dependencies: libraries,
)
