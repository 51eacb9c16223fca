core_sources += files(
  'initiator.c',
  'requests.c',
  'session.c',
  'staging.c',
)
