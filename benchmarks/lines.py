"""A command whose rows each yield lines of a table: what was measured, and the figure."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import publish
from .fixtures import Fixtures
from .isolate import ChildFailed


class Line(NamedTuple):
    what: str
    measured: str


Rows = Mapping[str, Callable[[Fixtures], Iterator[Line]]]


def render(rows: Rows, results: dict[str, dict[str, Any]]) -> str:
    lines, environments = [], defaultdict(list)
    for name in filter(results.__contains__, rows):
        environments[results[name]["environment"]].append(name)
        lines += [[name, *line] for line in results[name]["lines"]]
    notes = "\n".join(f"- {', '.join(names)}: {where}." for where, names in environments.items())
    return f"{publish.table(['row', 'what', 'measured'], lines)}\n\n{notes}"


def main(
    section: str,
    description: str,
    rows: Rows,
    packages: Sequence[str],
    page: Path = publish.PAGE,
    on_request: Sequence[str] = (),
) -> int:
    """`section` names the command, its part of the docs and its stored results.

    The rows in `on_request` run only when `--only` names them.
    """
    usual = [name for name in rows if name not in on_request]
    prog = f"python -m benchmarks.{section}"
    parser = argparse.ArgumentParser(prog=prog, description=description)
    parser.add_argument(
        "--only", nargs="+", choices=rows, default=usual, metavar="ROW", help=", ".join(rows)
    )
    parser.add_argument("--write", action="store_true", help=f"update the table in {page.name}")
    args = parser.parse_args()
    if args.write:
        publish.require_section(section, page)
    environment = publish.environment(*packages)
    results, failed = {}, False
    with Fixtures() as fixtures:
        for name in args.only:
            lines = []
            try:
                for line in rows[name](fixtures):
                    print(f"{name}: {line.what}: {line.measured}", file=sys.stderr)
                    lines.append(line)
            except (ChildFailed, ImportError) as error:
                failed = True
                lines.append(Line("not run", str(error)))
            results[name] = {"lines": lines, "environment": environment}
    print(render(rows, results))
    if args.write:
        publish.write_section(section, render(rows, publish.record(section, results)), page)
    return int(failed)
