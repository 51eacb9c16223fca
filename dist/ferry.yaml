# See ferry.yaml(5). After a change: ferry ctl apply /etc/ferry/ferry.yaml
listen: localhost
# allow: [192.0.2.0/24]
# metrics: 127.0.0.1:9420
# pools: [{name: tank, path: /srv/ferry/tank}]
# api: {listen: 127.0.0.1:8443, token-file: /etc/ferry/tokens}

# To list volumes, remove the brackets.
volumes: []
# - name: vm
#   source: /dev/zvol/tank/vm
