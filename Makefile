# Installation, and the suites that need more than Rust. `make help` lists the targets.
# A suite installs what it needs through tests/need; SHORT=1 runs its short form.

PREFIX ?= /usr/local
LIBDIR = $(PREFIX)/lib
CARGO ?= cargo
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
PROFILE = release
BUILT := $(TARGET_DIR)/$(PROFILE)
export SHORT

# Naming the whole workspace, and a test, keeps the features of `make test`, so its build is reused.
SUITE = $(CARGO) test --locked --workspace --test
BUILD_debug = $(CARGO) build --locked --workspace --lib --bin tagwire --test command
BUILD_release = $(CARGO) build --release --locked -p $1

.PHONY: all
all: command provider psm2 ompi-if-possible ## Build everything that `install` installs

.PHONY: install
install: install-command install-manual install-provider install-psm2 install-ompi-if-possible ## Install under PREFIX and LIBDIR (and DESTDIR)

SHARE = $(DESTDIR)$(PREFIX)/share
COMMANDS = run info inspect trace bench env psm2
.PHONY: uninstall
uninstall: ## Remove all that `install` put under the same PREFIX and LIBDIR
	rm -f "$(DESTDIR)$(PREFIX)/bin/tagwire" "$(DESTDIR)$(LIBDIR)/libfabric/libtagwire-fi.so" \
	    "$(DESTDIR)$(LIBDIR)/tagwire/libpsm2.so.2" "$(DESTDIR)$(LIBDIR)"/tagwire/openmpi-*/mca_pml_tagwire.so \
	    "$(DESTDIR)$(PREFIX)/include/rdma/fi_ext_tagwire.h" \
	    "$(SHARE)/tagwire/lib" "$(SHARE)/man/man1/tagwire.1" $(COMMANDS:%="$(SHARE)/man/man1/tagwire-%.1") \
	    "$(SHARE)/bash-completion/completions/tagwire" "$(SHARE)/zsh/site-functions/_tagwire" \
	    "$(SHARE)/fish/vendor_completions.d/tagwire.fish"
	for folder in "$(DESTDIR)$(LIBDIR)"/tagwire/openmpi-* "$(DESTDIR)$(LIBDIR)/tagwire" "$(SHARE)/tagwire"; do \
	    [ ! -d "$$folder" ] || rmdir --ignore-fail-on-non-empty "$$folder"; \
	done

DEB = $(TARGET_DIR)
.PHONY: deb
deb: ## Build a Debian package, in target/ or as the file DEB
	rm -rf "$(TARGET_DIR)/deb"
	$(MAKE) install DESTDIR="$(TARGET_DIR)/deb" PREFIX=/usr MPICC=mpicc.openmpi \
	    LIBDIR="/usr/lib/$$(dpkg-architecture -qDEB_HOST_MULTIARCH)"
	api/rust/build-deb "$(TARGET_DIR)/deb" "$(DEB)"

.PHONY: help
help: ## List these targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 16

# The link tells the command where the libraries are, wherever the whole tree is moved.
.PHONY: command install-command install-manual
command:
	$(call BUILD_$(PROFILE),tagwire)
install-command: command
	install -D -m 755 "$(BUILT)/tagwire" "$(DESTDIR)$(PREFIX)/bin/tagwire"
	rm -f "$(SHARE)/tagwire/lib"
ifneq ($(LIBDIR),$(PREFIX)/lib)
	umask 022 && mkdir -p "$(SHARE)/tagwire" "$(DESTDIR)$(LIBDIR)"
	ln -sr "$(DESTDIR)$(LIBDIR)" "$(SHARE)/tagwire/lib"
endif
install-manual: command
	umask 022 && "$(BUILT)/tagwire" manual "$(SHARE)"

.PHONY: provider install-provider
provider:
	$(call BUILD_$(PROFILE),tagwire-ofi)
