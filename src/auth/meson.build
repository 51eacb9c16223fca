core_sources += files(
  'access.c',
  'access_index.c',
  'chap.c',
  'credentials.c',
  'dhchap.c',
  'dhchap_handover.c',
  'keys.c',
  'visibility.c',
)
