core_sources += files(
  'address.c',
  'advertised.c',
  'changes.c',
  'local.c',
  'port.c',
  'socket_options.c',
  'stream.c',
  'stream_handover.c',
  'tls.c',
  'url.c',
)
