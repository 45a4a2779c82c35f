# shellcheck shell=bash
# What the scripts that run outside clients share. Source it, `check` each client, then `finish`.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
need=$root/tests/need
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
passed=0
failed=()

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 TAGWIRE_INTERFACES=lo
# Launchers name their files by process id, which repeats between the namespaces of two suites.
export TMPDIR=$scratch
"$need" apt iproute2 util-linux

# confined SECONDS COMMAND...
# Runs with a deadline, with only loopback, and with no process outliving it.
confined() {
    local as_root=()
    ((EUID == 0)) || as_root=(--map-root-user)
    unshare "${as_root[@]}" --net --pid --fork --kill-child --mount-proc \
        sh -c 'ip link set lo up && exec timeout -k 5 "$@"' - "$@" </dev/null
}

# check NAME COMMAND...
# Runs one check in an empty folder, and shows its output only if it fails. ONLY, if set, is a
# regular expression that chooses checks by name.
check() {
    local name=$1 start=$SECONDS folder
    [[ $name =~ ${ONLY:-.} ]] || return 0
    folder=$(mktemp -d -p "$scratch")
    if (cd "$folder" && "${@:2}") >"$folder.log" 2>&1; then
        passed=$((passed + 1))
        echo "ok      $name ($((SECONDS - start)) s) $(grep -m1 -o '^Ran [0-9]* tests' "$folder.log")"
    else
        failed+=("$name")
        echo "FAILED  $name ($((SECONDS - start)) s)"
        tail -n 60 "$folder.log" | sed 's/^/        /'
    fi
}

finish() {
    echo "$passed passed, ${#failed[@]} failed"
    ((${#failed[@]} == 0)) || printf '  %s\n' "${failed[@]}"
    ((passed > 0 && ${#failed[@]} == 0))
}

# Installs mpi4py, whose one wheel serves every MPI, and its tests, which only its source has.
need_mpi4py() {
    local version=4.1.2
    mpi4py=$("$need" pip mpi4py "mpi4py==$version" numpy setuptools wheel cython)
    [[ -f $mpi4py/test/main.py ]] && return
    "$mpi4py/bin/pip" download -q --disable-pip-version-check --no-deps --no-build-isolation \
        --no-binary mpi4py -d "$scratch" "mpi4py==$version"
    tar -xf "$scratch/mpi4py-$version.tar.gz" -C "$scratch"
    mv "$scratch/mpi4py-$version/test" "$mpi4py/test"
}

# The functions below take LAUNCHER..., a command such as `mpirun -n 2` to put before a program.

# mpi4py_tests SECONDS 'ARGUMENTS OF THE TEST RUNNER' LAUNCHER...
mpi4py_tests() {
    local arguments
    read -ra arguments <<<"$2"
    confined "$1" "${@:3}" "$mpi4py/bin/python" "$mpi4py/test/main.py" "${arguments[@]}" 2>&1 |
        tee output && grep -q '^Ran [1-9]' output
}

# hpcc_succeeds RANKS LAUNCHER...   (the example's grid of 2 by 2 becomes RANKS/2 by 2)
hpcc_succeeds() {
    sed "11s/^2/$(($1 / 2))/" /usr/share/doc/hpcc/examples/_hpccinf.txt >hpccinf.txt &&
        confined 600 "${@:2}" hpcc && grep Success=1 hpccoutf.txt
}

# netpipe_is_intact LAUNCHER...
netpipe_is_intact() {
    confined 300 "$@" NPopenmpi -i -n 20 -u 4194304 -o np.out 2>&1 | tee output &&
        [[ $(grep -c 'check passed' output) == 40 ]]
}

# fabtest_pair 'TEST AND ITS ARGUMENTS' [WRAPPER...]
# Runs a server and a client from the PATH. A missing feature (exit status 61) is a failure.
fabtest_pair() {
    # shellcheck disable=SC2016 # the inner shell expands them
    confined 120 "${@:2}" sh -c '
        $1 -s 127.0.0.1 & server=$!
        for _ in $(seq 40); do [ -n "$(ss -Hltn)" ] && break; sleep 0.05; done
        sleep 0.3
        $1 -s 127.0.0.1 127.0.0.1 && wait $server' - "$1"
}
