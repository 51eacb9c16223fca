# Stand-ins for the modules that need a Proxmox cluster. Everything else is Proxmox's own.
package StandIns;

use v5.36;

# Proxmox's storage modules load these, but the tests reach nothing in them.
BEGIN {
    $INC{"PVE/$_.pm"} = __FILE__
        for qw(APIClient/LWP Cluster DataCenterConfig RADOS RPCEnvironment SSHInfo);
}

# The cluster's file system, as plain files in /etc/pve.
package PVE::Cluster;

use Exporter qw(import);
use PVE::Tools;

our @EXPORT_OK = qw(cfs_register_file cfs_read_file cfs_write_file cfs_lock_file);
my %formats;

sub cfs_register_file($name, $parse, $write = undef) { $formats{$name} = [$parse, $write] }

sub cfs_read_file($name) {
    my $path = "/etc/pve/$name";
    return $formats{$name}[0]->($path, -e $path ? PVE::Tools::file_get_contents($path) : '');
}

sub cfs_write_file($name, $data, @) {
    PVE::Tools::file_set_contents("/etc/pve/$name", $formats{$name}[1]->("/etc/pve/$name", $data));
}

sub cfs_lock_file($name, $timeout, $code, @arguments) {
    return PVE::Tools::lock_file("/run/lock/cfs-$name", $timeout, $code, @arguments);
}

sub cfs_lock_storage($storeid, @rest) { return cfs_lock_file("storage-$storeid", @rest) }

sub get_vmlist() { return { ids => {} } }

# Removing a storage removes its permissions, of which there are none.
sub PVE::AccessControl::remove_storage_access($storeid) { }

1;
