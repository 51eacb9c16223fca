public_sources = files('disk.c', 'property.c', 'socket.c')
core_sources += public_sources + files('options.c')
