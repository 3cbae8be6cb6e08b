"""Time aioloader, untuned, against its peers at their best settings.

Exits non-zero if aioloader could not be timed.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from . import chart, publish, report
from .commits import Commit, resolve
from .contenders import CONTENDERS, preload
from .contest import Contest
from .fixtures import Fixtures
from .results import OURS, Result
from .rows import GROUPS, ROWS, Row
from .workloads import WORKLOADS

_PACKAGES = (
    "torchvision",
    "pillow",
    "simplejpeg",
    "spdl",
    "torchdata",
    "grain",
    "nvidia-dali-cuda130",
    "aiohttp",
    "uvloop",
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    rows = [row.name for row in ROWS]
    contenders = {name.lower(): name for name in CONTENDERS}
    add = parser.add_argument
    names = [*GROUPS, *rows]
    add("--only", nargs="+", choices=names, default=rows, metavar="ROW", help=", ".join(names))
    add(
        "--contenders",
        nargs="+",
        type=lambda name: contenders.get(name.lower(), name),
        choices=list(CONTENDERS),
        default=list(CONTENDERS),
        metavar="NAME",
        help=", ".join(CONTENDERS),
    )
    add("--rounds", type=int, help="paired rounds, of whose ratios the median counts (3 to 7)")
    add("--seconds", type=float, help="length of a contender's turn in a round (0.7 to 3)")
    add("--no-sweep", action="store_true", help="give each peer its published setting")
    add(
        "--against",
        nargs="+",
        default=[],
        metavar="COMMIT[:ROW,...]",
        help="also time aioloader as it was at these commits, in every row or in those named",
    )
    add("--python314", metavar="PATH", help="Python 3.14, for the sub-interpreter row")
    add("--python314t", metavar="PATH", help="free-threaded Python 3.14, for its rows")
    add("--write", action="store_true", help="update benchmarks/README.md and the chart")
    add("--reply-to", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.only = expand(args.only)
    args.commits = {}
    for commit, _, named in (each.partition(":") for each in args.against):
        if unknown := set(named.split(",")) - {*names, ""}:
            parser.error(f"--against names no such row: {', '.join(sorted(unknown))}")
        if not (short := resolve(commit)):
            parser.error(f"--against: git knows no commit {commit!r}")
        args.commits[short] = expand(named.split(",")) if named else rows
    if any(value is not None and value <= 0 for value in (args.rounds, args.seconds)):
        parser.error("--rounds and --seconds must be positive")
    if args.write and set(args.contenders) != set(CONTENDERS):
        parser.error("--write needs every contender: the table compares with the best of them")
    return args


def expand(names: list[str]) -> list[str]:
    return [row for name in names for row in GROUPS.get(name, [name])]


def run_here(rows: list[Row], args: argparse.Namespace, fixtures: Fixtures) -> dict[str, Result]:
    results, earlier = {}, decode(publish.recorded("benchmarks")) if args.no_sweep else {}
    commits = {Commit(name, fixtures.folder): named for name, named in args.commits.items()}
    for (name, python), group in groupby(rows, lambda row: (row.workload, row.python)):
        sharing, workload = list(group), WORKLOADS[name](fixtures)
        rounds, seconds = args.rounds or workload.schedule[0], args.seconds or workload.schedule[1]
        # A row that has not been recorded takes the settings of its workload's plain row.
        settled = earlier.get(sharing[0].name) or earlier.get(name, Result())
        contest = Contest(workload, sharing, args.contenders, rounds, seconds, settled, commits)
        for contender in contest.entrants():
            preload(contender)  # An import can turn the GIL back on, so it comes before the check.
        if python not in (None, this_python()):
            note = f"not run (needs Python {python}, was given {this_python()})"
            results |= {row.name: Result(notes=[note]) for row in sharing}
            continue
        results |= contest.run(publish.environment(*_PACKAGES))
    return results


def run_there(
    rows: list[Row], args: argparse.Namespace, fixtures: Fixtures, python: str
) -> dict[str, Result]:
    flag = "python" + python.replace(".", "")
    note = f"not run (needs `--{flag} PATH`)"
    if executable := getattr(args, flag):
        reply = fixtures.folder / f"{flag}.json"
        command = [
            *(executable, "-m", "benchmarks", f"--reply-to={reply}"),
            *(f"--{name}={value}" for name in ("rounds", "seconds") if (value := vars(args)[name])),
            *["--no-sweep"] * args.no_sweep,
            *(["--against", *args.against] if args.against else []),
            *("--contenders", *args.contenders, "--only", *(row.name for row in rows)),
        ]
        # Without this, torchvision's import of triton would switch the GIL back on.
        gil = {"PYTHON_GIL": "0"} if python.endswith("t") else {}
        try:
            subprocess.run(command, check=True, env=os.environ | gil)
        except (OSError, subprocess.CalledProcessError) as error:
            print(error, file=sys.stderr)
            note = f"not run (Python {python} failed)"
        else:
            return decode(json.loads(reply.read_text()))
    return {row.name: Result(notes=[note]) for row in rows}


def this_python() -> str:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return version
    return f"{version}t with the GIL on" if publish.gil_enabled() else f"{version}t"


def encode(results: dict[str, Result]) -> dict[str, dict]:
    return {name: asdict(result) for name, result in results.items()}


def decode(data: dict[str, dict]) -> dict[str, Result]:
    return {name: Result.from_json(result) for name, result in data.items()}


def main() -> int:
    args = parse()
    if args.write:
        publish.require_section("benchmarks")
    rows = [row for row in ROWS if row.name in args.only]
    results: dict[str, Result] = {}
    with Fixtures() as fixtures:
        for python, group in groupby(rows, lambda row: row.python):
            if args.reply_to or python in (None, this_python()):
                results |= run_here(list(group), args, fixtures)
            else:
                results |= run_there(list(group), args, fixtures, python)
    if args.reply_to:
        args.reply_to.write_text(json.dumps(encode(results)))
        return 0
    print(report.render(results))
    if args.write:
        published = decode(publish.record("benchmarks", encode(results)))
        publish.write_section("benchmarks", report.render(published))
        chart.draw(published, publish.CHART)
    ran = [result for result in results.values() if result.environment]
    return int(OURS in args.contenders and any(OURS not in result.figures for result in ran))


if __name__ == "__main__":
    sys.exit(main())
