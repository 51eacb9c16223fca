core_sources += files(
  'extent_map.c',
  'initiator.c',
  'requests.c',
  'routes.c',
  'session.c',
  'staging.c',
)
