executable('ceiling', 'ceiling.c', build_by_default: false)
executable('streams', 'streams.c', build_by_default: false)
