ferry(1)

# NAME

ferry - RDMA storage in userspace

# SYNOPSIS

*ferry serve* [_OPTION_]... [_NAME_=]_SOURCE_...++
*ferry ls* [_OPTION_]... _URL_++
*ferry info* [_OPTION_]... _URL_++
*ferry copy* [_OPTION_]... _SOURCE_ _DESTINATION_++
*ferry bench* [_OPTION_]... _URL_++
*ferry run* [_OPTION_]... -- _PROGRAM_ [_ARGUMENT_]...++
*ferry ctl* [_OPTION_]... _VERB_ [_ARGUMENT_]...++
*ferry top* [_OPTION_]...++
*ferry doctor* [_OPTION_]... [_URL_]++
*ferry import* [_OPTION_]... _FILE_++
*ferry check* [_OPTION_]... _FILE_++
*ferry adopt* [_OPTION_]...++
*ferry backup* [_OPTION_]... _NAME_ _DIR_++
*ferry backups* [_OPTION_]... _DIR_++
*ferry restore* [_OPTION_]... _DIR_ _OUT_

# DESCRIPTION

*ferry serve* offers disks to other machines over NVMe/RDMA, NVMe/TCP, iSER,
iSCSI and RNBD. It needs no root. Without an RDMA device it speaks iWARP on an ordinary
TCP socket. The other commands are clients, for ferry and for other targets.

Results go to standard output, and messages to standard error. Every command
takes *--help*, and *--json* for a report that programs read. Sizes are written
like 4096, 512M, 16Mi, 1GiB or 1.5T; every unit is a power of 1024.

# SERVE

_SOURCE_ is a file, a block device, a Ceph image (see *CEPH*), *mem:*_SIZE_ (kept in memory) or
*null:*_SIZE_ (reads as zeros, drops writes). _NAME_ defaults to the file's
stem. Each volume is namespace 1 of a subsystem of its own,
LUN 0 of a target of its own, and the RNBD device _NAME_.

A name keeps its letters and digits, of any script, in lower case; anything else
becomes one dot or hyphen. So *My_Disk* is listed as *my-disk*, and answers to both,
but not to *my disk*. Two volumes cannot have names that are listed alike.

Once every volume is open and every port is bound, ferry prints each volume's
URLs and the commands that connect to it. SIGINT and SIGTERM make it finish its
I/O, flush, and exit. A second signal ends it at once. SIGHUP reads the
configuration and the secrets again.

With *--config* or *--state-dir* it needs no _SOURCE_.

*--config* _FILE_
	Settings and volumes, as *ferry.yaml*(5) describes them. If the file has a
	mistake at a start, the last good one is served instead. The log, *ctl list* and
	*doctor* say so until a reload succeeds.

*--upgrade-fd* _FD_
	Given by *ferry ctl upgrade* to the program that takes over.

*--listen* _ADDR_
	An IPv4 or IPv6 address, *localhost*, or *\** for all. Repeatable.
	Default: loopback. At a start, one that the machine lacks is waited for,
	unless there is no *--config* and it lacks them all. A running server refuses a
	new one that it lacks.

*--allow* _WHO_
	*any*, an address, a network such as 192.0.2.0/24, a host's NQN, which
	admits only NVMe, or an initiator's IQN, which admits only iSER and iSCSI.
	RNBD needs an address or *any*. A network with host bits set is refused.
	Repeatable; a host has to match one entry. Required once an address is
	not loopback. Once given, it binds loopback too. A host states its own
	name, so only addresses keep out one that lies.

*--nqn* _NQN_
	Names the subsystem of the one volume. The default is made from the
	disk's first name and its identity, so it differs between servers, and survives
	restarts and renames.

*--subsystem* _NQN_
	Makes the volumes namespaces 1, 2, ... of one subsystem, up to 1024. Each keeps
	its number in later runs.

*--iqn* _IQN_
	Names the iSCSI target of the one volume. The default is made as for *--nqn*.

*--target* _IQN_
	Makes the volumes LUNs 0, 1, ... of one target, up to 1024. Each keeps its number
	in later runs.

*--size* _SIZE_
	Creates a missing file, sparse. An existing file is not resized.

*--read-only*
	Refuses every change.

*--block-size* *512*|*4096*
	Default: 512. A disk that has been served keeps its own, and refuses another unless
	*--adopt-identity* with a new UUID makes it a new disk.

