core_sources += files(
  'client/calls.c',
  'client/client.c',
  'client/path.c',
  'server/handover.c',
  'server/path.c',
  'server/requests.c',
  'server/server.c',
  'signal.c',
)
