# shellcheck shell=bash
# Installs the plug-in as on a node, and runs attach.t or the suite that is named. The first runs
# in the guest, the other in new namespaces. $LAB_ARGUMENT has the folders of Proxmox's modules.
set -euo pipefail
suite=${1:-attach}

if [[ $suite == attach ]]; then
  [[ ${LAB:-} == /lab ]] || { echo "node.sh: this would overwrite /etc; use run" >&2 && exit 2; }
  /lib/systemd/systemd-udevd --daemon
else
  [[ -n ${2:-} ]] || exec unshare --mount --net bash "$0" "$suite" unshared
  # As in the guest, what is written stays in memory.
  mount -t tmpfs tmpfs /run
  for folder in /etc /usr/share/perl5; do
    mkdir -p "/run/layers$folder"/{upper,work}
    mount -t overlay overlay "$folder" \
      -o "lowerdir=$folder,upperdir=/run/layers$folder/upper,workdir=/run/layers$folder/work"
  done
  ip link set lo up
fi
install -D -m 644 -t /usr/share/perl5/PVE/Storage/Custom contrib/proxmox/FerryPlugin.pm
mkdir -p /etc/pve /etc/nvme /run/lock /run/ferry-test
# pvedaemon runs in taint mode.
perl -T -I"${LAB_ARGUMENT%%:*}" -I"${LAB_ARGUMENT#*:}" -I"$PWD/tests/proxmox" \
  "tests/proxmox/$suite.t" || { grep '^ferry: ' /run/ferry-test/log | tail -n 30 && exit 1; }
