places = {
  'bindir': get_option('prefix') / get_option('bindir'),
  'datadir': get_option('prefix') / get_option('datadir'),
}
configure_file(
  input: 'ferry.service.in',
  output: 'ferry.service',
  configuration: places,
  install_dir: get_option('unitdir'),
)
configure_file(
  input: 'completion.zsh.in',
  output: '_ferry',
  configuration: places,
  install_dir: get_option('datadir') / 'zsh/vendor-completions',
)
install_data('ferry.sysusers', rename: 'ferry.conf', install_dir: 'lib/sysusers.d')
install_data('ferry.yaml', install_dir: get_option('datadir') / 'doc/ferry/examples')
install_data(
  'completion.sh',
  rename: 'ferry',
  install_dir: get_option('datadir') / 'bash-completion/completions',
)