install-provider: provider
	install -D -m 755 "$(BUILT)/libtagwire_fi.so" "$(DESTDIR)$(LIBDIR)/libfabric/libtagwire-fi.so"
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include/rdma" api/ofi/include/rdma/fi_ext_tagwire.h

# Only the C linker gives the symbols their version. A thread of ours may outlive a dlclose.
.PHONY: psm2 install-psm2
psm2:
	$(call BUILD_$(PROFILE),tagwire-psm2)
	$(CC) $(LDFLAGS) -shared -o "$(BUILT)/libpsm2.so.2" -Wl,-soname,libpsm2.so.2 \
	    -Wl,--version-script=api/psm2/libpsm2.map,-Bsymbolic-functions,--gc-sections,--strip-debug \
	    -Wl,-z,defs,-z,nodelete,-z,relro,-z,now \
	    -Wl,--whole-archive "$(BUILT)/libtagwire_psm2.a" -Wl,--no-whole-archive -pthread -ldl -lm
install-psm2: psm2
	install -D -m 755 "$(BUILT)/libpsm2.so.2" "$(DESTDIR)$(LIBDIR)/tagwire/libpsm2.so.2"

# Open MPI's series differ inside, so each has a build and a folder of its own.
MPICC ?= mpicc
export MPICC
.PHONY: ompi install-ompi ompi-if-possible install-ompi-if-possible
ompi:
	@api/ompi/link --series >/dev/null
	$(call BUILD_$(PROFILE),tagwire-ompi)
	api/ompi/link "$(BUILT)/libtagwire_ompi.a" "$(BUILT)/mca_pml_tagwire-$$(api/ompi/link --series).so"
install-ompi: ompi ## Install the Open MPI component, for the Open MPI that MPICC belongs to
	series=$$(api/ompi/link --series) && install -D -m 755 "$(BUILT)/mca_pml_tagwire-$$series.so" \
	    "$(DESTDIR)$(LIBDIR)/tagwire/openmpi-$$series/mca_pml_tagwire.so"
ompi-if-possible install-ompi-if-possible:
	@if api/ompi/link --series >/dev/null; then $(MAKE) $(@:%-if-possible=%); \
	else echo "Open MPI will run on the libfabric provider, which is slower." >&2; fi

.PHONY: test
test: ## Run the tests that need only Rust
	$(CARGO) test --workspace --locked

.PHONY: settings check-settings
settings: ## Write docs/settings.md from the definitions in the source
	page=$$($(CARGO) run -q --locked -- info --reference) && printf '%s\n' "$$page" > docs/settings.md
check-settings:
	$(BUILD_debug)
	"$(TARGET_DIR)/debug/tagwire" info --reference | diff docs/settings.md - || { echo "run: make settings"; exit 1; }

.PHONY: huge
huge: ## Send a message of more than 4 GiB; it takes 9 GiB of memory
	$(CARGO) test --workspace --locked --test endpoint -- --ignored longer_than_4_gib

.PHONY: loom
loom: ## Check the shm device's rings and wake-ups under every interleaving, up to a bound
	LOOM_MAX_PREEMPTIONS=$(if $(SHORT),2,3) RUSTFLAGS="--cfg loom" CARGO_TARGET_DIR="$(TARGET_DIR)/loom" \
	    $(CARGO) test --locked -p tagwire-devices --lib shm::model

