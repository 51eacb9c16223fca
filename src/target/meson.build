core_sources += files(
  'connection.c',
  'portal.c',
  'target.c',
)
