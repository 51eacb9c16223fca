# What both suites share: a real ferry on the loopback, and Proxmox's modules configured for it.
package Harness;

use v5.36;

use Cwd qw(getcwd);
use Exporter qw(import);
use HTTP::Tiny;
use JSON;
use Test::More;
use Time::HiRes qw(sleep);

use StandIns;
use PVE::Storage;
use PVE::API2::Storage::Config;
use PVE::Tools qw(file_get_contents file_set_contents);

our @EXPORT = qw($TOKEN $FOLDER add_storage set_storage alloc api become_node check ferry
    fingerprint pve refused served signal_server start_server stop_server volids);
our ($TOKEN, $FOLDER) = ('a-token-for-proxmox', '/run/ferry-test');

$ENV{PATH} = '/usr/sbin:/usr/bin:/sbin:/bin';
delete @ENV{qw(IFS CDPATH ENV BASH_ENV)};
my ($program) = (getcwd() . '/build/ferry') =~ /(.*)/;
my ($suite) = $0 =~ /(\w+)\.t$/;
my ($parent, $server) = ($$);

# Calls a function of PVE::Storage with the present configuration.
sub pve($function, @arguments) {
    return PVE::Storage->can($function)->(PVE::Storage::config(), @arguments);
}

sub alloc($vmid, $name = undef, $kib = 4096, $storeid = 'fast') {
    return pve(vdisk_alloc => $storeid, $vmid, 'raw', $name, $kib);
}

sub volids($storeid = 'fast', @filters) {
    return [map { $_->{volid} } pve(vdisk_list => $storeid, @filters)->{$storeid}->@*];
}

# Calls ferry past the plug-in.
sub api($method, $path, $body = undef) {
    state $client =
        HTTP::Tiny->new(verify_SSL => 1, SSL_options => { SSL_ca_file => "$FOLDER/api.crt" });
    my %request = (headers => { Authorization => "Bearer $TOKEN" });
    $request{content} = encode_json($body) if $body;
    my $response = $client->request($method, "https://localhost:8443/v1/$path", \%request);
    $response->{success} or die "$method $path: $response->{content}";
    my ($text) = ($response->{content} || '{}') =~ /(.*)/s;
    return decode_json($text);
}

# What ferry says about one of Proxmox's volumes.
sub served($volid) {
    my ($storeid, $volname) = split(/:/, $volid);
    return api(GET => "volumes?label=pve-storage=$storeid&label=pve-volume=$volname")->{volumes}[0];
}

sub ferry(@arguments) {
    PVE::Tools::run_command([$program, 'ctl', '--state-dir', "$FOLDER/state", @arguments],
        outfunc => sub { });
}

sub start_server($delay = 0) {
    $server = fork() // die "fork: $!";
    if (!$server) {
        sleep $delay;
        open(STDOUT, '>>', "$FOLDER/log") && open(STDERR, '>&', \*STDOUT) or die "log: $!";
        exec($program, qw(serve --config), "$FOLDER/ferry.yaml", '--state-dir', "$FOLDER/state");
    }
    return if $delay;
    for (1 .. 300) { eval { api(GET => 'pools') } ? return : sleep 0.1 }
    die "ferry does not answer: $@";
}

sub signal_server($signal) { kill($signal, $server) }

sub stop_server($signal = 'TERM') {
    signal_server($signal);
    waitpid($server, 0);
    undef $server;
}

END { local $?; stop_server('KILL') if $server && $$ == $parent }

sub fingerprint($name = 'api') {
    return (`openssl x509 -in $FOLDER/$name.crt -noout -sha256 -fingerprint` =~ /=(\S+)/)[0];
}

# These are the handlers behind `pvesm add` and `pvesm set`. An undef leaves a default out.
sub add_storage($storeid, %options) {
    %options = (
        storage => $storeid, type => 'ferry', server => 'localhost', port => 8443, pool => 'tank',
        password => $TOKEN, fingerprint => fingerprint(), %options,
    );
    delete @options{ grep { !defined($options{$_}) } keys %options };
    PVE::API2::Storage::Config->create(\%options);
}

sub set_storage($storeid, %options) {
    PVE::API2::Storage::Config->update({ storage => $storeid, %options });
}

# Gives this machine the NVMe identity of that node, and returns its NQN.
sub become_node($number) {
    my $id = "5d0c1b7e-52a4-4b58-9c1e-00000000000$number";
    file_set_contents('/etc/nvme/hostid', "$id\n");
    file_set_contents('/etc/nvme/hostnqn', "nqn.2014-08.org.nvmexpress:uuid:$id\n");
    return "nqn.2014-08.org.nvmexpress:uuid:$id";
}

sub refused($code, $pattern, $what) {
    local $Test::Builder::Level = $Test::Builder::Level + 1;
    my $said = '';
    local $SIG{__WARN__} = sub($warning) { $said .= $warning };
    $said = eval { $code->(); 1 } ? 'it succeeded' : "$said$@";
    like($said, $pattern, $what);
    fail('the token is in an error') if $said =~ /\Q$TOKEN/;
}

# A group of checks, in which a warning fails. It starts and ends with an empty server.
sub check($name, $code) {
    return if "$suite/$name" !~ ($ENV{LAB_ONLY} || '.');
    subtest "$suite/$name" => sub {
        local $SIG{__WARN__} = sub($warning) { fail("warning: $warning") };
        eval { $code->(); 1 } or fail("died: $@");
        become_node(1);
        system('nvme', 'disconnect-all') if $suite eq 'attach';
        api(DELETE => "volumes/$_->{name}?force=true") for api(GET => 'volumes')->{volumes}->@*;
    };
}

for my $name (qw(api other)) {
    system("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            . "-keyout $FOLDER/$name.key -out $FOLDER/$name.crt -subj /CN=$name "
            . "-addext subjectAltName=DNS:localhost 2>>$FOLDER/log") == 0
        or die 'openssl failed';
}
mkdir "$FOLDER/$_" for qw(tank small);
file_set_contents("$FOLDER/tokens", "$TOKEN name=proxmox\n", 0600);
my $addresses = $suite eq 'attach' ? '127.0.0.1, 192.0.2.2' : '127.0.0.1';
file_set_contents("$FOLDER/ferry.yaml", <<"YAML");
listen: [$addresses]
pools: [{name: tank, path: tank}, {name: small, path: small, quota: 16M}]
api: {listen: "127.0.0.1:8443", token-file: tokens, cert-file: api.crt, key-file: api.key}
YAML
file_set_contents('/etc/pve/storage.cfg', "dir: local\n\tpath /var/lib/vz\n\tdisable\n");
become_node(1);
start_server();
add_storage('fast');

1;
