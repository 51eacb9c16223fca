cmocka = dependency('cmocka')
support = static_library('support', 'unit/support.c', dependencies: [core_dep, cmocka])

foreach name : [
  'fabric_contract',
  'file_backend',
  'lifecycle',
  'loop',
  'loop_thread',
  'range_lock',
  'stack',
  'text',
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

executable(
  'faulty_ferry',
  'interop/faulty_sys.c',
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

shared_module('verbs_shim', 'lab/verbs_shim.c', name_prefix: '', dependencies: libraries)

rig = static_library('rig', 'sim/network.c', 'sim/rig.c', dependencies: core_dep)
planted = []
foreach call : ['nvme_controller_create', 'file_sync', 'range_lock_take', 'store_save', 'volume_denied', 'volume_submit']
  planted += '-Wl,--wrap=' + call
endforeach
executable(
  'sim',
  files('sim/disk.c', 'sim/fence.c', 'sim/main.c', 'sim/model.c', 'sim/planted.c', 'sim/streams.c'),
  link_args: planted,
  link_with: rig,
  dependencies: core_dep,
)
if get_option('fuzzers')
  fuzz = static_library('fuzz', 'fuzz/fuzz.c', link_with: rig, dependencies: core_dep)
  foreach name : ['commands', 'config', 'dhchap', 'keys', 'record', 'scsi', 'sdp', 'text', 'wire']
    executable(
      'fuzz_' + name,
      'fuzz/fuzz_' + name + '.c',
      c_args: fuzz_args,
      link_args: '-fsanitize=fuzzer',
      link_with: fuzz,
      dependencies: core_dep,
    )
  endforeach
endif
