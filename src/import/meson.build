core_sources += files(
  'check.c',
  'import.c',
  'lio.c',
  'nvmet.c',
  'tgt.c',
  'tgt_syntax.c',
)
