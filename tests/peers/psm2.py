#!/usr/bin/env python3
"""Run mpi_yardstick.c over Open MPI's mtl/psm2, in turn on the real libpsm2 and on tagwire's.

Both use shared memory. Needs root or user namespaces, gcc, iproute2, and Debian's libpsm2-2 and
libopenmpi-dev, since conda-forge's Open MPI leaves PSM2 out.
"""

import argparse
import subprocess
from pathlib import Path

import mpi
import rig

OVER_PSM2 = {
    "OMPI_MCA_pml": "cm",
    "OMPI_MCA_mtl": "psm2",
    "OMPI_MCA_btl": "self",
    "PSM2_DEVICES": "self,shm",
}


def words_from(*command: str) -> list[str]:
    return subprocess.check_output(command, text=True).split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where tagwire is installed")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    flags = words_from("mpicc.openmpi", "--showme:compile")
    flags += words_from("mpicc.openmpi", "--showme:link")
    program = rig.compile_c("mpi_yardstick.c", "yardstick-psm2", *flags)
    job: rig.Words = ["mpirun.openmpi", "--bind-to", "core", "-n", "2", program]
    (real,) = words_from("gcc", "-print-file-name=libpsm2.so.2")
    folders = {"libpsm2": Path(real).parent, "tagwire": args.prefix / "lib/tagwire"}
    runs: mpi.Runs = {
        run: ([args.prefix / "bin/tagwire", "psm2", "--library-dir", folder, "--", *job], OVER_PSM2)
        for run, folder in folders.items()
    }
    mpi.compare(runs, args.rounds, args.json)


if __name__ == "__main__":
    main()
