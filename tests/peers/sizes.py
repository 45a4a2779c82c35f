#!/usr/bin/env python3
"""Measure bandwidth at every power of two from 1 byte to 64 MiB, in turn with UCX.

Prints medians in GB/s, and each step from the size before: well under 1 is a cliff. On shm, the
bare machine shows which cliffs are the caches': two cores each copy half with process_vm_readv.
"""

import argparse
import statistics
from pathlib import Path

import native
import plot
import rig

SIZES = [1 << power for power in range(27)]
LEAST_BARE = 64 << 10


def measure(tools: native.Tools, device: str, size: int) -> dict[str, float]:
    ours = native.Tagwire("bandwidth", device, size)
    transport, most, traffic = ("sm", 500_000, 1 << 30) if device == "shm" else ("tcp", 20_000, 1 << 28)
    ucx = native.Ucx("tag_bw", transport, max(10, min(most, traffic // size)))
    figures = {
        "tagwire": native.run_tagwire(tools, ours, "0.1"),
        "tagwire, both ways": native.run_tagwire(tools, ours._replace(test="duplex"), "0.1"),
        "UCX": native.run_ucx(tools, ucx, ours),
    }
    if device == "shm" and size >= LEAST_BARE:
        said = rig.run([tools.limits, "cross_memory_two_cores"], {"LIMITS_SPAN": str(size // 2)})
        figures["bare"] = float(said.split()[1])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["shm", "tcp", "udp"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tagwire", type=Path, default=rig.TARGET / "release/tagwire")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("that leaves nothing to measure")
    tools = native.find_tools(args.tagwire)
    rig.confine()

    rounds = [{size: measure(tools, args.device, size) for size in SIZES} for _ in range(args.rounds)]
    curves = {
        name: {
            size: statistics.median(figures[size][name] for figures in rounds)
            for size in SIZES if name in rounds[0][size]
        }
        for name in rounds[0][SIZES[-1]]
    }
    rows: list[dict[str, str | float]] = []
    for size in SIZES:
        rows.append({"size": plot.size_name(size)})
        for name, curve in curves.items():
            step = f" x{curve[size] / curve[size // 2]:.2f}" if size // 2 in curve else ""
            rows[-1][name] = f"{curve[size]:.3g}{step}" if size in curve else ""
    rig.print_table(rows)
    if args.plot:
        args.plot.write_text(plot.bandwidth_by_size(f"Bandwidth on {args.device}", curves))


if __name__ == "__main__":
    main()
