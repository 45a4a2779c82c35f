#!/usr/bin/env python3
"""Run an MPI program over tagwire and its peers in turn; print medians and tagwire's lead.

Needs root or user namespaces (every run is confined to a loopback-only network namespace),
gcc, iproute2 and micromamba, which installs Open MPI, MPICH, UCX and libfabric on first use.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import rig

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

# By name: a command and its variables.
Runs = dict[str, tuple[rig.Words, dict[str, str]]]


class Sample(NamedTuple):
    run: str
    figure: str
    value: float
    hop: float


def over_mpich_ofi(provider: str) -> tuple[str, dict[str, str]]:
    return "mpich", {
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "MPIR_CVAR_NOLOCAL": "1",
        "FI_PROVIDER": provider,
    }


def over_ucx(transports: str) -> tuple[str, dict[str, str]]:
    return "openmpi", {
        "OMPI_MCA_pml": "ucx",
        "OMPI_MCA_opal_common_ucx_tls": "any",
        "OMPI_MCA_opal_common_ucx_devices": "any",
        "UCX_TLS": transports,
    }


PEERS = {
    "shm": {
        "ompi-sm": ("openmpi", {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}),
        "ucx": over_ucx("self,sm"),
        "ofi-shm": over_mpich_ofi("shm"),
        "mpich": ("mpich", {}),
    },
    "tcp": {
        "ompi-tcp": (
            "openmpi",
            {
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "self,tcp",
                "OMPI_MCA_btl_tcp_if_include": "lo",
            },
        ),
        "ucx": over_ucx("self,tcp"),
        "ofi-tcp": over_mpich_ofi("tcp"),
    },
}
PEERS["udp"] = PEERS["tcp"]  # what a user with plain Ethernet would pick instead


def prepare(mpi: str, source: str) -> rig.Words:
    """The command that runs the program under `mpi`."""
    prefix = rig.conda(mpi)
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    program = rig.compile_c(f"mpi_{source}.c", f"{source}-{mpi}", *flags)
    return [prefix / "bin/mpiexec", "--bind-to", "core", "-n", "2", program]


def measure(run: str, command: rig.Words, settings: dict[str, str]) -> list[Sample]:
    rows = (line.split() for line in rig.run(command, AS_ROOT | settings).splitlines())
    return [
        Sample(run, f"{row[0]} {row[1]}", float(row[2]), float(row[3]))
        for row in rows
        if len(row) == 4 and row[3].isdigit()
    ]


def medians_at_like_hop(samples: list[Sample]) -> dict[str, float]:
    """Each run's median over the third of its samples whose hop is nearest the usual one."""
    usual = statistics.median(sample.hop for sample in samples)
    row = {"hop ns": usual}
    for run in dict.fromkeys(sample.run for sample in samples):
        own = sorted((s for s in samples if s.run == run), key=lambda s: abs(s.hop - usual))
        row[run] = statistics.median(s.value for s in own[: max(1, len(own) // 3)])
    return row


def one_round(runs: Runs) -> list[Sample]:
    return [sample for run, job in runs.items() for sample in measure(run, *job)]


def compare(runs: Runs, rounds: int, as_json: bool) -> None:
    rig.confine()
    report([sample for _ in range(rounds) for sample in one_round(runs)], runs, as_json)


def report(samples: list[Sample], runs: Runs, as_json: bool) -> None:
    """Prints each run's figures, and the lead of the one called tagwire over the best peer."""
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(f"{sample.figure} {rig.distance(sample.hop)}", []).append(sample)
    table = {}
    for figure, group in sorted(groups.items(), key=lambda item: item[0].split()[-1]):
        if {sample.run for sample in group} != runs.keys():
            print(f"{figure}: not every run met this distance; try more rounds", file=sys.stderr)
            continue
        medians = medians_at_like_hop(group)
        row = table[figure] = {name: medians[name] for name in ["hop ns", *runs]}
        if "tagwire" in runs:
            unit = figure.split()[1]
            peers = [run for run in runs if not run.startswith("tagwire")]
            row["lead"] = min(rig.lead(unit, row["tagwire"], row[peer]) for peer in peers)
    if as_json:
        print(json.dumps(table))
    elif table:
        rig.print_table([{"figure": figure, **row} for figure, row in table.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=PEERS)
    parser.add_argument("--prefix", type=Path, help="where tagwire is installed")
    parser.add_argument("--program", choices=["yardstick", "patterns"], default="yardstick")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    commands = {mpi: prepare(mpi, args.program) for mpi in ("openmpi", "mpich")}
    jobs: Runs = {run: (commands[mpi], more) for run, (mpi, more) in PEERS[args.device].items()}
    if args.prefix:
        launch: rig.Words = [rig.ROOT / "tests/clients/launch", args.prefix]
        # Within a host, the PML's default settings leave only windows to Open MPI.
        everywhere = "" if args.device == "shm" else "--everywhere "
        routes = {
            "tagwire-ofi": "--everywhere --route provider",
            "tagwire": everywhere + "--route pml",
        }
        for run, options in routes.items():
            jobs[run] = (
                [*launch, options, *commands["openmpi"]],
                {"TAGWIRE_DEVICES": f"self,{args.device}"},
            )
    compare(jobs, args.rounds, args.json)


if __name__ == "__main__":
    main()
