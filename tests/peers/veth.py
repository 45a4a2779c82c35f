#!/usr/bin/env python3
"""Run an MPI program over the xdp device and its peers in turn, between two network namespaces.

They are joined by a veth pair at MTU 1500, so no figure is a card's. It needs root.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

import mpi
import rig

CABLE = "cable"
# The launcher stays in the near namespace, where the far rank reaches it over the cable.
OVER_THE_CABLE = {
    "PMIX_MCA_ptl_base_if_include": CABLE,
    "OMPI_MCA_btl_tcp_if_include": CABLE,
    "UCX_NET_DEVICES": CABLE,
    "FI_TCP_IFACE": CABLE,
    "TAGWIRE_INTERFACES": CABLE,
}


def lay_cable(far: int) -> None:
    """Joins our network namespace with that of the process `far`."""
    up = f"ip link set lo up; ip address add 10.9.0.$0/24 dev {CABLE}; ip link set {CABLE} up"
    script = (
        f"PATH=$PATH:/usr/sbin:/sbin; ip link add {CABLE} type veth peer name {CABLE} netns {far}; "
        f"sh -ec '{up}' 1; nsenter --net --target {far} sh -ec '{up}' 2; "
        f"until ip link show {CABLE} | grep -q 'state UP'; do sleep 0.05; done"
    )
    rig.run(["sh", "-ec", script], {})


def apart(command: rig.Words, network: str) -> rig.Words:
    """`command`, with the second rank of its program in `network`."""
    # UCX finds interfaces in sysfs, which shows the network of whoever mounted it.
    run = 'unshare --mount sh -c \'mount -t sysfs none /sys && exec "$0"\' "$0"'
    place = f'[ "${{PMIX_RANK:-$PMI_RANK}}" = 0 ] && exec {run}; exec nsenter --net={network} {run}'
    return [*command[:-1], "sh", "-c", place, command[-1]]


def plan(commands: dict[str, rig.Words], prefix: Path) -> mpi.Runs:
    runs: mpi.Runs = {
        name: (commands[library], settings | OVER_THE_CABLE)
        for name, (library, settings) in mpi.PEERS["tcp"].items()
    }
    launch: rig.Words = [rig.ROOT / "tests/clients/launch", prefix, "--everywhere --route pml"]
    for name, device in ("tagwire-tcp", "tcp"), ("tagwire-udp", "udp"), ("tagwire", "xdp"):
        settings = OVER_THE_CABLE | {"TAGWIRE_DEVICES": f"self,{device}"}
        runs[name] = ([*launch, *commands["openmpi"]], settings)
    return runs


def check_device(command: rig.Words, settings: dict[str, str]) -> None:
    """Ranks that went on as udp would be measured under the wrong name."""
    job = rig.start(command, mpi.AS_ROOT | settings | {"TAGWIRE_LOG": "info"})
    _, said = job.communicate()
    if said.count(" over xdp\n") < 2:
        sys.exit(f"{said[-1500:]}\nthe ranks did not connect over xdp")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where tagwire is installed")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if os.geteuid():
        sys.exit("AF_XDP needs root")

    commands = {library: mpi.prepare(library, "yardstick") for library in ("openmpi", "mpich")}
    bare = rig.compile_c("bare_xdp.c", "bare_xdp")
    rig.confine()
    keeper = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(keeper, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far:
        assert far.stdout and far.stdout.readline()
        lay_cable(far.pid)
        network = f"/proc/{far.pid}/ns/net"
        runs = plan({name: apart(it, network) for name, it in commands.items()}, args.prefix)
        check_device(*runs["tagwire"])
        samples, bare_times = [], []
        for _ in range(args.rounds):
            bare_times.append(float(rig.run([bare, CABLE, network], {})))
            samples += mpi.one_round(runs)
    mpi.report(samples, runs, as_json=False)
    print(f"a bare AF_XDP ping-pong: {statistics.median(bare_times):.0f} ns")


if __name__ == "__main__":
    main()
