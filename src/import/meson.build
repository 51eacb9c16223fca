core_sources += files(
  'import.c',
  'lio.c',
  'nvmet.c',
  'tgt.c',
)
