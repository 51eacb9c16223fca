cmocka = dependency('cmocka')
support = static_library('support', 'unit/support.c', dependencies: [core_dep, cmocka])

foreach name : [
  'adapters',
  'cache_gauge',
  'fabric_contract',
  'file_backend',
  'group_commit',
  'lifecycle',
  'listeners',
  'loop',
  'loop_thread',
  'memory_backend',
  'range_lock',
  'sdp_keepalive',
  'stack',
  'text',
  'visibility',
  'volume_changes',
  'wait',
  'write_merging',
]
  executable(
    'test_' + name,
    'unit/test_' + name + '.c',
    name == 'text' ? '../src/cli/histogram.c' : [],
    link_with: support,
    dependencies: [core_dep, cmocka],
  )
endforeach

# The calls that the linker sends to interop/faulty_state.c.
state_calls = [
  'fsync',
  'link',
  'mkdir',
  'mkdirat',
  'mkostemp64',
  'openat64',
  'rename',
  'renameat',
  'rmdir',
  'symlink',
  'unlink',
  'unlinkat',
]
executable(
  'faulty_ferry',
  'interop/faulty_state.c',
  'interop/faulty_sys.c',
  link_args: '-Wl,--wrap=' + ',--wrap='.join(state_calls),
  objects: ferry.extract_all_objects(recursive: false),
  dependencies: core_dep,
)

foreach source : ['interop/library_contract', '../examples/first_block', '../examples/echo']
  executable(
    source.split('/')[-1],
    source + '.c',
    include_directories: '../include',
    link_with: libferry,
  )
endforeach

executable('socket_end', 'interop/socket_end.c')
executable('uring_echo', 'interop/uring_echo.c', dependencies: libraries)

shared_module('verbs_shim', 'lab/verbs_shim.c', name_prefix: '', dependencies: libraries)

adapter_profiles = files('lab/adapter/profiles.c')
shared_module(
  'adapter',
  files('lab/adapter/layer.c', 'lab/adapter/queues.c', 'lab/adapter/work.c'),
  adapter_profiles,
  name_prefix: '',
  dependencies: libraries,
)
executable('adapter_check', 'lab/adapter/check.c', adapter_profiles, dependencies: [libraries, cmocka])

network = static_library('network', 'sim/network.c', dependencies: core_dep)

# The simulator's files, and the calls that the linker sends to each; see WRAP() in sim/sim.h.
sim_parts = {
  'cache': [],
  'delay': [],
  'disk': ['fstatvfs64', 'fsync', 'ftruncate64', 'futimens', 'ioctl'],
  'fence': [],
  'folders': [
    'link',
    'linkat',
    'mkdir',
    'mkdirat',
    'mkostemp64',
    'open64',
    'openat64',
    'rename',
    'renameat',
    'rmdir',
    'symlink',
    'unlink',
    'unlinkat',
  ],
  'hosts': [],
  'limits': [],
  'links': [],
  'main': [],
  'model': [],
  'moves': ['copier_flush', 'move_begin', 'move_end', 'transfer_start', 'volume_replace_backend'],
  'operator': ['control_close', 'control_open', 'control_release', 'volume_close', 'volume_open'],
  'pause': [],
  'planted': [
    'file_backend_close',
    'file_sync',
    'nexus_leave',
    'nvme_controller_create',
    'quiesce_is_paused',
    'quiesce_set',
    'range_lock_take',
    'store_save',
    'throttle_drop_aborted',
    'volume_denied',
    'volume_set_limits',
    'volume_submit',
  ],
  'planted_snapshots': [
    'changes_merge',
    'changes_run_intents',
    'copies_run',
    'file_replace',
    'file_settle',
    'file_stamp_take',
    'history_detach',
    'seal_spoil',
    'segment_commit',
    'segment_is_hole',
  ],
  'probe': ['ordering_layer_create', 'volume_create_view'],
  'reset': [],
  'scheduler': ['inline_job_allowed', 'inline_job_run', 'loop_thread_start', 'loop_thread_stop'],
  'snapshots': ['volumes_pause'],
  'streams': [],
  'workers': [
    'pthread_cond_wait',
    'pthread_mutex_lock',
    'pthread_rwlock_rdlock',
    'pthread_rwlock_wrlock',
    'sem_wait',
    'usleep',
  ],
}
sim_sources = []
sim_link_args = []
foreach name, calls : sim_parts
  sim_sources += 'sim' / name + '.c'
  foreach call : calls
    sim_link_args += '-Wl,--wrap=' + call
  endforeach
endforeach
executable('sim', sim_sources, link_args: sim_link_args, link_with: network, dependencies: core_dep)

if get_option('fuzzers')
  fuzz = static_library(
    'fuzz',
    files('fuzz/fuzz.c', 'fuzz/rig.c'),
    link_with: network,
    dependencies: core_dep,
  )
  fuzz_wraps = {'backup': ['-Wl,--wrap=checksum_of,--wrap=crc32_iscsi']}
  foreach name : [
    'api',
    'backup',
    'commands',
    'config',
    'dhchap',
    'handover',
    'keys',
    'nbd',
    'record',
    'scsi',
    'sdp',
    'state',
    'text',
    'wire',
  ]
    executable(
      'fuzz_' + name,
      'fuzz/fuzz_' + name + '.c',
      c_args: fuzz_args,
      link_args: ['-fsanitize=fuzzer'] + fuzz_wraps.get(name, []),
      link_with: fuzz,
      dependencies: core_dep,
    )
  endforeach
endif
