"""Measure aioloader's start-up, its memory and what each feature costs.

Exits non-zero if a row could not be measured. A missed target is only reported.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from .. import publish
from ..fixtures import Fixtures
from ..isolate import ChildFailed
from . import Line, counters, interrupt, memory, objects, randomness, startup

ROWS: dict[str, Callable[[Fixtures], Iterator[Line]]] = {
    "first-batch": startup.first_batch,
    "billion": startup.billion,
    "scale": memory.scale,
    "paths": memory.paths,
    "rng-jpeg": randomness.jpeg,
    "rng-idle": randomness.idle,
    "statistics": counters.counters,
    "ctrl-c": interrupt.ctrl_c,
    "objects": objects.object_folder,
}


def render(results: dict[str, dict[str, Any]]) -> str:
    lines, environments = [], defaultdict(list)
    for name in filter(results.__contains__, ROWS):
        environments[results[name]["environment"]].append(name)
        for what, measured, target, met in results[name]["lines"]:
            outcome = target if met is None else f"{target}: {publish.verdict(met)}"
            lines.append([name, what, measured, outcome])
    notes = "\n".join(f"- {', '.join(names)}: {where}." for where, names in environments.items())
    return f"{publish.table(['row', 'what', 'measured', 'target'], lines)}\n\n{notes}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--write", action="store_true", help="update the table in docs/")
    args = parser.parse_args()
    if args.write:
        publish.require_section("costs")
    environment = publish.environment("torchvision", "obstore")
    results, failed = {}, False
    with Fixtures() as fixtures:
        for name in args.only:
            lines = []
            try:
                for line in ROWS[name](fixtures):
                    print(f"{name}: {line.what}: {line.measured}", file=sys.stderr)
                    lines.append(line)
            except (ChildFailed, ImportError) as error:
                failed = True
                lines.append(Line("not run", str(error)))
            results[name] = {"lines": lines, "environment": environment}
    print(render(results))
    if args.write:
        publish.write_section("costs", render(publish.record("costs", results)))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