SIMULATIONS := $(basename $(notdir $(wildcard tests/simulation/tests/*)))
.PHONY: simulation
simulation: ## Run clusters of up to 1,024 endpoints on a simulated network (SEED, SEEDS, ONLY)
	tests/need apt valgrind
	$(CARGO) test --locked --workspace $(SIMULATIONS:%=--test %) -- --include-ignored --nocapture $(ONLY)

.PHONY: fuzz
fuzz: ## Run each fuzz target briefly, on nightly Rust (ONLY, FUZZ_SECONDS)
	fuzz/run $(ONLY)

.PHONY: lint
lint: ## Check the format, lints and documentation of all Rust, shell and Python
	tests/lint

DEVICES ?= shm tcp udp
ROUNDS ?= $(if $(SHORT),1,7)
.PHONY: peers peers-native peers-sizes peers-mpi peers-psm2 peers-collectives peers-xdp
peers: ## Measure tagwire in turn with its peers, on idle cores (DEVICES, ROUNDS)
	$(MAKE) peers-native
	$(MAKE) peers-sizes
	$(MAKE) peers-mpi
	$(MAKE) peers-psm2
	$(MAKE) peers-collectives
	$(MAKE) peers-xdp
peers-native: command ## ... only `tagwire bench`, against ucx_perftest and the bare machine
	tests/need apt gcc iproute2 python3
	tests/peers/native.py $(DEVICES) --rounds $(ROUNDS)
peers-sizes: command ## ... only bandwidth, from 1 byte to 64 MiB; the plots go to target/peers
	tests/need apt gcc iproute2 python3
	for device in $(DEVICES); do echo "$$device:"; \
	    tests/peers/sizes.py $$device --rounds $(if $(SHORT),1,3) --plot "$(TARGET_DIR)/peers/$$device.svg" || exit; \
	done
peers-mpi: ## ... only the MPI programs, over the PML, the provider and the other transports
	tests/need apt gcc iproute2 python3
	compiler=$$(tests/clients/get-openmpi5-compiler) && $(MAKE) install-command install-provider install-ompi \
	    PREFIX="$(TARGET_DIR)/peers/prefix" DESTDIR= MPICC="$$compiler"
	for device in $(DEVICES); do for program in yardstick patterns; do echo "$$device, $$program:"; \
	    tests/peers/mpi.py $$device --program $$program --rounds $(ROUNDS) --prefix "$(TARGET_DIR)/peers/prefix" || exit; \
	done; done
peers-collectives: command ## ... only the collectives of the Rust API on shm, against Open MPI over UCX
	tests/need apt gcc iproute2 python3
	for ranks in 2 8; do echo "$$ranks ranks:"; \
	    tests/peers/collectives.py shm --ranks $$ranks --rounds $(ROUNDS) || exit; \
	done
peers-psm2: ## ... only the MPI program over PSM2, on the real libpsm2 and on ours
	tests/need apt gcc iproute2 python3 libpsm2-2 libopenmpi-dev
	$(MAKE) install-command install-psm2 PREFIX="$(TARGET_DIR)/peers/prefix" DESTDIR=
	tests/peers/psm2.py "$(TARGET_DIR)/peers/prefix" --rounds $(ROUNDS)
peers-xdp: ## ... only the MPI program over xdp, between two namespaces on veth; it needs root
	tests/need apt gcc linux-libc-dev iproute2 util-linux python3
	compiler=$$(tests/clients/get-openmpi5-compiler) && $(MAKE) install-command install-ompi \
	    PREFIX="$(TARGET_DIR)/peers/prefix" DESTDIR= MPICC="$$compiler"
	@if why=$$(tests/xdp/usable 2>&1); then tests/peers/veth.py "$(TARGET_DIR)/peers/prefix" --rounds $(ROUNDS); \
	else echo "NOT RUN: this machine cannot measure xdp: $$why"; fi

.PHONY: cost
cost: ## Count the instructions of a message under MPI, and fail if they have grown by 5%
	tests/need apt gcc iproute2 python3 valgrind libopenmpi-dev
	$(MAKE) install-command install-provider install-ompi \
	    PREFIX="$(TARGET_DIR)/peers/prefix" DESTDIR= MPICC=mpicc.openmpi
	tests/peers/cost.py "$(TARGET_DIR)/peers/prefix" $(if $(SHORT),,--peers)

.PHONY: clients
clients: ## Run unmodified MPI, libfabric and PSM2 programs on tagwire (DEVICES, ONLY)

CLIENTS_PREFIX := $(TARGET_DIR)/clients/prefix
# The short form takes the debug build, which is there already and checks more as it runs.
FOR_CLIENTS := PREFIX="$(CLIENTS_PREFIX)" DESTDIR= $(if $(SHORT),PROFILE=debug)
.PHONY: clients-ofi
clients: clients-ofi
clients-ofi:
	$(MAKE) install-command install-provider $(FOR_CLIENTS)
	DEVICES="$(DEVICES)" tests/clients/ofi "$(CLIENTS_PREFIX)"

.PHONY: clients-ompi
clients: clients-ompi
clients-ompi:
	tests/need apt gcc libopenmpi-dev
	$(MAKE) install-command install-provider install-ompi $(FOR_CLIENTS) MPICC=mpicc.openmpi
	$(if $(SHORT),,compiler=$$(tests/clients/get-openmpi5-compiler) && $(MAKE) install-ompi $(FOR_CLIENTS) MPICC="$$compiler")
	DEVICES="$(DEVICES)" tests/clients/ompi "$(CLIENTS_PREFIX)"
	$(if $(ONLY),,tests/clients/explanations "$(CLIENTS_PREFIX)")

.PHONY: clients-psm2
clients: clients-psm2
clients-psm2:
	$(MAKE) install-command install-psm2 $(FOR_CLIENTS)
	DEVICES="$(DEVICES)" tests/clients/psm2 "$(CLIENTS_PREFIX)"

.PHONY: generated
generated: ## Run valid MPI programs, made from seeds, under MPICH and Open MPI (SEED, SEEDS, ONLY)
	$(MAKE) install $(FOR_CLIENTS)
	tests/clients/generated "$(CLIENTS_PREFIX)"

.PHONY: cards
cards: ## Check the card drivers on their models, against the vendors' headers and libraries

SLOW = -- --ignored --test-threads=2
IN_GUEST = --config 'target."cfg(unix)".runner = ["$(CURDIR)/tests/soft-roce"]'
ON_STAND_IN = --config 'target."cfg(unix)".runner = ["$(CURDIR)/tests/stand-in-verbs/run"]'
PRELOADED = --config 'target."cfg(unix)".runner = ["env", "LD_PRELOAD=$(TARGET_DIR)/debug/libtagwire_hfi1_preload.so"]'

.PHONY: cards-hfi1
cards: cards-hfi1
cards-hfi1:
	tests/need apt gcc libc6-dev linux-libc-dev libpsm2-dev
	$(CARGO) build --locked --workspace --lib --test hfi1
	$(SUITE) hfi1 $(SLOW)
	TAGWIRE_HFI1_MODEL=unforgiving=1 $(SUITE) conformance $(PRELOADED) $(SLOW) cards::hfi1::
	$(SUITE) conformance $(SLOW) cards::hfi1_model$(if $(SHORT),_with_faults)

# The guest is emulated, so the short form takes one case each for sends, RDMA, sleep and death.
GUEST_CASES = $(if $(SHORT),order_holds put_with_data the_descriptor a_closed_peer,"")
STAND_IN_CASES = $(if $(SHORT),puts_ accesses_ a_revoked atomics_ a_restart,"")

.PHONY: cards-infiniband
cards: cards-infiniband
cards-infiniband:
	tests/need apt gcc libc6-dev linux-libc-dev libibverbs-dev
	$(SUITE) infiniband $(SLOW) headers:: quirks:: links::
	$(SUITE) infiniband $(ON_STAND_IN) -- --ignored --test-threads=1 features::
	$(SUITE) conformance $(ON_STAND_IN) $(SLOW) $(STAND_IN_CASES:%=cards::verbs::%)
	$(SUITE) conformance $(SLOW) cards::mellanox_ $(if $(SHORT),--skip hermon_model_)
	$(SUITE) infiniband $(IN_GUEST) -- --ignored --test-threads=1 kernel:: features::
	$(SUITE) conformance $(IN_GUEST) $(SLOW) $(GUEST_CASES:%=cards::verbs::%)
ifeq ($(SHORT),)
	$(CARGO) build --locked --workspace --bins --test infiniband
	tests/soft-roce "$(TARGET_DIR)/debug/tagwire" bench --device verbs --seconds 0.1
cards: cards-two-hosts cost-hfi1
endif

.PHONY: cards-two-hosts
cards-two-hosts:
	$(CARGO) build --locked --workspace --bins --test infiniband
	tests/two-guests "$(TARGET_DIR)/debug/tagwire"

.PHONY: cost-hfi1
cost-hfi1: ## Count the instructions and MMIO stores of an 8-byte send on hfi1
	$(CARGO) run --release --locked -p tagwire-tests --example hfi1_cost

.PHONY: check-card
check-card: ## Check a real card (DEVICE=hfi1, verbs or mellanox), here or between two hosts (LAUNCHER)
	$(if $(filter hfi1 verbs mellanox,$(DEVICE)),,$(error set DEVICE to hfi1, verbs or mellanox))
ifdef LAUNCHER
	$(MAKE) command
	tests/check-card "$(BUILT)/tagwire" $(DEVICE) $(LAUNCHER)
else
	$(CARGO) run --release --locked -- bench --device $(DEVICE)
	$(SUITE) conformance -- --ignored --test-threads=1 cards::$(DEVICE)::
endif

.PHONY: cross
cross: ## Check the source for illumos and for no OS, and test it on aarch64 (SHORT: only illumos)

.PHONY: cross-illumos cross-aarch64
cross: cross-illumos $(if $(SHORT),,cross-aarch64 cross-none)
cross-illumos cross-aarch64:
	tests/cross $(@:cross-%=%)

NO_OS := x86_64-unknown-none aarch64-unknown-none riscv64gc-unknown-none-elf
.PHONY: cross-none
cross-none:
	toolchain=$$(tests/cross-toolchain $(NO_OS)) && PATH=$$toolchain/bin:$$PATH \
	    cargo clippy --locked -p tagwire-core -p tagwire-devices -p tagwire-bare -p tagwire-bare-c \
	    $(NO_OS:%=--target=%) -- -D warnings

BARE_TARGET ?= x86_64-unknown-none
BARE_CARGO = toolchain=$$("$(CURDIR)/tests/cross-toolchain" $(BARE_TARGET)) && \
    PATH=$$toolchain/bin:$$PATH CARGO_TARGET_DIR="$(TARGET_DIR)" cargo
BARE_RELEASE = $(TARGET_DIR)/$(BARE_TARGET)/release
IMAGES := $(TARGET_DIR)/bare-metal
CBINDGEN := cbindgen --quiet --config api/bare-c/cbindgen.toml --output api/bare-c/include/tagwire.h api/bare-c/src/lib.rs

.PHONY: bare-metal bare-image bare-c-image bare-library bare-header
bare-metal: bare-image $(if $(SHORT),,bare-c-image) ## Boot images without an OS in QEMU, and print their budgets (ONLY)
	tests/need apt binutils qemu-system-x86
	cd tests/bare-metal && cargo fmt --check
	$(if $(SHORT),,cd tests/bare-metal && $(BARE_CARGO) clippy --release --locked -- -D warnings)
	cd tests/bare-metal && $(BARE_CARGO) build --release --locked --no-default-features
	install "$(BARE_RELEASE)/image" "$(IMAGES)/rust-small"
	tests/bare-metal-suite "$(TARGET_DIR)"
bare-image: ## Build the template image, and its partner on Linux
	cd tests/bare-metal && $(BARE_CARGO) build --release --locked
	install -D "$(BARE_RELEASE)/image" "$(IMAGES)/rust"
	$(CARGO) build --locked --workspace --bin tagwire --example bare-metal-host
bare-c-image: bare-library
	tests/need apt cbindgen-web gcc
	$(CBINDGEN) --verify
	mkdir -p "$(IMAGES)"
	gcc -O2 -Wall -Wextra -Werror -ffreestanding -nostdlib -static -no-pie -fno-pie -fno-stack-protector \
	    -mgeneral-regs-only -mrdrnd -Iapi/bare-c/include -Wl,--gc-sections,--build-id=none,-z,noexecstack \
	    -T tests/bare-metal/link.ld -o "$(IMAGES)/c" \
	    tests/bare-metal/src/boot.s tests/bare-metal/c/main.c "$(BARE_RELEASE)/libtagwire_bare_c.a"
bare-library: ## Build the static library for unikernels written in C (BARE_TARGET)
	$(BARE_CARGO) rustc --release --locked -p tagwire-bare-c --target $(BARE_TARGET) --crate-type staticlib \
	    $(addprefix --config profile.release.,'opt-level="s"' lto=true codegen-units=1)
bare-header: ## Generate that library's header
	tests/need apt cbindgen-web
	$(CBINDGEN)

.PHONY: network
network: ## Run tcp and udp between network namespaces, through loss, cuts, deaths and checkpoints
	tests/need apt iproute2 nftables util-linux
	$(SUITE) network -- --ignored --test-threads=4 --skip xdp::

ON_A_SWITCH = --config 'target."cfg(unix)".runner = ["$(CURDIR)/tests/xdp/switch"]'
XDP_CASES = $(if $(SHORT),every_size order_holds the_descriptor a_closed_peer,"")
.PHONY: xdp xdp-suites
xdp: ## Run the xdp device on veth, through conformance, faults and whole jobs; it needs root
	tests/need apt gcc iproute2 nftables util-linux python3
	@if why=$$(tests/xdp/usable 2>&1); then $(MAKE) xdp-suites; \
	else echo "NOT RUN: this machine cannot test xdp: $$why"; $(if $(SHORT),true,false); fi
xdp-suites: $(if $(SHORT),,bare-image)
	tests/need apt libopenmpi-dev $(if $(SHORT),,qemu-system-x86)
	$(SUITE) conformance $(ON_A_SWITCH) $(SLOW) $(foreach rig,generic driver some_queues,$(XDP_CASES:%=xdp::$(rig)::%))
	$(SUITE) network $(SLOW) $(addprefix xdp::as_root::,$(if $(SHORT),short_messages a_killed five_percent,""))
	$(MAKE) install-command install-provider install-ompi PREFIX="$(CLIENTS_PREFIX)" DESTDIR= PROFILE=debug MPICC=mpicc.openmpi
	tests/xdp/jobs "$(TARGET_DIR)" "$(CLIENTS_PREFIX)"

# The short form gives each API one device. The scenarios mostly sleep, so many run at once.
SCENARIOS = $(or $(ONLY),$(if $(SHORT),rust::tcp provider::shm psm2::udp first_short provider::udp))
.PHONY: scenarios
scenarios: ## Run deaths, closes, limits, outages and floods through each API (ONLY)
	tests/need apt gcc iproute2 nftables util-linux libfabric-dev libpsm2-dev
	$(MAKE) install-command install-provider install-psm2 $(FOR_CLIENTS)
	SCENARIOS_PREFIX="$(CLIENTS_PREFIX)" $(SUITE) scenarios -- --ignored --test-threads=6 $(SCENARIOS)

.PHONY: launchers
launchers: ## Start jobs under Slurm and MPICH's and Open MPI's launchers, and MPICH under `tagwire run`
	tests/launchers/run

.PHONY: packaging
packaging: ## Install and uninstall, try the Debian package, and verify the crates
	tests/packaging

.PHONY: compatibility
compatibility: ## Mix ranks with those of the last release, and build its programs against today's crates
	tests/compatibility/run

.PHONY: abuse
abuse: command ## Kill, stop, starve and confine real processes, and run on a baseline CPU
	tests/abuse $(SUITE) faults --
	tests/baseline-cpu "$(BUILT)/tagwire"

.PHONY: scale
scale: ## Measure what peers cost, and how 256 idle ones slow a ping-pong, on idle cores (DEVICES)
	$(CARGO) bench --locked -p tagwire-tests --bench scale -- $(DEVICES)
