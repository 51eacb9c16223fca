# What needs no NVMe host. The contents of a volume are read and written in the server's files.
use v5.36;

use Harness;
use PVE::Tools qw(file_get_contents);
use Test::More;

sub contents($volid) { return unpack('Z*', file_get_contents(served($volid)->{source}, 8 << 20)) }

sub snapshots($volid) { return [sort keys pve(volume_snapshot_info => $volid)->%*] }

sub remove_storage($storeid) { PVE::API2::Storage::Config->delete({ storage => $storeid }) }

check configuration => sub {
    ok(${^TAINT}, 'taint mode is on');
    my $file = '/etc/pve/priv/storage/fast.pw';
    unlike(file_get_contents('/etc/pve/storage.cfg'), qr/\Q$TOKEN/, 'storage.cfg has no token');
    is((stat $file)[2] & 0777, 0600, 'its own file is private');
    set_storage('fast', password => 'a-token-that-is-wrong');
    refused(sub { volids() }, qr/\A(?!.*is-wrong).*token/s, 'a wrong token is refused, unnamed');
    refused(sub { set_storage('fast', password => "$TOKEN\r\nA: b") }, qr/malformed/, 'two lines');
    set_storage('fast', password => $TOKEN, shared => 0);
    refused(sub { set_storage('fast', 'ferry-owner' => 'x') }, qr/fixed|not defined/, 'the owner');
    refused(sub { add_storage('bad', pool => 'none') }, qr/none/, 'an unknown pool');
    refused(sub { add_storage('bad', password => undef) }, qr/--password/, 'no token');
    ok(!-e '/etc/pve/priv/storage/bad.pw', 'a refused storage leaves no token');

    add_storage('small', pool => 'small');
    alloc(100, undef, 4096, 'small');
    my $info = pve('storage_info');
    ok($info->{fast}{active} && $info->{fast}{shared} && $info->{fast}{avail}, 'active and shared');
    is_deeply([$info->{small}->@{qw(total used avail)}], [16 << 20, 4 << 20, 12 << 20], 'a quota');
    refused(sub { alloc(100, undef, 16384, 'small') }, qr/quota/, 'which holds');
    remove_storage('small');
};

check tls => sub {
    my %by_authority = (fingerprint => undef, 'ferry-ca-file' => "$FOLDER/api.crt");
    my %wrong = (
        'another fingerprint' => { fingerprint => fingerprint('other') },
        'despite an authority' => { %by_authority, fingerprint => fingerprint('other') },
        'another authority' => { %by_authority, 'ferry-ca-file' => "$FOLDER/other.crt" },
        'another host name' => { %by_authority, server => '127.0.0.1' },
        "the system's authorities" => { fingerprint => undef },
    );
    refused(sub { add_storage('tls', $wrong{$_}->%*) }, qr/verif/, $_) for sort keys %wrong;
    for my $right (\%by_authority, { server => '127.0.0.1', fingerprint => lc fingerprint() }) {
        ok(add_storage('tls', %$right), 'the right one is accepted');
        remove_storage('tls');
    }
};

check volumes => sub {
    my @disks = (alloc(100), alloc(100, undef, 528), alloc(1000));
    is_deeply(\@disks, [map { "fast:vm-$_" } qw(100-disk-0 100-disk-1 1000-disk-0)], 'names');
    is(scalar pve(volume_size_info => $disks[1]), 528 << 10, 'an EFI disk has its exact size');
    is_deeply(volids('fast', 100), [@disks[0, 1]], 'a list by guest');
    is_deeply(volids('fast', undef, [$disks[2]]), [$disks[2]], 'a list by ID');
    {
        my $request = \&HTTP::Tiny::request;
        no warnings 'redefine';
        local *HTTP::Tiny::request = sub($client, $method, $url, @rest) {
            return $request->($client, $method, $url =~ s/\?/?limit=1&/r, @rest);
        };
        is_deeply(volids(), \@disks, 'a list of several pages');
    }
    is(scalar(pve(volume_list => 'fast', undef, 'images')->@*), 3, 'a list of content');
    is(pve(qemu_blockdev_options => $disks[0], '10.0', {})->{driver}, 'host_device', 'for QEMU');
    refused(sub { alloc(100, 'vm-100-disk-0') }, qr/already exists/, 'a name that is taken');
    refused(sub { alloc(100, 'vm-101-disk-0') }, qr/illegal name/, "another guest's name");
    refused(sub { alloc(100, 'vm-100-a/../b') }, qr/unable to parse/, 'a path');
    refused(sub { pve(vdisk_alloc => 'fast', 100, 'qcow2', undef, 4) }, qr/format/, 'qcow2');

    pve(volume_resize => $disks[0], 8 << 20, 0);
    is(served($disks[0])->{size_bytes}, 8 << 20, 'it grows');
    refused(sub { pve(volume_resize => $disks[0], 1 << 20, 0) }, qr/PATCH/, 'but does not shrink');
    pve(vdisk_free => $_) for @disks, $disks[0];
    is(api(GET => 'pools/tank')->{volumes}, 0, 'freeing removes them, and can be repeated');
};

