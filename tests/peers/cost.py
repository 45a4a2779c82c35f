#!/usr/bin/env python3
"""Count the instructions of one 8-byte MPI message on shared memory; load does not change them.

Fails if tagwire's own share has grown by 5% over the figure that docs/performance.md gives.
Needs root or user namespaces, valgrind, and what the other comparisons need.
"""

import argparse
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import mpi
import rig

MESSAGES = 4096
FIGURES = ("send", "receive", "deep_receive", "probe_receive")
MOST_GROWTH = 1.05
PAGE = rig.ROOT / "docs/performance.md"

# For each figure: the instructions in the library, and in all.
Counts = dict[str, tuple[int, int]]


def read_dump(dump: Path) -> tuple[str, Counter[str]]:
    """The figure that a dump is of, and the instructions that ran in each object file."""
    text = dump.read_text()
    counts: Counter[str] = Counter()
    # The line after a call gives the callee's cost, which also stands under the callee.
    for part in re.sub(r"(?m)^calls=.*\n.*\n", "", text).split("\nob=")[1:]:
        name, _, costs = part.partition("\n")
        counts[name] += sum(map(int, re.findall(r"(?m)^\d+ (\d+)$", costs)))
    figure = re.search(r"Client Request: (\w+)", text)
    return figure[1] if figure else "", counts


def count(launcher: rig.Words, program: Path, settings: dict[str, str], library: str) -> Counts:
    """The least of the repeats, since the first warms up and a timer may fall into any."""
    with tempfile.TemporaryDirectory() as folder:
        callgrind = ["valgrind", "-q", "--tool=callgrind", "--collect-atstart=no"]
        callgrind += ["--compress-strings=no", "--compress-pos=no"]
        callgrind += [f"--callgrind-out-file={folder}/%p"]
        rig.run([*launcher, "--oversubscribe", "-n", "2", *callgrind, program], settings)
        dumps = [read_dump(dump) for dump in Path(folder).iterdir()]
    counts = {}
    for figure in FIGURES:
        repeats = [objects for name, objects in dumps if name == figure]
        own = (sum(n for at, n in it.items() if re.search(library, Path(at).name)) for it in repeats)
        counts[figure] = (min(own) // MESSAGES, min(it.total() for it in repeats) // MESSAGES)
    return counts


def documented(route: str) -> list[int]:
    row = re.search(rf"(?m)^\| {re.escape(route)} \|(.*)$", PAGE.read_text())
    cells = re.findall(r"(\d+) /", row[1]) if row else []
    if len(cells) != len(FIGURES):
        sys.exit(f"{PAGE} has no row of {len(FIGURES)} figures for {route}")
    return [int(cell) for cell in cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where a release build is installed")
    parser.add_argument("--peers", action="store_true", help="count UCX as well")
    args = parser.parse_args()

    ompi5, *_, program5 = mpi.prepare("openmpi", "cost")
    program4 = rig.compile_c("mpi_cost.c", "cost-ompi4", compiler="mpicc.openmpi")
    ompi4 = shutil.which("mpiexec.openmpi") or sys.exit("Debian's Open MPI is not installed")
    rig.confine()

    launch: rig.Words = [rig.ROOT / "tests/clients/launch", args.prefix]
    table = {
        name: count(
            [*launch, f"--everywhere --route {route}", launcher],
            Path(program),
            mpi.AS_ROOT | {"TAGWIRE_DEVICES": "self,shm"},
            "tagwire",
        )
        for name, route, launcher, program in [
            ("PML, Open MPI 4.1", "pml", ompi4, program4),
            ("Provider, Open MPI 4.1", "provider", ompi4, program4),
            ("Provider, Open MPI 5", "provider", ompi5, program5),
        ]
    }
    ours = list(table)
    if args.peers:
        settings = mpi.AS_ROOT | mpi.over_ucx("self,sm")[1]
        table["UCX, Open MPI 5"] = count([ompi5], Path(program5), settings, r"^libuc[pst]")
    for route, counts in table.items():
        print(f"| {route} | " + " | ".join(f"{own} / {total}" for own, total in counts.values()), "|")

    wrong = [
        f"{route}, {figure}: {own} instructions, where {PAGE.name} says {known}"
        for route in ours
        for (figure, (own, _)), known in zip(table[route].items(), documented(route), strict=True)
        if not 0 < own <= known * MOST_GROWTH
    ]
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    main()
