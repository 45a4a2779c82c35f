"""What the two comparisons share: tools, a private network, and tables."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
DEADLINE_SECONDS = 120
# A cache line takes longer than this between cores that share no cache.
FAR_HOP_NS = 190

Words = Sequence[str | Path]


def confine() -> None:
    """Starts this script anew in a network namespace that has only loopback.

    Call it once the tools are installed. It needs root or user namespaces.
    """
    own = os.readlink("/proc/self/ns/net")
    if os.environ.setdefault("PEERS_OUTER_NETWORK", own) == own:
        sys.stdout.flush()
        flags = "-rn" if os.geteuid() else "-n"
        loopback = ["sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"', "-"]
        os.execvp("unshare", ["unshare", flags, *loopback, sys.executable, *sys.argv])


def conda(package: str) -> Path:
    """The prefix that holds `package` from conda-forge, installed on first use."""
    found = subprocess.check_output([ROOT / "tests/need", "conda", package, package], text=True)
    return Path(found.strip())


def compile_c(source: str, name: str, *flags: str, compiler: str = "gcc") -> Path:
    program = TARGET / "peers" / name
    changed = max(path.stat().st_mtime for path in [HERE / source, *HERE.glob("*.h")])
    if not program.exists() or program.stat().st_mtime < changed:
        program.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([compiler, "-O2", HERE / source, "-o", program, *flags], check=True)
    return program


def start(command: Words, settings: Mapping[str, str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        ["timeout", "--foreground", str(DEADLINE_SECONDS), *command],
        env={**os.environ, "TAGWIRE_INTERFACES": "lo", **settings},
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen[str]) -> str:
    """The output of a process; if it failed, so does the comparison."""
    out, err = process.communicate()
    if process.returncode:
        sys.exit(f"{(out + err)[-1500:]}\n{process.args!r} failed with exit {process.returncode}")
    return out


def run(command: Words, settings: Mapping[str, str]) -> str:
    return finish(start(command, settings))


def lead(unit: str, ours: float, theirs: float) -> float:
    """Above 1 where tagwire is the better."""
    return theirs / ours if unit == "ns" else ours / theirs


def distance(hop: float) -> str:
    return "far" if hop > FAR_HOP_NS else "near"


def distance_now(limits: Path) -> str:
    """How far apart the two cores are, by the program of limits.c."""
    brief = {"LIMITS_ROUNDS": "20000", "LIMITS_SPAN": "4096"}
    return distance(float(run([limits, "two_cache_lines"], brief).split()[1]))


def print_table(rows: Sequence[Mapping[str, str | float]]) -> None:
    lines = [list(rows[0])]
    lines += [[v if isinstance(v, str) else f"{v:.2f}" for v in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = ["<" if isinstance(value, str) else ">" for value in rows[0].values()]
    for line in lines:
        cells = zip(line, aligns, widths, strict=True)
        print("  ".join(f"{cell:{align}{width}}" for cell, align, width in cells).rstrip())