check ownership => sub {
    my @alike = map { alloc(100, "vm-100-state-$_") } qw(a_b a-b A_b), map { 'x' x 60 . $_ } 1, 2;
    pve(vdisk_free => shift @alike);
    is_deeply([sort(volids()->@*)], [sort @alike], 'names that ferry would fold stay apart');

    # Another cluster has a storage of the same ID.
    add_storage('twin');
    my $owner = PVE::Storage::config()->{ids}{twin}{'ferry-owner'};
    my $volid = alloc(100, undef, 4096, 'twin');
    my $uuid = served($volid)->{uuid};
    remove_storage('twin');
    add_storage('twin');
    is_deeply(volids('twin'), [], "another cluster's volume is not listed");
    pve(vdisk_free => alloc(100, undef, 4096, 'twin'));
    remove_storage('twin');
    add_storage($_, 'ferry-owner' => $owner) for qw(twin copied);
    pve(vdisk_free => alloc(100, undef, 4096, 'copied'));
    is_deeply([volids('twin'), served($volid)->{uuid}], [[$volid], $uuid], 'its owner finds it');

    api(PATCH => 'volumes/' . served($volid)->{name}, { labels => { 'pve-owner' => undef } });
    refused(sub { pve(vdisk_free => $volid) }, qr/does not belong/, 'a name alone is not enough');
    remove_storage($_) for qw(twin copied);
};

check snapshots => sub {
    my $volid = alloc(100);
    pve(volume_snapshot => $volid, $_) for qw(snap Snap a_b a-b);
    refused(sub { pve(volume_snapshot => $volid, 'snap') }, qr/already has/, 'a taken name');
    pve(volume_snapshot_delete => $volid, $_) for qw(SNAP a-b);
    is_deeply(snapshots($volid), [qw(Snap a_b snap)], 'case and punctuation count');
    refused(sub { pve(volume_snapshot_rollback => $volid, 'SNAP') }, qr/SNAP/, 'in a rollback');
    is(pve(vdisk_clone => $volid, 101, 'Snap'), 'fast:vm-101-disk-0', 'a snapshot is cloned');
    ferry('remove-snapshot', '--keep-bookmark', served($volid)->{name} . '@snap');
    refused(sub { pve(volume_rollback_is_possible => $volid, 'snap') }, qr/no data/, 'a bookmark');
};

check templates => sub {
    my $volid = alloc(100);
    open(my $file, '+<', served($volid)->{source}) or die $!;
    syswrite($file, 'golden');
    refused(sub { pve(vdisk_clone => $volid, 101) }, qr/only a template/, 'a disk is not cloned');
    my $base = pve(vdisk_create_base => $volid);
    ok($base eq 'fast:base-100-disk-0' && served($base)->{read_only}, 'a template is read-only');
    ok(pve(volume_has_feature => 'clone', $base), 'it can be cloned');
    ok(!pve(volume_has_feature => $_, $base), "it has no $_") for qw(template rename replicate);
    is(alloc(100), 'fast:vm-100-disk-1', 'its number stays taken');
    my $clone = pve(vdisk_clone => $base, 101);
    pve(vdisk_free => $base);
    ok(contents($clone) eq 'golden' && !served($clone)->{read_only}, 'a clone outlasts it');
};

check renaming => sub {
    my ($volid, $other) = (alloc(100), alloc(101));
    my $uuid = served($volid)->{uuid};
    refused(sub { pve(rename_volume => $volid, 101, 'vm-101-disk-0') }, qr/exists/, 'a taken name');
    my $renamed = pve(rename_volume => $volid, 101);
    is_deeply([$renamed, served($renamed)->{uuid}], ['fast:vm-101-disk-1', $uuid], 'the same disk');
    is(alloc(100), $volid, 'the old name is free');

    # The caller dies at each of a rename's three changes in turn.
    my $request = \&HTTP::Tiny::request;
    for my $step (1 .. 3) {
        my ($from, $count) = (alloc(200 + $step), 0);
        no warnings 'redefine';
        local *HTTP::Tiny::request = sub(@arguments) {
            die "killed\n" if $arguments[1] eq 'PATCH' && ++$count == $step;
            return $request->(@arguments);
        };
        local $SIG{__WARN__} = sub { };
        my $known = eval { pve(rename_volume => $from, 300 + $step) } // $from;
        is_deeply([map { volids('fast', $_ + $step)->@* } 200, 300], [$known], "cut at $step");
    }
};

check retries => sub {
    stop_server('KILL');
    start_server(1);
    my $volid = alloc(100);
    is_deeply(volids(), [$volid], 'a call waits for a server that restarts');

    {
        local $SIG{ALRM} = sub { stop_server('KILL'); start_server(0.1) };
        signal_server('STOP');
        alarm 1;
        is_deeply(volids(), [$volid], 'and for one that dies during the call');
    }
    {
        local $SIG{ALRM} = sub { die "got lock timeout\n" };
        signal_server('STOP');
        alarm 1;
        refused(sub { volids() }, qr/got lock timeout/, "Proxmox's timeout ends a call");
        signal_server('CONT');
    }

    # The first answer to every change is lost after the server has acted.
    my ($request, $is_lost) = (\&HTTP::Tiny::request);
    {
        no warnings 'redefine';
        local *HTTP::Tiny::request = sub(@arguments) {
            my $response = $request->(@arguments);
            return $response if $arguments[1] eq 'GET' || !($is_lost = !$is_lost);
            return { status => 599, content => "Unexpected end of stream\n" };
        };
        my $new = alloc(101);
        pve(volume_snapshot => $new, 'one');
        pve(volume_snapshot_rollback => $new, 'one');
        pve(vdisk_clone => pve(vdisk_create_base => pve(rename_volume => $new, 102)), 103);
        pve(vdisk_free => $volid);
    }
    is_deeply(volids(), [qw(fast:base-102-disk-0 fast:vm-103-disk-0)], 'lost answers do no harm');

    stop_server();
    refused(sub { volids() }, qr/Could not connect/, 'a server that stays away is reported');
    start_server();
};

done_testing();
