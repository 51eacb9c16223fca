core_sources += files(
  'conn.c',
  'receive.c',
  'transmit.c',
  'zero_copy.c',
)
