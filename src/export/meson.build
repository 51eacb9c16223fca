core_sources += files(
  'catalog.c',
  'handover.c',
  'reach.c',
  'view.c',
  'walk.c',
)
