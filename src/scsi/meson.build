core_sources += files(
  'blocks.c',
  'commands.c',
  'copy.c',
  'inquiry.c',
  'mode.c',
  'nexus.c',
  'provisioning.c',
  'reports.c',
  'reserve.c',
  'task.c',
  'wire.c',
)
