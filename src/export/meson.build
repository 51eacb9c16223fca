core_sources += files(
  'catalog.c',
  'view.c',
  'walk.c',
)
