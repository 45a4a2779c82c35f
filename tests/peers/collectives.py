#!/usr/bin/env python3
"""Run the collectives of `tagwire bench` in turn with those of Open MPI over UCX, on two CPUs.

Each run gives the mean time of a call. The lead is the median of the ratios within a round.
Rounds with near and far cores are kept apart, and those in which the cores moved are left out.
It needs what mpi.py does.
"""

import argparse
import json
import os
import statistics
from pathlib import Path

import mpi
import rig

SIZES = [8, 64, 1 << 10, 8 << 10, 64 << 10, 512 << 10, 4 << 20]
CPUS = 2

# A test, and its size in bytes.
Figure = tuple[str, int]


def time_tagwire(args: argparse.Namespace, figure: Figure) -> float:
    test, size = figure
    options = f"--ranks {args.ranks} --device {args.device} --size {size} --seconds {args.seconds}"
    output = rig.run([args.tagwire, "bench", test, "--json", *options.split()], {})
    return float(json.loads(output)["mean"])


def time_mpi(args: argparse.Namespace, launch: rig.Words, figures: list[Figure]) -> list[float]:
    _, settings = mpi.over_ucx("self,sm" if args.device == "shm" else "self,tcp")
    if args.ranks > CPUS:
        settings["OMPI_MCA_mpi_yield_when_idle"] = "1"
    words = [str(word) for figure in figures for word in figure]
    output = rig.run([*launch, str(args.seconds), *words], mpi.AS_ROOT | settings)
    return [float(line.split()[2]) for line in output.splitlines() if line.startswith(tuple(words))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=mpi.PEERS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each figure in a round")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="multiples of 8")
    parser.add_argument("--tagwire", type=Path, default=rig.TARGET / "release/tagwire")
    args = parser.parse_args()

    mpiexec, *_, program = mpi.prepare("openmpi", "collectives")
    binding = "none" if args.ranks > CPUS else "core"
    launch = [mpiexec, "--oversubscribe", "--bind-to", binding, "-n", str(args.ranks), program]
    limits = rig.compile_c("limits.c", "limits")
    rig.confine()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CPUS])

    figures = [("barrier", 0)]
    figures += [(test, size) for test in ("allreduce", "alltoall") for size in args.sizes]
    samples: dict[tuple[Figure, str], list[tuple[float, float]]] = {
        (figure, cores): [] for figure in figures for cores in ("near", "far")
    }
    for _ in range(args.rounds):
        before, others = rig.distance_now(limits), time_mpi(args, launch, figures)
        between = rig.distance_now(limits)
        for figure, theirs in zip(figures, others, strict=True):
            ours = time_tagwire(args, figure)
            if before == between == rig.distance_now(limits):
                samples[figure, before].append((ours, theirs))
    if not any(samples.values()):
        raise SystemExit("the cores moved in every round: run more rounds")
    rig.print_table([
        {
            "figure": f"{test} {size}",
            "cores": cores,
            "rounds": str(len(pairs)),
            "tagwire us": statistics.median(ours for ours, _ in pairs) / 1e3,
            "ucx us": statistics.median(theirs for _, theirs in pairs) / 1e3,
            "lead": statistics.median(rig.lead("ns", *pair) for pair in pairs),
        }
        for ((test, size), cores), pairs in samples.items()
        if pairs
    ])


if __name__ == "__main__":
    main()
