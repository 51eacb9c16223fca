# shellcheck shell=bash
# Completion for bash, and through bashcompinit for zsh. The words come from the program's own help.

_ferry_words() {
  local program=${COMP_WORDS[0]} command=${COMP_WORDS[1]}
  if ((COMP_CWORD == 1)); then
    "$program" --help | sed -n '/^Commands:/,/^$/s/^  \([a-z]*\).*/\1/p'
  elif [[ ${COMP_WORDS[COMP_CWORD]} == -* ]]; then
    "$program" "$command" --help | sed -n 's/^  \(--[a-z0-9-]*\).*/\1/p'
  elif [[ ${COMP_WORDS[COMP_CWORD - 1]} == --* ]]; then
    "$program" "$command" --help | sed -n "s/^  ${COMP_WORDS[COMP_CWORD - 1]} \([a-z0-9]*|[^ ]*\).*/\1/p" | tr '|' ' '
  elif [[ $command == ctl && $COMP_CWORD == 2 ]]; then
    "$program" ctl --help | sed -n '/^Options:/q; s/^  \([a-z-]*\).*/\1/p'
  elif [[ $command == ctl && $COMP_CWORD == 3 && ${COMP_WORDS[2]} =~ ^(remove|resize|grant|revoke|path|.*move|snapshots?|.*reservations)$ ]]; then
    "$program" ctl list | sed '1d; s/ .*//'
  elif [[ $command == ctl && $COMP_CWORD == 3 && ${COMP_WORDS[2]} =~ ^(remove-snapshot|rollback|clone)$ ]]; then
    "$program" ctl snapshots | sed '1d; s/ .*//'
  fi 2>/dev/null
}

_ferry() {
  # shellcheck disable=SC2207 # The words have no spaces, and zsh has no mapfile.
  COMPREPLY=($(compgen -W "$(_ferry_words)" -- "${COMP_WORDS[COMP_CWORD]}"))
}

complete -o default -F _ferry ferry
