core_sources += files(
  'client.c',
  'server.c',
)
