# A Proxmox VE storage plug-in for ferry: one volume for each disk, made through ferry's API and
# attached over NVMe-oF. README.md has its options. SPDX-License-Identifier: MIT
package PVE::Storage::Custom::FerryPlugin;

use v5.36;

use Cwd qw(abs_path);
use Digest::SHA qw(sha256_hex);
use Fcntl qw(O_EXCL O_RDONLY O_WRONLY SEEK_END SEEK_SET);
use File::Path qw(make_path);
use HTTP::Tiny;
use IO::Handle;
use IO::Socket::SSL;
use JSON qw(decode_json encode_json);
use List::Util qw(any first max min);
use Net::SSLeay;
use POSIX qw(ceil);
use Time::HiRes qw(CLOCK_MONOTONIC clock_gettime sleep);
use Time::Local qw(timegm);
use URI::Escape qw(uri_escape);

use PVE::INotify;
use PVE::RESTEnvironment;
use PVE::Tools qw(file_read_firstline file_set_contents run_command);

use parent qw(PVE::Storage::Plugin);

use constant {
    NEWEST_API => 15,
    BLOCK_BYTES => 512,
    COPY_BYTES => 1 << 20,
    COPY_TIMEOUT_S => 6 * 3600, # A clone or a rollback answers only when it is complete.
    DEVICE_TIMEOUT_S => 30,
    RELEASE_TIMEOUT_S => 5, # For udev to close a device, and for ferry to see a host leave.
    TEMPLATE_SNAPSHOT => '__base__',
    LINKS => '/dev/disk/by-id',
    LOCKS => '/run/pve-ferry',
    SECRETS => '/etc/pve/priv/storage',
};

# Helpers

