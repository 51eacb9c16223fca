project(
  'ferry',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0',
  default_options: [
    'c_std=gnu11',
    'buildtype=debugoptimized',
    'warning_level=2',
    'b_ndebug=false',
  ],
)

# The preload and the other modules are found from the program, so an installation can be moved.
modules_dir = get_option('libdir') / 'ferry'
from_bin = run_command(
  'realpath',
  '-ms',
  '--relative-to=' + get_option('prefix') / get_option('bindir'),
  get_option('prefix') / modules_dir,
  check: true,
).stdout().strip()

add_project_arguments(
  '-DFERRY_MODULES_FROM_BIN="@0@"'.format(from_bin),
  '-D_GNU_SOURCE',
  '-D_FILE_OFFSET_BITS=64',
  '-DFERRY_VERSION="@0@"'.format(meson.project_version()),
  '-fno-semantic-interposition',
  '-Wmissing-prototypes',
  '-Wshadow',
  '-Wvla',
  # A callback has the parameters that its table gives it, whether it needs them or not.
  '-Wno-unused-parameter',
  language: 'c',
)
fuzz_args = get_option('fuzzers') ? ['-fsanitize=fuzzer-no-link'] : []

libraries = [
  dependency('threads'),
  dependency('jansson'),
  dependency('openssl'),
  dependency('libibverbs'),
  dependency('librdmacm'),
  dependency('libisal'),
  dependency('liburing'),
  dependency('uuid'),
  dependency('libmicrohttpd'),
  dependency('gnutls'),
  # Only the headers: the commands that need these load them.
  dependency('libcurl').partial_dependency(compile_args: true),
  dependency('libnbd', version: '>=1.12').partial_dependency(compile_args: true),
  dependency('libsystemd'),
  dependency('libutf8proc'),
  dependency('yaml-0.1'),
]

subdir('src')

ferry = executable('ferry', cli_sources, dependencies: core_dep, install: true)

version_script = files('src/lib/libferry.map')
libferry = shared_library(
  'ferry',
  objects: core.extract_objects(public_sources),
  link_with: core,
  dependencies: libraries,
  # Worker threads outlive the last disk by a moment, so the code has to stay mapped.
  link_args: [
    '-Wl,--version-script=' + meson.current_source_dir() / 'src/lib/libferry.map',
    '-Wl,-z,nodelete',
  ],
  link_depends: version_script,
  version: meson.project_version(),
  install: true,
)
wraps = []
foreach line : import('fs').read('src/preload/calls.h').split('\n')
  if line.startswith('CALL(')
    wraps += '-Wl,--wrap=' + line.split(',')[1].strip()
  endif
endforeach
shared_module(
  'ferry-preload',
  preload_sources,
  # See export_vfork() for the optimization.
  c_args: ['-U_FORTIFY_SOURCE', '-O2', '-foptimize-sibling-calls'],
  dependencies: core_dep,
  gnu_symbol_visibility: 'hidden',
  link_args: wraps + ['-Wl,--exclude-libs,ALL', '-Wl,-z,nodelete'],
  install: true,
  install_dir: modules_dir,
)

install_headers('include/ferry/ferry.h', 'include/ferry/socket.h', subdir: 'ferry')
import('pkgconfig').generate(
  name: 'libferry',
  description: 'Asynchronous block I/O on remote disks, over RDMA and TCP',
  libraries: ['-L${libdir}', '-lferry'],
)

subdir('bench')
subdir('dist')
subdir('man')

if get_option('tests')
  subdir('tests')
endif
