core_sources += files(
  'access.c',
  'chap.c',
  'credentials.c',
  'dhchap.c',
  'keys.c',
)