*--removable*
	Lets iSER and iSCSI hosts eject and load the disk. Its data stays, and NVMe and
	RNBD hosts go on using it. A restart loads it.

*--write-cache* *on*|*off*
	With *off*, every change is durable before it completes, and hosts are told.
	Default: on.

*--format* *raw*
	Serves even what looks like a qcow2, VMDK or VHDX image, byte for byte.

*--protection* *1*|*2*|*3*
	Gives a volume T10 protection information of that type, for good, and checks
	it on every read. A file's protection information is kept beside it, in
	_FILE_.tags. Writes are then synced before they are acknowledged.

*--iops-limit* _N_, *--bandwidth-limit* _SIZE_
	Reads and writes, and their bytes, a second, for each volume.

*--adopt-identity* _UUID_
	Gives the one volume the identity by which hosts know the disk that it
	is a restored copy of. With its own UUID, it accepts a file that has been
	shrunk. It is needed once.

*--label* _KEY_=_VALUE_
	A note for programs, which *list* and the API report. Repeatable, up to 64.

*--protocols* _LIST_
	Of *nvme-rdma*, *nvme-tcp*, *iser*, *iscsi* and *rnbd*, separated by commas.
	Default: all.

*--fabric* *auto*|*verbs*|*iwarp*
	*auto*, the default, listens through InfiniBand and RoCE devices, and
	with the embedded iWARP on every TCP port. *verbs* uses only devices,
	and *iwarp* only the embedded iWARP.

*--crc*
	Requires CRC32C on the embedded iWARP.

*--srq* _ENTRIES_
	Shares receive queues of this size between connections, on InfiniBand
	and RoCE.

*--tos* _N_
	The type of service of every connection, from 0 to 255: four times the DSCP,
	plus the ECN bits. On RoCE it selects the traffic class, so give the one that
	the switches keep lossless; 106 is DSCP 26. TCP takes only the DSCP.

*--advertise* _ADDR_|_PORT_=_PORT_
	For a server behind forwarded ports, as in a container. Discovery and the printed
	URLs give this address, and no other of the server's. *3260=13260* has them give
	the second port for the first. Repeatable.

*--nvme-port* _PORT_
	Default: 4420. 0 picks a free port. Discovery answers here too.

*--discovery-port* _PORT_
	A port for NVMe discovery alone. Default: 8009. *none* turns it off.

*--nvme-verbs-port* _PORT_
	A port of their own for RDMA devices. An iWARP device takes the real TCP
	port, so it needs this to serve beside NVMe/TCP.

*--iscsi-port* _PORT_, *--iscsi-verbs-port* _PORT_
	The port for iSER and iSCSI, and a separate one for RDMA devices. Default: 3260.

*--rtrs-port* _PORT_, *--rtrs-verbs-port* _PORT_
	The port for RNBD, and a separate one for RDMA devices. Default: 1234.

*--rtrs-depth* _N_
	Requests at once in an RNBD session, up to 2048. Default: 32. On a device,
	each pins 68 KiB for each path. Linux hosts have to map again after a change.

*--threads* _N_
	At most _N_ I/O loops. Default: the CPUs that the process may use.

*--max-connections* _N_
	For each of NVMe, iSCSI and NBD, and for RNBD's sessions. Default: 32768.

*--metrics* _ADDR_:_PORT_
	Serves Prometheus metrics at /metrics, to anyone who can reach it.

*--mdns*
	Announces NVMe/TCP's discovery controller as *\_nvme-disc.\_tcp*, through Avahi.

*--gateway* _NAME_
	This server's name among those that serve one Ceph image. Each needs its own.
	Default: the host name, and a hash of the machine and the state directory.

*--state-dir* _DIR_
	Holds identities, numbers, reservations, what *ferry ctl* has changed, the control
	socket, and the socket *nbd*, on which NBD clients read the snapshots as _NAME_@_SNAP_. Of
	several servers on one, only the first has the last three. Default: *$STATE_DIRECTORY*, else
	*$XDG_STATE_HOME/ferry*, else *~/.local/state/ferry*.

The log goes to standard error. If that stalls, the server goes on: it drops the
lines that it cannot queue, and logs their number afterwards.

