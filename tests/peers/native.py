#!/usr/bin/env python3
"""Run `tagwire bench` in turn with ucx_perftest and the bare machine; print medians and leads.

Each figure is the mean of one run, as ucx_perftest's "overall" column is. A lead is the median of
the ratios between runs of one round, since a virtual machine's speed drifts; above 1, tagwire wins.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import rig

BIG = 4 << 20
UCX_PORT = 13337


class Tagwire(NamedTuple):
    test: str
    device: str
    size: int = 8


class Ucx(NamedTuple):
    test: str
    transports: str
    iterations: int


class Bare(NamedTuple):
    figure: str


class Goal(NamedTuple):
    ours: Tagwire
    rival: Tagwire | Ucx | Bare
    lead: float | None = None


GOALS = [
    Goal(Tagwire("latency", "shm"), Ucx("tag_lat", "sm", 400_000), 1.2),
    Goal(Tagwire("latency", "shm"), Bare("two_cache_lines")),
    Goal(Tagwire("rate", "shm"), Ucx("tag_bw", "sm", 3_000_000), 2.5),
    Goal(Tagwire("bandwidth", "shm", BIG), Ucx("tag_bw", "sm", 500), 1.4),
    Goal(Tagwire("bandwidth", "shm", BIG), Bare("cross_memory_two_cores")),
    Goal(Tagwire("put", "shm"), Ucx("ucp_put_lat", "sm", 500_000), 1),
    Goal(Tagwire("get", "shm"), Ucx("ucp_get", "sm", 5_000_000), 1),
    Goal(Tagwire("atomic", "shm"), Ucx("ucp_fadd", "sm", 5_000_000), 1),
    Goal(Tagwire("latency", "tcp"), Bare("tcp_loopback"), 1 / 1.1),
    Goal(Tagwire("latency", "tcp"), Ucx("tag_lat", "tcp", 20_000)),
    Goal(Tagwire("rate", "tcp"), Ucx("tag_bw", "tcp", 60_000), 5),
    Goal(Tagwire("bandwidth", "tcp", BIG), Ucx("tag_bw", "tcp", 200)),
    Goal(Tagwire("latency", "udp"), Bare("udp_loopback"), 1 / 1.1),
    Goal(Tagwire("rate", "udp"), Ucx("tag_bw", "tcp", 60_000), 5),
    Goal(Tagwire("bandwidth", "udp", BIG), Tagwire("bandwidth", "tcp", BIG), 0.8),
]
UNITS = {"rate": "Mmsg/s", "bandwidth": "GB/s"}


class Tools(NamedTuple):
    tagwire: Path
    perftest: Path
    limits: Path


def find_tools(tagwire: Path) -> Tools:
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("the comparison needs two CPUs")
    if not tagwire.exists():
        sys.exit(f"{tagwire} is missing: run `cargo build --release`")
    perftest = rig.conda("openmpi") / "bin/ucx_perftest"
    return Tools(tagwire.resolve(), perftest, rig.compile_c("limits.c", "limits"))


def run_tagwire(tools: Tools, run: Tagwire, seconds: str = "0.3") -> float:
    options = ["--device", run.device, "--size", str(run.size), "--seconds", seconds, "--json"]
    return float(json.loads(rig.run([tools.tagwire, "bench", run.test, *options], {}))["mean"])


def ucx_is_listening() -> bool:
    sockets = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()]
    return any(row[1].endswith(f":{UCX_PORT:04X}") and row[3] == "0A" for row in sockets)


def run_ucx(tools: Tools, run: Ucx, ours: Tagwire) -> float:
    settings = {"UCX_TLS": f"self,{run.transports}"}
    cpus = sorted(os.sched_getaffinity(0))
    common: rig.Words = [tools.perftest, "-p", str(UCX_PORT)]
    test = ["-t", run.test, "-s", str(ours.size), "-v", "-f"]
    counts = ["-n", str(run.iterations), "-w", str(run.iterations // 10)]
    server = rig.start([*common, "-c", str(cpus[0])], settings)
    try:
        while server.poll() is None and not ucx_is_listening():
            time.sleep(0.01)
        out = rig.run([*common, "127.0.0.1", "-c", str(cpus[1]), *test, *counts], settings)
        rig.finish(server)
    finally:
        server.terminate()
    # The overall message rate, which has the most digits; the other columns follow from it.
    per_ns = float(out.splitlines()[-1].split(",")[-1]) / 1e9
    return {"rate": per_ns * 1e3, "bandwidth": per_ns * ours.size}.get(ours.test, 1 / per_ns)


def run_rival(tools: Tools, goal: Goal) -> float:
    match goal.rival:
        case Tagwire():
            return run_tagwire(tools, goal.rival)
        case Ucx():
            return run_ucx(tools, goal.rival, goal.ours)
        case Bare(figure):
            return float(rig.run([tools.limits, figure], {}).split()[1])


def rival_name(goal: Goal) -> str:
    match goal.rival:
        case Tagwire(device=device):
            return f"tagwire on {device}"
        case Ucx(test, transports):
            return f"UCX {test} on {transports}"
        case Bare(figure):
            return f"bare {figure}"


def measure(tools: Tools, goal: Goal) -> tuple[str, tuple[float, float]]:
    """Both figures, and on shm how far apart the cores were before, between and after them."""
    def distance() -> str:
        return rig.distance_now(tools.limits) if goal.ours.device == "shm" else "any"

    before, ours = distance(), run_tagwire(tools, goal.ours)
    between, theirs = distance(), run_rival(tools, goal)
    return before if before == between == distance() else "moved", (ours, theirs)


def summarise(goal: Goal, cores: str, pairs: list[tuple[float, float]]) -> dict[str, str | float]:
    unit = UNITS.get(goal.ours.test, "ns")
    leads = [rig.lead(unit, *pair) for pair in pairs]
    lead = statistics.median(leads)
    verdict = "met" if lead >= (goal.lead or 0) else "MISSED"
    return {
        "device": goal.ours.device, "test": goal.ours.test, "unit": unit,
        "cores": cores, "rounds": str(len(pairs)),
        "tagwire": statistics.median(ours for ours, _ in pairs),
        "other": statistics.median(theirs for _, theirs in pairs),
        "against": rival_name(goal),
        "lead": lead, "least": min(leads), "most": max(leads),
        "goal": f"{goal.lead:.2f} {verdict}" if goal.lead else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", metavar="DEVICE", help="shm, tcp or udp; default all")
    parser.add_argument("--test", action="append", help="only this test of `tagwire bench`",
                        choices=sorted({goal.ours.test for goal in GOALS}))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tagwire", type=Path, default=rig.TARGET / "release/tagwire")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    if unknown := set(args.devices) - {goal.ours.device for goal in GOALS}:
        parser.error(f"there are no goals for {', '.join(unknown)}")
    goals = [goal for goal in GOALS if not args.devices or goal.ours.device in args.devices]
    goals = [goal for goal in goals if not args.test or goal.ours.test in args.test]
    if not goals or args.rounds < 1:
        parser.error("that leaves nothing to measure")
    tools = find_tools(args.tagwire)
    rig.confine()

    rounds = [[measure(tools, goal) for goal in goals] for _ in range(args.rounds)]
    rows = [
        summarise(goal, cores, pairs)
        for cores in ("far", "near", "moved", "any")
        for at, goal in enumerate(goals)
        if (pairs := [results[at][1] for results in rounds if results[at][0] == cores])
    ]
    if args.json:
        print("\n".join(map(json.dumps, rows)))
    else:
        rig.print_table(rows)


if __name__ == "__main__":
    main()
