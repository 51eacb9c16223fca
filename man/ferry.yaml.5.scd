ferry.yaml(5)

# NAME

ferry.yaml - the configuration file of ferry serve

# EXAMPLE

```
listen: [192.0.2.1, 198.51.100.1]
allow: [192.0.2.0/24, 198.51.100.0/24]
metrics: 127.0.0.1:9420

subsystems:
  - nqn: nqn.2026-01.com.example:cluster
    allow:
      - host: nqn.2026-01.com.example:node1
        dhchap-key-file: secrets/node1

volumes:
  - name: scratch
    source: /srv/scratch.img
    size: 100G
    iops-limit: 20000
  - source: /dev/zvol/tank/vm1
    subsystem: nqn.2026-01.com.example:cluster
```

# DESCRIPTION

*ferry serve --config* _FILE_ reads it at the start, on SIGHUP and on *ferry ctl reload*. *ferry ctl
apply* _FILE_ gives one to a running server. All of it is checked before anything
changes, and then only what differs does. A mistake is refused with its line.

Keys have the names and meanings of the options in *ferry*(1). Options on the
command line count after the file. Paths are relative to the file's folder. A
list of one can be written as that one. Aliases may stand for up to 16 MiB of
text; merge keys (*<<*) are not supported. For no volumes, write *volumes: []*.
*ferry check* checks a file without a server.

# THE SERVER

These can change while it runs:

*listen*
	A list of addresses, in any order. Each keeps its port number, its registrations
	and its path states. Hosts that are connected to an address stay when it is
	taken out.

*allow*, and the secrets
	Who may use the volumes that have no list of their own. See *HOSTS*.

*volumes*, *subsystems*, *targets*, *pools*
	See below.

*mdns*
	With *true*, NVMe/TCP's discovery is announced through Avahi.

These need *ferry ctl upgrade*, which keeps hosts connected, or a restart:
*protocols*, *fabric*, *crc*, *srq*, *tos*, *advertise*, *nvme-port*,
*discovery-port*, *nvme-verbs-port*, *iscsi-port*, *iscsi-verbs-port*,
*rtrs-port*, *rtrs-verbs-port*, *rtrs-depth*, *threads*, *max-connections*, *metrics*,
and the API's *listen* and whether it has TLS. Only a restart changes *gateway* and *state-dir*.

# VOLUMES

*source*, *name*
	Only the source is needed. A name has at most 64 bytes. A new name for the
	same source renames the volume, and only RNBD hosts notice; but a *mem:* or *null:*
	volume is known by its name alone. The file cannot give an added volume's name to another source.

	Another writable disk does not take over the volume's *nqn*, *iqn* or number, since a host
	that reconnects would write to it; nor does another device at the same path take
	over its hosts. An apply is refused, and at a start the volume waits. Give
	*adopt-identity* once: the old UUID for a copy of that disk, and otherwise the
	one that the message names.

*size*
	Creates a missing file, and grows a smaller volume. At a start, a file that
	was served before and is missing now is not made anew: its volume waits, as
	one on an absent device does, and is served once it is back. Nor is a file
	made for a name that has had another source.

*format*
	Only *raw*: the source is served byte for byte even if it begins like a qcow2,
	VMDK or VHDX image. Without it, such a source is refused unless it has been
	served before.

*iops-limit*, *bandwidth-limit*
	For all of the volume's hosts together.

*label*
	A list of _KEY_=_VALUE_.

*nqn*, *iqn*
	Names for a subsystem and a target of its own.

*subsystem*, *target*, *nsid*, *lun*
	A subsystem or a target that it shares, and its number there. Without a
	number it gets the lowest that no other disk has had, and keeps it when the
	file is reordered or the volume renamed. A freed number is used again only
	when no other is left, the oldest first. If the file declares any subsystem, or any target, a
	volume can name only one that it declares.

	A file carries its number with it, in case the state directory is lost. A
	device cannot. So a server that starts with no state refuses devices that hold
	data and share a subsystem or a target, unless they have numbers here.