With *--json* it prints one line: *pid*; *nvme_port*, *discovery_port*, *iscsi_port*,
*rtrs_port*, *metrics_port* and *api_port*, each null if it is not in use; *listeners*, each with
*address*, *port_group* and *state* (listening or waiting); *config_problem*; and *volumes*, each
with *name*, *source*, *origin*, *state* (serving or waiting), *problem*,
*size_bytes*, *used_bytes* (null if unknown), *file_id* (its device and inode numbers, or null), *allow*, *visible_to*,
*block_size*, *read_only*, *removable*, *ejected*, *protection*, *iops_limit*,
*bandwidth_limit*, *reserved*, *flush_failed*, *backing_store*, *uuid*, *nqn*, *nsid*, *iqn*, *lun*,
*labels*, *pool*, *paths*, *urls* and *commands*. A pool's volume also has *cloned_from*, *granted*,
*naa* and *portals*. A Ceph volume also has *role* (active, standby or
transitioning), *gateway*, *active_gateway*, *cluster_health* and *cluster_problem*.

# BACKING STORE

The server watches the file or device under each volume. *backing_store* is null
while the volume is waiting, and otherwise one of these words. Unless it is *ok*,
*problem* gives the cause and the remedy, which *ctl list* and *doctor* print.

*ok*
	Nothing has happened to it.

*renamed*
	The file has another name on the same file system. Hosts are still served, but
	a restart will not find it. Move it back, or change the volume's source.

*replaced*
	Another file has its path, so writes and flushes fail. Put the file back, or
	remove the volume and add it again.

*deleted*
	The file has been deleted or moved to another file system, so writes and flushes
	fail. *ferry copy* can still save the data. Then remove the volume and add it again.

*gone*
	Its device or file system has left, so all I/O fails. Bring it back, then remove
	the volume and add it again.

*cut*
	It has been made shorter than the volume, so all I/O fails. Restore it, then
	remove the volume and add it again.

# CEPH

