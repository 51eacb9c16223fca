core_sources += files(
  'client.c',
  'handover.c',
  'server.c',
)
