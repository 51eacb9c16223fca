core_sources += files(
  'availability.c',
  'backends/file_io.c',
  'backends/file_map.c',
  'backends/file_open.c',
  'backends/memory.c',
  'emulated.c',
  'fingerprint.c',
  'gather.c',
  'health.c',
  'identity.c',
  'nexus.c',
  'order.c',
  'pi.c',
  'pi_store.c',
  'protection.c',
  'record.c',
  'reservations.c',
  'store.c',
  'usage.c',
  'volume.c',
)

# Only the headers: the library is loaded when it is first needed.
with_ceph = meson.get_compiler('c').has_header('rbd/librbd.h')
foreach name : with_ceph ? ['backend', 'client', 'gateway', 'library', 'state'] : ['absent']
  core_sources += files('backends/rbd' / name + '.c')
endforeach
