core_sources += files(
  'connection.c',
  'handover.c',
  'portal.c',
  'target.c',
)
