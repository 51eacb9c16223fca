core_sources += files(
  'catalog.c',
  'reach.c',
  'view.c',
  'walk.c',
)
