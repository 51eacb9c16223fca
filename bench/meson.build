executable('ceiling', 'ceiling.c', build_by_default: false)