*rbd:*_POOL_[*/*_NAMESPACE_]*/*_IMAGE_[*@*_SNAPSHOT_][*:*_KEY_*=*_VALUE_]...

A key is *id* (the user), *conf* (the configuration file) or any of Ceph's own
settings, such as *keyring*. Ceph's usual files, *$CEPH_CONF* and *$CEPH_ARGS* apply.
A snapshot is read-only. Of the servers that name one image, one is active and the
others stand by. *ferry ctl snapshot* makes RBD snapshots, on the active one.

# SECRETS

A server and a client take the same options. On a server each is a condition of
every session of its protocols but discovery. A protocol that could admit a host
without one does not offer the disk.

*--chap-user* _NAME_, *--chap-secret-file* _FILE_
	The initiator's account. The secret is the file's first line, or else
	*$FERRY_CHAP_SECRET*. Windows wants one of 12 to 16 characters.

*--mutual-chap-user* _NAME_, *--mutual-chap-secret-file* _FILE_
	The target's own account, whose secret has to differ. Without the file it
	is *$FERRY_MUTUAL_CHAP_SECRET*. A client that has it insists on it.

*--dhchap-key-file* _FILE_, *--mutual-dhchap-key-file* _FILE_
	The NVMe host's key for DH-HMAC-CHAP, and the target's own, as *nvme
	gen-dhchap-key* prints them. A client that has the second insists on it.

*--tls-key-file* _FILE_
	A pre-shared key, as *nvme gen-tls-key* prints one. NVMe then works only over
	TCP with TLS 1.3.

# URLS

```
nvme+rdma://HOST[:PORT]/NQN[/NSID]
nvme+tcp://HOST[:PORT]/NQN[/NSID]
iser://[USER[%SECRET]@]HOST[:PORT]/IQN[/LUN]
iscsi://[USER[%SECRET]@]HOST[:PORT]/IQN[/LUN]
rnbd://HOST[:PORT]/NAME
```

An IPv6 address goes in brackets. Names are percent-decoded; _USER_ and _SECRET_
are not. Other users of a machine can see a secret in a command's arguments.
Without _NSID_ or _LUN_, the URL means the first disk. A LUN above 255 may also be
given as Linux shows it with flat addressing: 300 or 16684.

# CLIENT OPTIONS

*--fabric* *auto*|*verbs*|*iwarp*
	*auto*, the default, tries an RDMA device and then the embedded iWARP.

*--crc*
	Asks for CRC32C on the embedded iWARP.

*--tos* _N_
	As for *serve*.

*--source-address* _ADDR_
	Connects from this address of the machine, and for RDMA through its device.

*--digests*
	Asks for header and data digests on TCP.

*--host-nqn* _NQN_
	Default: the one in /etc/nvme/hostnqn, else one made from the machine's
	ID.

*--initiator-iqn* _IQN_
	Default: one made from the machine's ID. A refusal shows it.

*--access-mode* *auto*|*ro*|*rw*|*migration*
	An RNBD server admits one writer, and a second for *migration*. *auto*, the
	default, reads only if it cannot write. *ro* makes any disk read-only, and
	is the default for one that a command only reads.

*--path* _HOST_[:_PORT_]
	A further address of the target. Repeatable, up to 7. The port defaults to
	the URL's. RNBD uses all paths at once. The other protocols use one, by its
	ANA or ALUA state, and also try the addresses that the target names.

*--path-policy* *min-inflight*|*round-robin*|*min-latency*
	Which RNBD path takes a request. Default: min-inflight.

*--timeout* _SECONDS_
	For connecting, and for each request. Default: 30.

*--reconnect* _SECONDS_
	How long to look for a path that serves. Default: 30. Nothing is sent to a
	disk that comes back with another identity.

# LS

Lists the disks that a target offers, one URL a line. The URL needs only a
scheme and a host. An iSCSI target that refuses the login is listed without a
LUN. RNBD has no discovery. JSON: *urls*.

# INFO

Shows a disk's size, identity and features. JSON: *size_bytes*, *block_size*,
*read_only*, *uuid*, *nguid*, *serial*, *model*, *firmware*, *write_cache*,
*discard*, *write_zeroes*, *map*, *protection* (its type, or 0), *max_transfer_bytes*, *queue_depth* and *carrier*.
What the disk does not have is null.

# COPY

Copies between files, block devices and URLs, keeping holes, and flushes the
copy. A target is asked for its holes, which are then not read; RNBD cannot tell.
A destination disk keeps what lies beyond the source's size. Progress is
shown on a terminal. JSON: *size_bytes*, *zero_bytes*, *seconds*, *verified* and *consistency*.

A copy that succeeds holds one instant of its source. *consistency* says how ferry knows:

*snapshot*
	The source is a volume of a server on this machine, and this user can reach the
	control socket. ferry reads a temporary snapshot, while hosts go on writing. The
	source is the volume's URL, which has to admit the user as ever, or its file or device.
	Any other source that a ferry or QEMU has locked for writing is refused.

*unmodified*
	It is a file that nobody had open for writing, and its size and times are the same
	afterwards. Only the file's owner and root are told who has it open, so others miss
	writes through a mapping. A file on standard input is judged by its size and times.

*reread*
	It is any other disk, device or file, or no snapshot could be taken. ferry reads its
	data a second time, and finds it the same. A change that is undone in between is missed.

*none*
	It is a pipe, or *--consistency none* was given.

If the source has changed, the copy fails. A destination file is then left as it was, and
any other destination has a torn image.

A destination file is written beside the old one and renamed when it is
complete, so a failed or interrupted copy leaves the old one. That needs room for
both, and the right to write in the folder. A symbolic link is followed; other
hard links keep the old data. A file that a ferry or QEMU has locked is not replaced,
and no file is made under _/dev_, except in _/dev/shm_.

The new file keeps the old one's owner and group where that is permitted, but not
its ACL or extended attributes. It gives other users no right that the source or
the old file withholds. From a URL or standard input its mode is 0600.
To *ferry serve* it is a new disk: after restoring a backup, give
*--adopt-identity* so that hosts know it as the old one.

*-* is standard input or output; for the latter, the report goes to standard
error. Input that ends early looks complete, so empty input is refused, and so
is input that is shorter than the file that it would replace. A copy
from standard input keeps a fingerprint of each 256 KiB. If its destination had to be
reconnected to, it is read back and compared with those, and the copy fails if writes were lost.

*--verify*
	Reads every byte of both sides again, and compares. A copy whose destination had to be
	reconnected to is always verified. It does not work with *-*.

*--consistency* *auto*|*check*|*none*
	*check* takes no snapshot, so a URL is read through its protocol. *none* also leaves out
	the check, for a source that is known to be idle, or one whose torn image will do.
	Default: auto.

*--state-dir* _DIR_
	That of the server that is to take the snapshot. The default is as for *ctl*.

*--format* *raw*
	Copies a qcow2, VMDK or VHDX file byte for byte. Without this, such a file or
	input is refused: use *qemu-img convert* to get the disk that it holds.

*--yes*
	Does not ask. On a terminal, ferry otherwise asks before it overwrites a disk
	or block device, unless that has at most 256 MiB and is all zeros. It also lets
	standard input replace a longer file.

# BENCH

Measures a disk. JSON: *rw*, *bs*, *depth*, *carrier*, *seconds*, *ios*, *iops*,
*bytes_per_second*, and *latency_us* with *mean*, *p50*, *p99*, *p999* and *max*.

*--rw* *randread*|*randwrite*|*read*|*write*
	Default: randread.

*--bs* _SIZE_
	Of each request. Default: 4k.

*--depth* _N_
	Requests at once. Default: 32.

*--seconds* _SECONDS_
	Default: 5.

*--overwrite*
	Allows writing, which destroys the disk's data.

# RUN

Runs a dynamically linked program, and its children. Their connections are real
TCP. A busy one moves to shared memory if its peer runs under *ferry run* too, as
the same user on this machine, and moves back when the program hands it on. The
exit status is the program's, or 127 if it is not found.

*--fabric* *auto*|*shm*|*verbs*|*iwarp*
	*auto*, the default, and *shm* are as above. The others carry connections by
	SDP from their first byte, and have to be given at both ends. Such a
	connection cannot be handed to another program. *verbs* uses an RDMA device
	where one leads to the peer, and else TCP. *iwarp* leaves no plain TCP.

*--verbose*
	Names each connection's path on standard error, and each move: shm, verbs,
	iwarp or tcp.

# CTL

Shows or changes the server that runs on *--state-dir*: by default this user's, and
else the system's in /var/lib/ferry. *--json* prints the server's reply.

Exit status 0 means that a change is made and stored. After any other it is not made,
and leaves no trace; except that a removal stands even if the volume's last flush
has failed or is stuck. Repeating a change does no harm.

*--dry-run*
	Shows the plan, with old and new values and the hosts that it would cut off.
	For *add*, *set*, *rename*, *remove*, *resize*, *apply*, *reload* and *upgrade*.

*--yes*
	Does not ask. On a terminal, those verbs otherwise name the connected hosts that
	a change would cut off, and ask; so does *remove --delete*.

*--server* _URL_
	Goes through that server's API, and so reaches only its pools. It works for *list*,
	*pools*, *create*, *clone*, *set*, *grant*, *revoke*, *rename*, *resize*, *remove --delete*,
	*snapshot* of one volume, *snapshots*, *remove-snapshot*, *rollback*, *sessions* and *drop*.
	There is no *--dry-run*, and a volume in use is deleted only with *--yes*. See docs/api.md.

*--token-file* _FILE_
	The API's token is the first in that file. Default: *$FERRY_TOKEN*.

*--ca-file* _FILE_
	Trusts this certificate for *--server*. Default: the system's authorities.

*list*
	The volumes, the space that each takes, who may connect, and what is wrong with
	any of them. JSON: as for *serve*.

*add* [_NAME_=]_SOURCE_
	Serves a volume, now and at every start. It takes the options of *serve* that
	concern a volume, *--allow*, the secrets, *--nsid* _N_, *--lun* _N_ and
	*--visible-to* _HOST_. With *--size*, it says if the file exists, and keeps that
	file's size and data.

*create* *--pool* _POOL_ *--size* _SIZE_ _NAME_
	Makes a blank volume in a pool, and adds it, with the options of *add*. Without
	*--allow* it admits nobody.

*pools*
	Each pool's volumes, capacity, quota and overcommitment. JSON: *pools*, each with
	*name*, *path*, *volumes*, *provisioned_bytes*, *quota_bytes*, *capacity_bytes*,
	*free_bytes*, *overcommit* and *problem*.

*grant* _NAME_ _HOST_..., *revoke* _NAME_ _HOST_...
	Adds values of *--allow* to an added volume's own list, or takes them off it. Its
	other entries stay.

*set* _NAME_
	Changes an added volume's *--allow*, *--visible-to*, secrets, *--read-only*,
	*--removable* or limits. A list replaces the old one. *--unset* _OPTION_ takes one away.
	*--label* _KEY_=_VALUE_ sets one label, and *--label* _KEY_- removes one.

*rename* _NAME_ _NEW_
	Renames an added volume. Its NQN, IQN, NSID and LUN stay. Its RNBD device
	follows the name, so RNBD hosts have to map it again.

*remove* [*--delete*] _NAME_
	Stops serving it, and flushes it. Its data and its identity stay, unless
	*--delete* deletes an added volume's file, tags and record. A volume of the
	configuration file returns with a reload, or at a start after the file has
	changed; one on the command line returns at the next start too.

*apply* _FILE_
	Changes what differs from that configuration. Added volumes stay. The server
	keeps a copy for its next start. With *--config*, it uses that copy only while
	its own file is unchanged.

*reload*
	Reads the server's own configuration and secrets again, as SIGHUP does, and
	reports the result.

*upgrade* [*--program* _PATH_]
	Replaces the running program, by default with the one that is now at the path
	from which the server was started. Hosts stay connected, except over RDMA
	devices and TLS; *--dry-run* tries the program and lists those. If anything
	fails, the old server goes on. Settings of the configuration file that a reload
	refuses take effect. JSON: *program*, *version*, *reconnecting*, and after an
	upgrade *pid* and *pause_ms*. See docs/upgrade.md.

*sessions*
	The hosts that are connected.

*drop* _HOST_
	Ends the sessions of an NQN, an IQN or an address. The host can reconnect.

*reservations* _NAME_, *clear-reservations* _NAME_
	Shows, or ends, the volume's registrations and its reservation.

*resize* _NAME_ _SIZE_
	Grows a volume, and tells its hosts.

*snapshot* _NAME_@_SNAP_...
	Takes one instant of all the volumes named, while hosts go on writing.

*snapshots* [_NAME_]
	Lists the snapshots, with their state and the space that they use.

*remove-snapshot* [*--keep-bookmark*] _NAME_@_SNAP_...
	Removes them, as *remove* _NAME_@_SNAP_ does. With *--keep-bookmark* only
	the data goes, and the changes since then are still tracked.

*rollback* [*--give-up*] _NAME_@_SNAP_
	Gives the volume that snapshot's contents again. It is refused while a host is
	connected, and on a terminal it asks first. If it is cut short, hosts are kept
	out until it is repeated, or until *--give-up* serves the disk as it is.

*clone* [_OPTION_]... _NAME_@_SNAP_ _NEW_*=*_PATH_
	Makes a sparse file with that snapshot's contents and a new identity, and adds
	it, with the options of *add*. It overwrites no file. With *--pool* _POOL_, give just _NEW_.

*move* [*--rate* _SIZE_] [*--overwrite*] [*--detach*] _NAME_ _NEW-SOURCE_
	Moves the volume to a file, a device or an *rbd:* image while hosts use it. A
	missing file is made; an image has to exist with the volume's size. One that
	holds data needs *--overwrite*. *--rate* limits the bytes copied a second, and 0
	is no limit. It waits, with progress on a terminal, unless *--detach* is given;
	an interrupt cancels the move. The same command again waits for the move under
	way, and sets its rate. The old source stays, and is refused from then on. A
	configuration that still names it leads to the new one. For an *rbd:* volume, a
	file's name needs a /. JSON: *move*, with *state*, *to*, *done_bytes*,
	*total_bytes*, *copied_bytes*, *rate* and *problem*, which *list* has too.

*cancel-move* _NAME_
	Ends that. The volume stays on its old source, and a file that the move has
	made is removed.

*move* _NAME_ [_GATEWAY_]
	Makes that gateway, by default this one, the active one of a Ceph volume.

*path* _NAME_ _LISTENER_ *optimized*|*non-optimized*|*standby*|*inaccessible*
	Sets the volume's ANA and ALUA state on one *--listen* address.

# TOP

Shows each host's I/O on each volume, the busiest first. It finds the server as
*ctl* does. JSON: a line for each report, with *rates*, each with *volume*,
*protocol*, *host*, *address* (several are joined by commas), *latency_us* and, a second, *reads*, *writes*, *bytes_read*,
*bytes_written* and *errors*.

*--interval* _SECONDS_, *--count* _N_
	Default: every second, until it is interrupted.

# DOCTOR

Checks RDMA devices: their links, RoCE version, GIDs, MTU and permissions; each one's
profile, which is what a probe finds that ferry can use on it; and the locked memory
that its connections need. Then it checks
the running server's volumes, or else the ports and the state directory. With a URL
it takes each step to that disk, and stops at the first that fails. It exits with 1
if a check has failed; a backing store that is only *renamed* is a warning.
JSON: *ok*, and *checks*, each with *name*, *status* (ok,
warning or failed), *detail* and *remedy*.

*--state-dir* _DIR_
	Of the server to check.

*--self-test* _ADDR_
	Runs NVMe/RDMA, iSER, RNBD and SDP through the RDMA device that has this local
	address, and prints a report to paste: the versions of ferry, Linux and rdma-core,
	the device's checks, and each protocol's result with the cause of a failure. It
	holds the address, and no secret.

	Each protocol gets a server of its own, on 16 MiB of memory and a free port, which
	admits only _ADDR_. A client sends 512 bytes to 1 MiB at a time, at depths of 1 to
	128, and compares what comes back. It fails if verbs did not carry the data, or
	after 90 seconds. State goes to a folder in *$TMPDIR*, and is removed. A running
	server is not touched.

	Both ends are on this machine, so no cable, switch or other host is tested. SDP
	does not listen on an iWARP device, and there it is left out with a warning.

# IMPORT

Prints, as *ferry.yaml*(5), what nvmetcli or targetcli has saved, or tgt's
targets.conf. If the result would admit more hosts, offer a disk in more places or
change its number, it prints no configuration, names each cause and exits with 1.
Anything else that it leaves out is listed on standard error and at the top of
the output. JSON: *config* and *not_carried_over*.

*--tgt-version* _1.0.N_
	The old tgt's version, as *tgtd -V* prints it. It decides what *initiator-name*
	means.

*--secrets-dir* _DIR_
	Writes each secret to a file there, for its owner only.

# CHECK

Reads a configuration file and its secrets as a server would, and names the first
mistake. It needs no server, and opens no source. JSON: *ok* and *volumes*, their
number.

# ADOPT

Gives restored disks the identities that they had. A server does not serve a file
that is a copy while its record is a copy too, as after restoring both from one
archive, and names this command instead. It binds each such record to the file
that is now at the recorded path, with its protection and persistent reservations.
It needs no server; one that is waiting for those volumes then opens them. Run as
root, it keeps the records' owner. JSON: *adopted*, each with *source* and *uuid*.

To serve such a file as a new disk instead, remove the folder that the server
names, or serve it once with *--adopt-identity* and a UUID from *uuidgen*(1).

*--state-dir* _DIR_
	Default: this user's, or _/var/lib/ferry_ if that has no records.

*--dry-run*
	List the disks, and change nothing.

# BACKUP

Adds a point to the folder _DIR_: the served volume _NAME_ at one instant, read from
a snapshot while hosts go on. The first point is a full copy, and each later one
has only what differs. Points are qcow2 images with checksums. A backup that fails
or is killed leaves every listed point whole. A folder holds one disk, and takes
one backup at a time.

JSON: the point's *name*, *id*, *volume*, *created*, *size_bytes*, *block_size*,
*protection* and *copied_bytes* (the data that was stored); and *full*, *read_bytes*,
*removed_points* and *seconds*.

*--state-dir* _DIR_
	That of the server. Default: as for *ctl*.

*--keep* _N_
	Afterwards remove all but the newest _N_ points.

*--full*
	Copy everything, so that the point depends on no earlier one.

# BACKUPS

Lists the points in _DIR_, and needs no server. JSON: *volume_uuid*, and *points*,
each as *backup* describes it.

*--verify*
	Read every point, and exit with status 1 if one is damaged. Each gains a
	*state*, *whole* or *damaged*, and a *problem*.

# RESTORE

Writes a point of _DIR_ to the file or block device _OUT_, and verifies it on the way.
It needs no server. A file is sparse, replaces what is there only once it is whole,
and is a new disk to hosts. A protected file's tags go to _OUT_*.tags*, and a
device's to the state directory. What ferry or QEMU is using is refused.

JSON: the point, as *backup* describes it; *volume_uuid*, *identity*, *written_bytes*
and *seconds*.

*--at* _POINT_
	A point's name or number. Default: the newest.

*--identity*
	Record the disk in the state directory as the one that was backed up, which
	then loses that identity. It is refused while that server serves the original.

*--state-dir* _DIR_
	Record the disk there, with its block size. Where one is needed, the default
	is as for *adopt*.

*--yes*
	On a terminal, overwrite a device without asking.

# EXIT STATUS

0 when done, 1 after a failure, 2 for a mistake in the command. *ctl upgrade* exits
with 3 if the server is too old for it, and has to be restarted.

# SEE ALSO

*ferry.yaml*(5), *libferry*(3), *ferry_socket*(3), *nvme-connect*(1), *iscsiadm*(8), *rdma-link*(8)
