# What needs Linux's NVMe host and udev. It runs in the lab's guest.
use v5.36;

use Fcntl qw(O_RDWR);
use Harness;
use PVE::Tools qw(file_get_contents file_read_firstline file_set_contents run_command);
use Test::More;

sub activate($volid, $snap = undef) {
    pve(activate_volumes => [$volid], $snap);
    return scalar pve(path => $volid, $snap);
}

sub deactivate($volid, $snap = undef) { pve(deactivate_volumes => [$volid], $snap) }

sub open_disk($path) {
    sysopen(my $disk, $path, O_RDWR) or die "$path: $!";
    return $disk;
}

sub stamp($path, $text) {
    my $disk = open_disk($path);
    syswrite($disk, pack('Z512', $text)) && $disk->sync() or die "$path: $!";
}

sub stamp_of($path) {
    open(my $disk, '<:raw', $path) or die "$path: $!";
    sysread($disk, my $data, 512) or die "$path: $!";
    return unpack('Z512', $data);
}

sub transports() { return [map { file_read_firstline($_) } glob('/sys/class/nvme/*/transport')] }

check attach => sub {
    my $path = pve(path => 'fast:vm-100-cloudinit');
    my $volid = alloc(100, 'vm-100-cloudinit');
    is(activate($volid), $path, 'the path is known before the volume exists');
    like($path, qr{^/dev/disk/by-id/}, 'it is by ID');
    activate($volid);
    is_deeply(transports(), [qw(tcp tcp)], 'one controller for each portal, also when repeated');
    is_deeply(served($volid)->{allow}, [become_node(1)], 'only this node is granted');
    stamp($path, 'hello');
    is(stamp_of(served($volid)->{source}), 'hello', "a write reaches the server's file");

    my $disk = open_disk($path);
    refused(sub { pve(vdisk_free => $volid) }, qr/in use on this node/, 'an open disk stays');
    pve(volume_resize => $volid, 8 << 20, 1);
    is(0 + sysseek($disk, 0, 2), 8 << 20, 'an open disk has grown when the resize returns');
    stop_server('KILL');
    start_server();
    stamp($path, 'later');
    is(stamp_of(served($volid)->{source}), 'later', 'a write outlasts a restart');
    close($disk);

    deactivate($volid);
    is_deeply([transports(), served($volid)->{allow}, !!-l $path], [[], [], ''], 'nothing is left');
};

# One kernel plays both nodes, under two host NQNs. The target uses RDMA, because nvme-cli declines
# a second connection to a portal. No RDMA device has the loopback's address, so one portal fails.
check migration => sub {
    my $volid = alloc(100);
    my $source = become_node(1);
    stamp(activate($volid), 'running');
    pve(volume_snapshot => $volid, 'one');
    my $target = become_node(2);
    set_storage('fast', 'ferry-transport' => 'rdma');
    {
        local $SIG{__WARN__} = sub($text) { like($text, qr/no path .* 127.0.0.1/, 'one fails') };
        activate($volid);
    }
    set_storage('fast', delete => 'ferry-transport');
    is_deeply([sort(transports()->@*)], [qw(rdma tcp tcp)], 'both are attached');
    is_deeply([sort(served($volid)->{allow}->@*)], [$source, $target], 'both are granted');

    become_node(1);
    deactivate($volid);
    my $volume = served($volid);
    is_deeply($volume->{allow}, [$target], 'the source revokes only itself');
    refused(sub { pve(vdisk_free => $volid) }, qr/DELETE.*in use by/, 'it cannot free the disk');
    refused(sub { pve(volume_snapshot_rollback => $volid, 'one') }, qr/in use by/, 'nor roll back');
    refused(sub { pve(vdisk_create_base => $volid) }, qr/in use by/, 'nor make it a template');

    become_node(2);
    stamp("/dev/disk/by-id/nvme-uuid.$volume->{uuid}", 'migrated');
    is(stamp_of($volume->{source}), 'migrated', 'the target goes on');
    pve(vdisk_free => $volid);
    is_deeply([transports(), volids()], [[], []], 'freeing detaches');
};

check snapshots => sub {
    my $volid = alloc(100);
    my $path = activate($volid);
    for my $snap (qw(Snap snap)) {
        stamp($path, $snap);
        pve(volume_snapshot => $volid, $snap);
    }
    stamp($path, 'present');
    my $view = activate($volid, 'snap');
    is(stamp_of($view), 'snap', 'a snapshot can be read');
    ok(!eval { stamp($view, 'changed'); 1 }, 'but not written');
    is_deeply(volids(), [$volid], 'its view is not listed');
    pve(volume_snapshot_delete => $volid, 'snap');
    is(api(GET => 'pools/tank')->{volumes}, 1, 'and goes with the snapshot');
    pve(volume_snapshot_rollback => $volid, 'Snap');
    is(stamp_of(activate($volid)), 'Snap', 'an attached disk is rolled back');

    my $renamed = pve(rename_volume => $volid, 101);
    is(stamp_of(scalar pve(path => $renamed)), 'Snap', 'the path follows a rename');
    my $base = pve(vdisk_create_base => $renamed);
    is(stamp_of(activate($base)), 'Snap', 'a template can be read');
};

check streams => sub {
    my $data = pack('Z1048576 x1048576 Z1024', 'first', 'last');
    my $stream = pack('Q<', length($data)) . $data;
    my $import = sub($bytes, $volid, $may_rename) {
        file_set_contents("$FOLDER/in", $bytes);
        open(my $in, '<:raw', "$FOLDER/in") or die $!;
        return pve(volume_import => $in, $volid, 'raw+size', undef, undef, 0, $may_rename);
    };
    my $taken = alloc(100);
    refused(sub { $import->($stream, $taken, 0) }, qr/already exists/, 'nothing is overwritten');
    my $volid = $import->($stream, $taken, 1);
    is($volid, 'fast:vm-100-disk-1', 'an import may take another name');
    refused(sub { $import->(substr($stream, 0, -1), $taken, 1) }, qr/ends early/, 'a cut stream');
    is_deeply(volids(), [$taken, $volid], 'leaves no volume');

    open(my $out, '>:raw', "$FOLDER/out") or die $!;
    pve(volume_export => $out, $volid, 'raw+size', undef, undef, 0);
    ok(file_get_contents("$FOLDER/out", 4 << 20) eq $stream, 'an export gives the same stream');
    is_deeply(transports(), [], 'nothing stays attached');
};

check container => sub {
    my $volid = alloc(100);
    my $path = pve(map_volume => $volid);
    run_command($_) for [qw(modprobe ext4)], [qw(mkfs.ext4 -q), $path], ['mount', $path, '/mnt'];
    refused(sub { deactivate($volid) }, qr/in use on this node/, 'a mounted disk stays attached');
    run_command([qw(umount /mnt)]);
    deactivate($volid);
    is_deeply(transports(), [], 'until it is unmounted');
};

done_testing();
