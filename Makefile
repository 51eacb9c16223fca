# A front to Meson. Packagers can use `meson setup` directly, which installs no packages.

PREFIX ?= /usr/local
ARGS ?= demo=mem:1G
FUZZ_SECONDS ?= 600
# Debian's own, because that is the one for which its packages are installed.
PYTHON ?= /usr/bin/python3
AS_ROOT := $(filter 0,$(shell id -u))
# Test files that run at once. Most tests wait more than they compute, and three of the files only
# wait for the lab, clang-tidy and the packaging. Only root can give each file its own ports.
WORKERS ?= $(if $(AS_ROOT),5,0)

.PHONY: all run test test-builds test-adapters test-service test-blktests test-proxmox lint format fuzz soak bench bench-against install deb clean
.NOTPARALLEL:

all: build/build.ninja
	@ninja -C build

build/build.ninja:
	@scripts/packages build
	meson setup build

build/asan/build.ninja:
	CC=clang meson setup build/asan -Dwerror=true -Dtests=true -Dfuzzers=true -Doptimization=1 \
		-Db_sanitize=address,undefined -Db_lundef=false -Dc_args=-fno-sanitize-recover=all

build/tsan/build.ninja:
	CC=clang meson setup build/tsan -Doptimization=1 -Db_sanitize=thread -Db_lundef=false

run: all
	@exec build/ferry serve $(ARGS)

test-builds:
	@scripts/packages test
	@$(MAKE) --no-print-directory build/build.ninja build/asan/build.ninja build/tsan/build.ninja
	@meson configure build -Dwerror=true -Dtests=true
	@meson configure build/tsan -Dtests=true
	ninja -C build
	ninja -C build/asan
	ninja -C build/tsan ferry tests/faulty_ferry

# A whole run sets the lab up beside the builds. If that fails, the lab's tests retry and report it.
test:
	@scripts/packages test
	@$(if $(TESTS),,$(if $(AS_ROOT),tests/lab/setup &)) \
		$(MAKE) --no-print-directory test-builds; status=$$?; wait; exit $$status
	@$(PYTHON) -m pytest -q --numprocesses=$(WORKERS) --dist=loadfile tests $(TESTS)

# As root. It boots the lab once for each adapter profile.
test-adapters: test-builds
	@ADAPTERS=1 $(PYTHON) -m pytest -q tests/lab $(TESTS)

# As root. It boots the package under systemd, in a Debian root that it keeps in build/service.
test-service: deb
	@scripts/packages service
	@$(PYTHON) -m pytest -q tests/service $(TESTS)

# As root. BLKTESTS names a checkout of blktests that has been built.
test-blktests: all
	@test -x '$(BLKTESTS)/check' || { echo 'usage: make test-blktests BLKTESTS=PATH' >&2; exit 2; }
	@scripts/packages blktests
	@tests/lab/setup
	LAB_ARGUMENT='$(abspath $(BLKTESTS))' LAB_SECONDS=7200 tests/lab/run tests/blktests/guest.sh

# As root. PVE_STORAGE names a checkout of Proxmox's pve-storage, and PVE_COMMON one of pve-common.
PVE_COMMON ?= $(PVE_STORAGE)/../pve-common
test-proxmox: all
	@test -f '$(PVE_STORAGE)/src/PVE/Storage.pm' -a -f '$(PVE_COMMON)/src/PVE/Tools.pm' || \
		{ echo 'usage: make test-proxmox PVE_STORAGE=PATH [PVE_COMMON=PATH]' >&2; exit 2; }
	@scripts/packages proxmox
	@tests/lab/setup
	tests/proxmox/run '$(PVE_STORAGE)' '$(PVE_COMMON)'

lint: test-builds
	@ANALYZER_STEPS=225000 $(PYTHON) -m pytest -q tests/test_lint.py

format:
	git ls-files -z '*.[ch]' | xargs -0 clang-format -i

fuzz: test-builds
	for name in $(patsubst tests/fuzz/%.c,%,$(wildcard tests/fuzz/fuzz_*.c)); do \
		mkdir -p build/corpus/$$name && \
		build/asan/tests/$$name -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/ \
			build/corpus/$$name tests/samples || exit; \
	done

soak: test-builds
	@SOAK=1 $(PYTHON) -m pytest -q tests -k soak $(TESTS)

bench: all
	@scripts/packages bench
	ninja -C build bench/ceiling bench/hosts bench/no_uring bench/streams
	@$(PYTHON) bench/blocks.py $(BENCH)
	@$(PYTHON) bench/sockets.py $(SOCKETS)
	@$(PYTHON) bench/cluster.py
	@$(PYTHON) bench/scale.py
	@$(PYTHON) bench/provision.py
	@$(PYTHON) bench/upgrade.py
	@$(PYTHON) bench/snapshots.py
	@$(PYTHON) bench/backup.py
	@$(PYTHON) bench/snapshot_reads.py
	@$(PYTHON) bench/clones.py
	@$(PYTHON) bench/ceph.py
	@$(PYTHON) bench/guard.py

bench-against: all
	@scripts/packages bench
	ninja -C build bench/hosts bench/no_uring
	@$(PYTHON) bench/against.py '$(BASELINE)' $(BENCH)

install: build/build.ninja
	meson configure build --prefix '$(PREFIX)'
	DESTDIR='$(DESTDIR)' meson install -C build

# From a copy, because dpkg writes beside the sources.
deb:
	@scripts/packages deb
	rm -rf build/deb build/*.deb && mkdir -p build/deb/ferry
	tar -c --exclude=./build --exclude=./.git . | tar -x -C build/deb/ferry
	cd build/deb/ferry && dpkg-buildpackage --no-sign --build=binary
	mv build/deb/*.deb build/ && rm -rf build/deb

clean:
	rm -rf build
