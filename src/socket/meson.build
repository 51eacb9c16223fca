core_sources += files(
  'descriptors.c',
  'engine.c',
  'listener.c',
  'remote.c',
  'shared.c',
  'stream.c',
  'wait.c',
)