# Returns the whole of $text, untainted, if it matches $pattern.
sub checked($text, $pattern, $what) {
    return ($text // '') =~ /\A($pattern)\z/ ? $1 : die "ferry: $what is missing or malformed\n";
}

sub now() { return clock_gettime(CLOCK_MONOTONIC) }

# Returns the first true result of $condition, or undef after that many seconds.
sub wait_for($seconds, $condition) {
    my $deadline = now() + $seconds;
    while (1) {
        my $result = $condition->();
        return $result if $result;
        return undef if now() > $deadline;
        sleep 0.2;
    }
}

sub random_hex() {
    open(my $source, '<:raw', '/dev/urandom') or die "ferry: /dev/urandom: $!\n";
    sysread($source, my $bytes, 8) == 8 or die "ferry: /dev/urandom: $!\n";
    return checked(unpack('H*', $bytes), qr/\w+/, 'a random number');
}

# The API. $store is Proxmox's configuration of a storage, with its ID under `id`.

sub store($storeid, $scfg) { return { %$scfg, id => $storeid } }

sub token_file($storeid) { return SECRETS . "/$storeid.pw" }

sub checked_token($storeid, $token) {
    return checked($token, qr/[!-~]+/, "the API token (--password) of storage '$storeid'");
}

sub save_token($storeid, $token) {
    $token = checked_token($storeid, $token);
    make_path(SECRETS);
    file_set_contents(token_file($storeid), "$token\n", 0600);
}

sub tls_options($store) {
    my %options = (SSL_verify_mode => SSL_VERIFY_PEER);
    if (my $pinned = $store->{fingerprint}) {
        # SSL_fingerprint would also accept any other certificate that the system trusts.
        $options{SSL_verifycn_scheme} = 'none';
        $options{SSL_verify_callback} = sub($, $, $, $, $certificate, $depth, @) {
            return 1 if $depth > 0;
            return uc(Net::SSLeay::X509_get_fingerprint($certificate, 'sha256')) eq uc($pinned)
                ? 1 : 0;
        };
    } elsif (my $authority = $store->{'ferry-ca-file'}) {
        $options{SSL_ca_file} = $authority;
    }
    return \%options;
}

# HTTP::Tiny reports every exception as status 599. A refused certificate is one, and so is the
# signal with which Proxmox ends a task or a lock, so only these are worth another attempt.
my $LOST_CONNECTION = qr/Could\ not\ (?:connect|read|write)|Unexpected\ end|Socket\ closed
    |SSL\ (?:read|write)\ error|unexpected\ eof|reset\ by\ peer|Broken\ pipe
    |connect\ attempt\ failed(?:\ because\ of\ handshake\ problems)?$/x;

# Returns the answer's body. Every call of the API can be repeated, so this one outlasts a restart.
# Options: body; timeout in seconds; missing_ok, to return undef for 404; and after_leaving, to
# wait for the server to notice that this node has disconnected.
sub call($store, $method, $path, %options) {
    my $server = checked($store->{server}, qr/[\w.:-]+/a, 'the server');
    my $port = checked($store->{port}, qr/\d+/a, 'the port');
    my $url = 'https://' . ($server =~ /:/ ? "[$server]" : $server) . ":$port/v1/$path";
    my $token = checked_token($store->{id}, file_read_firstline(token_file($store->{id})));
    my %request = (headers => { Authorization => "Bearer $token" });
    if ($options{body}) {
        $request{headers}{'Content-Type'} = 'application/json';
        $request{content} = encode_json($options{body});
    }

    # A task can wait. pvestatd and the web interface's requests cannot.
    my $patience = PVE::RESTEnvironment->is_worker() ? 30 : 5;
    my $client = HTTP::Tiny->new(
        timeout => $options{timeout} // $patience,
        verify_SSL => 1,
        SSL_options => tls_options($store),
        max_redirect => 0,
        keep_alive => 0,
        map { $_ => undef } qw(proxy http_proxy https_proxy),
    );
    my $first_failure;
    while (1) {
        my $response = $client->request($method, $url, \%request);
        my ($status, $text) = ($response->{status}, $response->{content} // '');
        return {} if $status == 204;

        my $answer = eval { decode_json($text) };
        $answer = undef if ref($answer) ne 'HASH';
        return $answer if $answer && $response->{success};

        my $code = $answer->{code} // '';
        return undef if $code eq 'not_found' && $options{missing_ok};

        my $wait = 0;
        $wait = $patience if $code =~ /^(?:busy|unavailable)$/;
        $wait = $patience if $status == 599 && $text =~ $LOST_CONNECTION;
        $wait = RELEASE_TIMEOUT_S if $code eq 'in_use' && $options{after_leaving};
        $first_failure //= now();
        if (now() - $first_failure >= $wait) {
            my $reason = $answer->{error} // ($status == 599 ? $text : "HTTP status $status");
            $reason =~ s/\Q$token\E/(token)/g;
            chomp $reason;
            die "ferry storage '$store->{id}': $method $url: $reason\n";
        }
        sleep 0.5;
    }
}

# All pages of a list, whose items are under $key.
sub list($store, $path, $key, @filters) {
    my (@items, @after);
    do {
        my $query = join('&', @filters, @after);
        my $page = call($store, GET => length($query) ? "$path?$query" : $path);
        push @items, $page->{$key}->@*;
        @after = map { 'after=' . uri_escape($_) } $page->{next} // ();
    } while (@after);
    return @items;
}

sub url($volume, @rest) {
    return join('/', 'volumes', map { uri_escape($_) } $volume->{name}, @rest);
}

sub change($store, $volume, %changes) {
    return call($store, PATCH => url($volume), body => \%changes);
}

sub connected_hosts($store, $volume) {
    return map { $_->{host} } list($store, url($volume, 'sessions'), 'sessions');
}

# Names and ownership

sub owner_labels($store) {
    my $owner = $store->{'ferry-owner'}
        // die "ferry storage '$store->{id}' has no ferry-owner; add it with `pvesm add`\n";
    return ('pve-owner' => $owner, 'pve-storage' => $store->{id});
}

# ferry folds case and punctuation, and keeps 64 bytes. The hash keeps apart what that would join,
# and the volumes of other storages and clusters. With $snap, it names this node's view of that.
sub ferry_name($store, $volname, $snap = undef) {
    my @parts = ($volname, defined($snap) ? ($snap, PVE::INotify::nodename()) : ());
    my %labels = owner_labels($store);
    my $hash = sha256_hex(join("\0", @labels{qw(pve-owner pve-storage)}, @parts));
    my $name = substr(lc(join('-', @parts)), 0, 47) . '-' . substr($hash, 0, 16);
    return checked($name =~ s/[^a-z0-9]+/-/gr, qr/[a-z0-9-]+/, 'a name');
}

# ferry matches snapshots without regard to case, and Proxmox does not.
sub snapshot_name($snap) {
    checked($snap, qr/[\w-]{1,55}/a, "the snapshot name '$snap'");
    return $snap =~ /^[a-z0-9]+$/ ? $snap : "$snap." . substr(sha256_hex($snap), 0, 8);
}

sub snapshot_url($volume, $snap, @rest) {
    return url($volume, 'snapshots', snapshot_name($snap), @rest);
}

# Proxmox's name for a volume, or undef. A rename leaves two labels until it is complete.
sub volname_of($store, $volume) {
    my $volname = first { defined($_) && ferry_name($store, $_) eq $volume->{name} }
        $volume->{labels}->@{qw(pve-volume pve-next-volume)};
    return defined($volname) ? checked($volname, qr/[\w.-]+/a, 'a label') : undef;
}

sub own_volumes($store, %labels) {
    %labels = (%labels, owner_labels($store));
    my @filters = map { 'label=' . uri_escape("$_=$labels{$_}") } sort keys %labels;
    return list($store, 'volumes', 'volumes', 'pool=' . uri_escape($store->{pool}), @filters);
}

# Returns undef if there is no such volume, and dies if this storage has not made it.
sub find_volume($store, $volname, $snap = undef) {
    my $name = ferry_name($store, $volname, $snap);
    my $volume = call($store, GET => "volumes/$name", missing_ok => 1) // return undef;
    my %labels = owner_labels($store);
    die "ferry's volume '$name' does not belong to storage '$store->{id}'\n"
        if any { ($volume->{labels}{$_} // '') ne $labels{$_} } keys %labels;
    return { %$volume, name => $name };
}

sub get_volume($store, $volname) {
    my $volume = find_volume($store, $volname)
        // die "volume '$store->{id}:$volname' does not exist\n";
    die "volume '$store->{id}:$volname' is not served: ", $volume->{problem} // 'waiting', "\n"
        if $volume->{state} ne 'serving';
    return $volume;
}

sub get_snapshot($store, $volume, $snap) {
    my $snapshot = call($store, GET => snapshot_url($volume, $snap));
    die "snapshot '$snap' of '$volume->{name}' has no data: it is '$snapshot->{state}'\n"
        if $snapshot->{state} ne 'ready';
    return $snapshot;
}

# The random label makes ferry answer 409 for any volume but the one that this very call has made.
sub create($store, $name, $labels, %settings) {
    my %labels = (%$labels, owner_labels($store), 'pve-creation' => random_hex());
    my $volume = call(
        $store,
        PUT => "volumes/$name",
        body => { %settings, pool => $store->{pool}, labels => \%labels },
        $settings{cloned_from} ? (timeout => COPY_TIMEOUT_S) : (),
    );
    return { %$volume, name => $name };
}

sub refuse_existing($store, $volname) {
    die "volume '$store->{id}:$volname' already exists\n" if find_volume($store, $volname);
}

# ferry changes labels and names one after the other. Whichever step is the last to succeed, the
# volume has exactly one name in Proxmox.
sub rename_to($store, $volume, $from, $to) {
    my $name = ferry_name($store, $to);
    change($store, $volume, labels => { 'pve-volume' => $from, 'pve-next-volume' => $to });

    # If an answer is lost, the repeated call finds nothing under the old name.
    my $renamed = call($store, PATCH => url($volume), body => { name => $name }, missing_ok => 1)
        // get_volume($store, $to);
    die "volume '$store->{id}:$from' has vanished\n" if $renamed->{uuid} ne $volume->{uuid};
    rename(link_path($volume->{name}), link_path($name));

    my %labels = ('pve-volume' => $to, 'pve-next-volume' => undef);
    eval { change($store, { name => $name }, labels => \%labels) } or warn $@;
}

# This node's NVMe host

sub host_nqn() {
    my $file = '/etc/nvme/hostnqn';
    return checked(file_read_firstline($file), qr/nqn\.[!-~]+/, "$file (from nvme-cli)");
}

# Proxmox asks for a cloud-init disk's path before it allocates the disk, so a path cannot hold the
# UUID that ferry chooses. It is a link to udev's link, which does, and so never to another disk.
sub link_path($name) { return LINKS . "/ferry-$name" }

sub udev_link($volume) {
    return 'nvme-uuid.' . checked($volume->{uuid}, qr/[0-9a-f-]{36}/, "a volume's UUID");
}

# The name in /dev and /sys/block of an attached volume, or undef.
sub device_of($volume) {
    return undef if !$volume->{uuid};
    my $path = abs_path(LINKS . '/' . udev_link($volume)) // '';
    my ($device) = $path =~ m{^/dev/(nvme\d+n\d+)$} or return undef;

    # udev's link can be behind the kernel, which reuses names.
    return attribute("/sys/block/$device", 'wwid') eq "uuid.$volume->{uuid}" ? $device : undef;
}

sub attribute($folder, $name) { return eval { file_read_firstline("$folder/$name") } // '' }

sub poke($controller, $name) {
    open(my $file, '>', "$controller/$name") or return;
    syswrite($file, '1');
}

# The folders in sysfs of this host's controllers for a volume, which has a subsystem to itself.
sub controllers($volume) {
    return grep {
        attribute($_, 'subsysnqn') eq ($volume->{nqn} // '-')
            && attribute($_, 'hostnqn') eq host_nqn()
    } map { m{^(/sys/class/nvme/nvme\d+)$} } glob('/sys/class/nvme/nvme*');
}

# Linux lets a controller be deleted under a device's users, who then lose their writes.
sub is_in_use($device) {
    # This finds mounts in any namespace, and device-mapper. QEMU does not open exclusively.
    if (sysopen(my $probe, "/dev/$device", O_RDONLY | O_EXCL)) {
        close($probe);
    } elsif ($!{EBUSY}) {
        return 1;
    }
    return any { (readlink($_) // '') =~ m{^/dev/$device(?:p\d+)?$} } glob('/proc/[0-9]*/fd/*');
}

sub locked($name, $code) {
    make_path(LOCKS);
    PVE::Tools::lock_file(LOCKS . "/$name", 300, $code);
    die $@ if $@;
}

sub wait_for_size($volume) {
    my $has_size = sub {
        my $device = device_of($volume) // return 0;
        return (attribute("/sys/block/$device", 'size') || 0) * 512 >= $volume->{size_bytes};
    };
    poke($_, 'rescan_controller') for $has_size->() ? () : controllers($volume);
    wait_for(DEVICE_TIMEOUT_S, $has_size)
        or die "ferry: this node sees no device of $volume->{size_bytes} bytes for "
        . "'$volume->{name}'; see dmesg\n";
}

# Connects to each portal that has no controller yet. One is enough.
sub connect_portals($store, $volume) {
    my $transport = checked($store->{'ferry-transport'} // 'tcp', qr/tcp|rdma/, 'the transport');
    my $nqn = checked($volume->{nqn}, qr/nqn\.[^\s,]+/, "a volume's NQN");
    my @portals = grep { $_->{protocol} eq "nvme-$transport" } $volume->{portals}->@*
        or die "ferry storage '$store->{id}': the server has no portal for NVMe over $transport\n";
    run_command(['modprobe', "nvme-$transport"]) if !-d "/sys/module/nvme_$transport";

    my @present = grep { attribute($_, 'transport') eq $transport } controllers($volume);
    for my $portal (@portals) {
        my $address = checked($portal->{address}, qr/[\w.:%-]+/a, "a portal's address");
        my $port = checked($portal->{port}, qr/\d+/a, "a portal's port");
        next if any { attribute($_, 'address') =~ /^traddr=\Q$address\E,trsvcid=$port\b/ } @present;

        # A guest's I/O waits for the server, however long that is away.
        my @command = (
            qw(nvme connect --ctrl-loss-tmo=-1 --reconnect-delay=2), "--transport=$transport",
            "--traddr=$address", "--trsvcid=$port", "--nqn=$nqn", '--hostnqn=' . host_nqn(),
        );
        eval { run_command(\@command, outfunc => sub { }); 1 }
            or warn "ferry: no path to '$volume->{name}' through $address: $@";
    }
    controllers($volume) or die "ferry: no portal of '$volume->{name}' can be reached\n";
}

sub disconnect($volume) {
    if (my @controllers = controllers($volume)) {
        my $device = device_of($volume);
        !$device || wait_for(RELEASE_TIMEOUT_S, sub { !is_in_use($device) })
            or die "ferry: '$volume->{name}' is in use on this node, as /dev/$device\n";
        poke($_, 'delete_controller') for @controllers;
        wait_for(DEVICE_TIMEOUT_S, sub { !controllers($volume) })
            or die "ferry: cannot disconnect from '$volume->{name}'; see dmesg\n";
    }
    unlink(link_path($volume->{name}));
}

# Nodes that were cloned from one image share an NQN, and revoking it would cut off the other.
sub revoke($store, $volume) {
    my $nqn = host_nqn();
    my $has_left = sub { !any { $_ eq $nqn } connected_hosts($store, $volume) };
    if (wait_for(RELEASE_TIMEOUT_S, $has_left)) {
        call($store, DELETE => url($volume, 'access', $nqn));
    } else {
        warn "ferry: $nqn is still connected to '$volume->{name}', and keeps its access; "
            . "check that each node has its own /etc/nvme/hostnqn\n";
    }
}

sub attach($store, $volume) {
    locked($volume->{name}, sub {
        my $was_attached = controllers($volume);
        call($store, PUT => url($volume, 'access', host_nqn()));
        eval { connect_portals($store, $volume); wait_for_size($volume); 1 } or do {
            my $error = $@;
            $was_attached or eval { disconnect($volume); revoke($store, $volume); 1 } or warn $@;
            die $error;
        };

        my $link = link_path($volume->{name});
        return if (readlink($link) // '') eq udev_link($volume);
        unlink($link);
        symlink(udev_link($volume), $link) or die "ferry: cannot make $link: $!\n";
    });
}

sub detach($store, $volume) {
    locked($volume->{name}, sub {
        my $was_attached = controllers($volume);
        disconnect($volume);
        revoke($store, $volume)
            if $was_attached || any { $_ eq host_nqn() } $volume->{allow}->@*;
    });
}

# It is never forced, so a volume to which another node is connected stays.
sub remove($store, $volume) {
    detach($store, $volume);
    call($store, DELETE => url($volume), after_leaving => 1, timeout => 300);
}

# ferry serves no snapshots. A node reads one through a view, which is a read-only clone of its own.
sub make_view($store, $volname, $snap) {
    my $volume = get_volume($store, $volname);
    my $snapshot = get_snapshot($store, $volume, $snap);
    my $name = ferry_name($store, $volname, $snap);
    my %labels = ('pve-view-of' => $volume->{uuid}, 'pve-snapshot-id' => $snapshot->{id});
    my $view;
    locked("$name.view", sub {
        $view = find_volume($store, $volname, $snap);
        return if $view && !any { ($view->{labels}{$_} // '') ne $labels{$_} } keys %labels;
        remove($store, $view) if $view;
        $view = create(
            $store, $name, \%labels,
            cloned_from => "$volume->{name}\@$snapshot->{name}",
            read_only => JSON::true,
        );
    });
    return $view;
}

# Proxmox does not deactivate every snapshot that it has activated.
sub remove_views($store, $volume, %labels) {
    return if !$volume->{uuid};
    for my $view (own_volumes($store, 'pve-view-of' => $volume->{uuid}, %labels)) {
        $view->{name} = checked($view->{name}, qr/[a-z0-9-]+/, "a view's name");
        eval { remove($store, $view); 1 } or warn $@;
    }
}

# Makes a volume what a template's is: read-only, with a snapshot to clone.
sub seal($store, $volume) {
    detach($store, $volume);
    my @hosts;
    wait_for(RELEASE_TIMEOUT_S, sub { !(@hosts = connected_hosts($store, $volume)) })
        or die "ferry: '$volume->{name}' is in use by @hosts\n";

    # An attempt that failed may have left a snapshot of earlier contents.
    call($store, $_ => snapshot_url($volume, TEMPLATE_SNAPSHOT)) for qw(DELETE PUT);
    change($store, $volume, read_only => JSON::true);
}

# Proxmox's interface: configuration

sub api(@) { return min(PVE::Storage::APIVER(), NEWEST_API) }

sub type(@) { return 'ferry' }

sub plugindata(@) {
    return {
        content => [{ images => 1, rootdir => 1 }, { images => 1 }],
        format => [{ raw => 1 }, 'raw'],
        'sensitive-properties' => { password => 1 },
    };
}

# All plug-ins share one set of property names, hence the prefix.
sub properties(@) {
    return {
        'ferry-ca-file' => {
            description => "The authority that has signed the certificate of ferry's API.",
            type => 'string',
            format => 'pve-storage-path',
        },
        'ferry-owner' => {
            description => "Marks this storage's volumes on the server. By default it is random.",
            type => 'string',
            pattern => '[a-z0-9]{1,32}',
        },
        'ferry-transport' => {
            description => 'The transport for NVMe.',
            type => 'string',
            enum => ['tcp', 'rdma'],
            default => 'tcp',
        },
    };
}

sub options(@) {
    my @optional =
        qw(password fingerprint ferry-ca-file ferry-transport content nodes disable shared bwlimit);
    return {
        server => {},
        port => {},
        pool => { fixed => 1 },
        'ferry-owner' => { fixed => 1, optional => 1 },
        map { $_ => { optional => 1 } } @optional,
    };
}

# If Proxmox took the storage for local, a migration would copy each disk onto itself.
sub check_config($class, $storeid, $config, $create, @rest) {
    my $checked = $class->SUPER::check_config($storeid, $config, $create, @rest);
    $checked->{shared} = 1 if $create;
    return $checked;
}

sub on_add_hook($class, $storeid, $scfg, %sensitive) {
    save_token($storeid, $sensitive{password});
    $scfg->{'ferry-owner'} //= random_hex();
    return undef;
}

sub on_update_hook($class, $storeid, $update, %sensitive) {
    save_token($storeid, $sensitive{password}) if exists $sensitive{password};
    return undef;
}

sub on_delete_hook($class, $storeid, $scfg, @) {
    unlink(token_file($storeid));
    return undef;
}

# Proxmox's interface: the storage

sub get_pool($storeid, $scfg, $cache) {
    return $cache->{ferry}{$storeid} //=
        call(store($storeid, $scfg), GET => 'pools/' . uri_escape($scfg->{pool}));
}

sub activate_storage($class, $storeid, $scfg, $cache = {}, @) {
    get_pool($storeid, $scfg, $cache);
    return 1;
}

sub status($class, $storeid, $scfg, $cache = {}, @) {
    my $pool = get_pool($storeid, $scfg, $cache);
    my ($capacity, $free, $quota, $provisioned) =
        $pool->@{qw(capacity_bytes free_bytes quota_bytes provisioned_bytes)};
    die "ferry storage '$storeid': $pool->{problem}\n" if !defined($capacity);
    return ($capacity, $free, $capacity - $free, 1) if !$quota;
    return ($quota, max(0, min($free, $quota - $provisioned)), $provisioned, 1);
}

sub list_images($class, $storeid, $scfg, $vmid = undef, $vollist = undef, @) {
    my $store = store($storeid, $scfg);
    my @images;
    for my $volume (own_volumes($store)) {
        my $volname = volname_of($store, $volume) // next;
        my ($volid, $owner) = ("$storeid:$volname", ($class->parse_volname($volname))[2]);
        next if $vollist ? !(any { $_ eq $volid } @$vollist) : $vmid && $owner != $vmid;
        push @images, {
            volid => $volid,
            vmid => $owner,
            format => 'raw',
            size => $volume->{size_bytes},
            defined($volume->{used_bytes}) ? (used => $volume->{used_bytes}) : (),
        };
    }
    return \@images;
}

# Proxmox's interface: volumes

# A clone does not depend on its template, so no name has a base in it.
sub parse_volname($class, $volname) {
    my ($name, $kind, $vmid) = $volname =~ /\A((vm|base)-(\d+)-[\w.-]{1,100})\z/a
        or die "unable to parse ferry volume name '$volname'\n";
    return ('images', $name, $vmid, undef, undef, $kind eq 'base', 'raw');
}

sub path($class, $scfg, $volname, $storeid, $snap = undef, @) {
    my ($vtype, $name, $vmid) = $class->parse_volname($volname);
    my $path = link_path(ferry_name(store($storeid, $scfg), $name, $snap || undef));
    return wantarray ? ($path, $vmid, $vtype) : $path;
}

# The base class wants the device to exist, and `qm showcmd` activates nothing.
sub qemu_blockdev_options($class, $scfg, $storeid, $volname, $machine = undef, $options = {}, @) {
    my $path = $class->path($scfg, $volname, $storeid, $options->{'snapshot-name'});
    return { driver => 'host_device', filename => $path };
}

sub volume_has_feature($class, $scfg, $feature, $storeid, $volname, $snap = undef, @) {
    my %states = (
        snapshot => [qw(current snap)],
        clone => [qw(base snap)],
        template => [qw(current)],
        copy => [qw(base current snap)],
        sparseinit => [qw(base current)],
        rename => [qw(current)],
    );
    my $state = $snap ? 'snap' : ($class->parse_volname($volname))[5] ? 'base' : 'current';
    return (any { $_ eq $state } ($states{$feature} // [])->@*) ? 1 : undef;
}

sub whole_blocks($bytes) { return int(ceil($bytes / BLOCK_BYTES)) * BLOCK_BYTES }

sub alloc_image($class, $storeid, $scfg, $vmid, $format, $volname, $size_kib, @) {
    die "unsupported format '$format'\n" if $format ne 'raw';
    $volname ||= $class->find_free_diskname($storeid, $scfg, $vmid, $format);
    die "illegal name '$volname': it has to start with 'vm-$vmid-'\n"
        if ($class->parse_volname($volname))[2] ne $vmid;

    my $store = store($storeid, $scfg);
    refuse_existing($store, $volname);
    create(
        $store, ferry_name($store, $volname), { 'pve-volume' => $volname },
        size => whole_blocks($size_kib * 1024),
        block_size => BLOCK_BYTES,
    );
    return $volname;
}

sub free_image($class, $storeid, $scfg, $volname, @) {
    my $store = store($storeid, $scfg);
    my $volume = find_volume($store, $volname) // return undef;
    remove($store, $volume);
    remove_views($store, $volume);
    return undef;
}

sub volume_size_info($class, $scfg, $storeid, $volname, @) {
    my $volume = get_volume(store($storeid, $scfg), $volname);
    my ($size, $used) =
        map { 0 + checked($_ // 0, qr/\d+/a, 'a size') } $volume->@{qw(size_bytes used_bytes)};
    return wantarray ? ($size, 'raw', $used, undef) : $size;
}

# QEMU is told next, and refuses a size that the device does not have yet.
sub volume_resize($class, $scfg, $storeid, $volname, $size, $running = 0, $snap = undef, @) {
    die "ferry cannot resize a snapshot\n" if $snap;
    my $store = store($storeid, $scfg);
    my $volume = change($store, get_volume($store, $volname), size => whole_blocks($size));
    wait_for_size($volume) if controllers($volume);
    return 1;
}

sub activate_volume($class, $storeid, $scfg, $volname, $snap = undef, @) {
    my $store = store($storeid, $scfg);
    attach($store, $snap ? make_view($store, $volname, $snap) : get_volume($store, $volname));
    return 1;
}

sub deactivate_volume($class, $storeid, $scfg, $volname, $snap = undef, @) {
    my $store = store($storeid, $scfg);
    my $volume = find_volume($store, $volname, $snap || undef) // return 1;
    $snap ? remove($store, $volume) : detach($store, $volume);
    return 1;
}

sub map_volume($class, $storeid, $scfg, $volname, $snap = undef, @) {
    my $path = $class->path($scfg, $volname, $storeid, $snap);
    $class->activate_volume($storeid, $scfg, $volname, $snap) if !-b $path;
    return $path;
}

sub rename_volume($class, $scfg, $storeid, $volname, $vmid, $target = undef, @) {
    $target ||= $class->find_free_diskname($storeid, $scfg, $vmid, 'raw');
    die "renaming neither makes nor unmakes a template\n"
        if ($class->parse_volname($target))[5] ne ($class->parse_volname($volname))[5];

    my $store = store($storeid, $scfg);
    refuse_existing($store, $target);
    rename_to($store, get_volume($store, $volname), $volname, $target);
    return "$storeid:$target";
}

# Proxmox's interface: snapshots, templates and clones

# The server does not have what a container's file system has cached.
sub volume_snapshot_needs_fsfreeze(@) { return 1 }

sub volume_snapshot($class, $scfg, $storeid, $volname, $snap, @) {
    my $store = store($storeid, $scfg);
    my $url = snapshot_url(get_volume($store, $volname), $snap);
    die "volume '$storeid:$volname' already has a snapshot '$snap'\n"
        if call($store, GET => $url, missing_ok => 1);
    call($store, PUT => $url);
    return undef;
}

sub volume_snapshot_delete($class, $scfg, $storeid, $volname, $snap, @) {
    my $store = store($storeid, $scfg);
    my $volume = get_volume($store, $volname);
    my $snapshot = call($store, GET => snapshot_url($volume, $snap), missing_ok => 1) // return 1;
    remove_views($store, $volume, 'pve-snapshot-id' => $snapshot->{id});
    call($store, DELETE => snapshot_url($volume, $snap), timeout => COPY_TIMEOUT_S);
    return 1;
}

sub volume_snapshot_info($class, $scfg, $storeid, $volname, @) {
    my $store = store($storeid, $scfg);
    my $volume = find_volume($store, $volname) // return {};
    my %info;
    for my $snapshot (list($store, url($volume, 'snapshots'), 'snapshots')) {
        my ($year, $month, $day, $hour, $minute, $second) = $snapshot->{created} =~ /(\d+)/g;
        $info{ $snapshot->{name} =~ s/\.[0-9a-f]{8}$//r } = {
            id => $snapshot->{id},
            timestamp => timegm($second, $minute, $hour, $day, $month - 1, $year),
            'virtual-size' => $snapshot->{size_bytes},
        };
    }
    return \%info;
}

sub volume_rollback_is_possible($class, $scfg, $storeid, $volname, $snap, @) {
    my $store = store($storeid, $scfg);
    get_snapshot($store, get_volume($store, $volname), $snap);
    return 1;
}

sub volume_snapshot_rollback($class, $scfg, $storeid, $volname, $snap, @) {
    my $store = store($storeid, $scfg);
    my $volume = get_volume($store, $volname);
    detach($store, $volume);
    my $answer = call(
        $store,
        POST => snapshot_url($volume, $snap, 'rollback'),
        after_leaving => 1,
        timeout => COPY_TIMEOUT_S,
    );
    warn "ferry: $_\n" for ($answer->{warnings} // [])->@*;
    return undef;
}

sub create_base($class, $storeid, $scfg, $volname, @) {
    die "volume '$storeid:$volname' is already a template's\n"
        if ($class->parse_volname($volname))[5];
    my $store = store($storeid, $scfg);
    my $base = $volname =~ s/^vm-/base-/r;
    my $volume = get_volume($store, $volname);
    refuse_existing($store, $base);
    seal($store, $volume);
    eval { rename_to($store, $volume, $volname, $base); 1 } or do {
        my $error = $@;
        eval { change($store, $volume, read_only => JSON::false) } or warn $@;
        die $error;
    };
    return $base;
}

sub clone_image($class, $scfg, $storeid, $volname, $vmid, $snap = undef, @) {
    die "only a template or a snapshot can be cloned\n"
        if !$snap && !($class->parse_volname($volname))[5];
    my $store = store($storeid, $scfg);
    my $origin = get_volume($store, $volname);
    my $clone = $class->find_free_diskname($storeid, $scfg, $vmid, 'raw');
    create(
        $store, ferry_name($store, $clone), { 'pve-volume' => $clone },
        cloned_from => "$origin->{name}\@" . snapshot_name($snap || TEMPLATE_SNAPSHOT),
    );
    return $clone;
}

# Proxmox's interface: streams

sub volume_import_formats($class, $scfg, $storeid, $volname, $snap, $base, $with_snapshots, @) {
    return defined($base) || $with_snapshots ? () : ('raw+size');
}

sub volume_export_formats($class, @arguments) { return $class->volume_import_formats(@arguments) }

sub check_stream($format, $base, $with_snapshots) {
    die "ferry's only stream is raw+size, which is whole and has no snapshots\n"
        if $format ne 'raw+size' || defined($base) || $with_snapshots;
}

sub read_exactly($file, $length) {
    my $data = '';
    while (length($data) < $length) {
        my $count = sysread($file, $data, $length - length($data), length($data));
        next if !defined($count) && $!{EINTR};
        $count or die 'ferry: cannot read: ', defined($count) ? 'the data ends early' : $!, "\n";
    }
    return $data;
}

sub write_all($file, $data) {
    for (my $done = 0; $done < length($data);) {
        $done += syswrite($file, $data, length($data) - $done, $done)
            // ($!{EINTR} ? 0 : die "ferry: cannot write: $!\n");
    }
}

sub volume_export($class, $scfg, $storeid, $stream, $volname, $format, $snap, $base, $with, @) {
    check_stream($format, $base, $with);
    my $path = $class->path($scfg, $volname, $storeid, $snap);
    my $was_active = -b $path;
    $class->activate_volume($storeid, $scfg, $volname, $snap);
    my $error = eval {
        sysopen(my $disk, $path, O_RDONLY) or die "ferry: cannot open $path: $!\n";
        my $size = sysseek($disk, 0, SEEK_END);
        sysseek($disk, 0, SEEK_SET);
        PVE::Storage::Plugin::write_common_header($stream, $size);
        for (my $left = $size; $left > 0; $left -= COPY_BYTES) {
            write_all($stream, read_exactly($disk, min($left, COPY_BYTES)));
        }
        '';
    } // $@;
    $was_active or eval { $class->deactivate_volume($storeid, $scfg, $volname, $snap) } or warn $@;
    die $error if $error;
    return undef;
}

# A new volume reads as zeros, so skipping those keeps it thin.
sub fill($path, $stream, $size) {
    sysopen(my $disk, $path, O_WRONLY) or die "ferry: cannot open $path: $!\n";
    for (my $offset = 0; $offset < $size; $offset += COPY_BYTES) {
        my $data = read_exactly($stream, min($size - $offset, COPY_BYTES));
        next if $data !~ /[^\0]/;
        sysseek($disk, $offset, SEEK_SET) or die "ferry: cannot seek in $path: $!\n";
        write_all($disk, $data);
    }
    die "ferry: the stream is longer than its header says\n" if sysread($stream, my $more, 1);
    $disk->sync() && close($disk) or die "ferry: cannot write to $path: $!\n";
}

# It needs no lock: of two that choose the same name, ferry refuses the second.
sub volume_import(
    $class, $scfg, $storeid, $stream, $volname, $format, $snap, $base, $with, $may_rename = 0, @
) {
    check_stream($format, $base, $with);
    my $store = store($storeid, $scfg);
    my ($vmid, $is_base) = ($class->parse_volname($volname))[2, 5];
    if ($may_rename && find_volume($store, $volname)) {
        $volname = $class->find_free_diskname($storeid, $scfg, $vmid, 'raw');
        $volname =~ s/^vm-/base-/ if $is_base;
    }

    my $size = unpack('Q<', read_exactly($stream, 8));
    $class->alloc_image($storeid, $scfg, $vmid, 'raw', $volname, $size / 1024);
    eval {
        my $volume = get_volume($store, $volname);
        attach($store, $volume);
        fill(link_path($volume->{name}), $stream, $size);
        $is_base ? seal($store, $volume) : detach($store, $volume);
        1;
    } or do {
        my $error = $@;
        eval { $class->free_image($storeid, $scfg, $volname); 1 } or warn $@;
        die $error;
    };
    return "$storeid:$volname";
}

1;