*allow*, and the secrets
	In place of the server's, for what the volume does not share.

*visible-to*
	The NQNs and IQNs of the only hosts that see the volume; they still have to be
	allowed. An entry can be a mapping of *host*, *read-only* and, for an IQN, the
	*lun* that this host sees. RNBD does not offer such a volume.

*removable*
	With *true*, iSER and iSCSI hosts can eject and load the disk. A change holds at
	once, and turning it off loads the disk.

*write-cache*
	*on*, the default, or *off*, with which every change is durable before it
	completes. Hosts are told, and then send no flushes. Once it is on again, a
	SCSI or RNBD host's changes stay durable until that host sends a flush.

*read-only*, *write-cache*, *block-size*, *protection*, *adopt-identity*
	A change to one of these, to the source or to the identity closes the volume
	and opens it again. Its hosts lose it meanwhile. That would empty a *mem:* volume,
	as would a new name, so both are refused once it has been written to. A disk
	keeps its *block-size* for as long as it keeps its identity.

*uuid*, *nguid*, *eui64*, *naa*, *serial*, *vendor*, *product*
	The identity that hosts know from another target. *ferry import* fills them
	in. *nguid* can be *none*.

# SUBSYSTEMS AND TARGETS

A shared one needs an entry only for a list of its own, or to set *serial* and
*model*, which only a subsystem has. An entry has *nqn* or *iqn*, and can have
*allow* and the secrets. A subsystem that is declared may have a name that is no NQN.

A LUN is from 0 to 16383. A target's *lun-addressing* is *flat*, the default, or
*peripheral*: Linux shows LUN 300 as 16684 or as 300.

A volume in a subsystem or a target that has its own list is offered over another
protocol only under a list as well: that of the other subsystem or target, or the
volume's own *allow*. The log says which protocols are closed.

# POOLS AND THE API

```
pools:
  - {name: tank, path: /srv/ferry/tank, quota: 4T}
  - {name: shared, path: "rbd:vms:id=ferry"}
api:
  listen: 192.0.2.1:8443
  cert-file: api/cert.pem
  key-file: api/key.pem
  token-file: api/tokens
```

A pool is where *ferry ctl create* and the API make volumes. Those are not listed in the file.

*name*, *path*
	The path is a folder that exists, or *rbd:*_POOL_[*/*_NAMESPACE_][*:*_KEY_*=*_VALUE_]...
	A volume stays served if its pool is taken out, but leaves the API's reach.

*quota*
	The most that its volumes' sizes may add up to.

The API is off unless *api* is given. See docs/api.md.

*listen*
	One _ADDR_:_PORT_.

*cert-file*, *key-file*
	In PEM, the key without a password. They can be left out only on loopback.

*token-file*
	Each line is _TOKEN_ [*read-only*] [*name=*_NAME_]. Beyond loopback, a token has at
	least 16 characters.

# HOSTS

Each entry of *allow* is a value of *--allow*, or a mapping of that as *host* with
secrets. An empty list admits nobody. A host that a new list does not admit is
disconnected. A network with host bits set, such as 192.0.2.5/24, is refused.

The secrets are *chap-user*, *chap-secret-file*, *mutual-chap-user*,
*mutual-chap-secret-file*, *dhchap-key-file*, *mutual-dhchap-key-file* and
*tls-key-file*. For each of CHAP, DH-HMAC-CHAP and TLS, a host's entry goes before
its list, and that before the server's.

A secret guards every way to a disk. A protocol that would admit a host without
one does not offer the disk, and the log says so. RNBD can check none. A
volume's own secret also guards it in a subsystem or target that it shares: if that
has no secret, the volume is not offered there.

To rotate a secret, rewrite its file and apply the configuration again. Sessions
stay; new ones need the new secret.

# LIMITS

A file has up to 8 MiB, 16,384 volumes, 256 pools and 64 addresses; a list up to 4,096 hosts;
a subsystem or a target up to 1,024 volumes. Nothing nests deeper than a host's
entry.

# SEE ALSO

*ferry*(1)
