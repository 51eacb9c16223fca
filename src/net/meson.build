core_sources += files(
  'address.c',
  'changes.c',
  'local.c',
  'port.c',
  'stream.c',
  'tls.c',
  'url.c',
)
