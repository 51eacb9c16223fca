core_sources += files(
  'availability.c',
  'backend.c',
  'backends/file_calls.c',
  'backends/file_io.c',
  'backends/file_map.c',
  'backends/file_open.c',
  'backends/file_watch.c',
  'backends/mapping.c',
  'backends/memory.c',
  'backends/write_merging.c',
  'change.c',
  'device.c',
  'emulated.c',
  'fingerprint.c',
  'health.c',
  'identity.c',
  'layers/ordering.c',
  'layers/protection.c',
  'layers/quiesce.c',
  'layers/reservations.c',
  'layers/throttle.c',
  'layers/update.c',
  'nexus.c',
  'pi.c',
  'pi_store.c',
  'range_lock.c',
  'record.c',
  'reservation_state.c',
  'reservations.c',
  'sources/file.c',
  'sources/memory.c',
  'restore.c',
  'store.c',
  'submit.c',
  'undo.c',
  'usage.c',
  'volume.c',
  'watcher.c',
)

# Only the headers: the library is loaded when it is first needed.
if meson.get_compiler('c').has_header('rbd/librbd.h')
  core_sources += files(
    'backends/rbd/backend.c',
    'backends/rbd/client.c',
    'backends/rbd/library.c',
    'sources/ceph/gateway.c',
    'sources/ceph/source.c',
    'sources/ceph/state.c',
  )
else
  core_sources += files('sources/ceph/absent.c')
endif
