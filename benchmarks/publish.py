"""Markdown tables, the description of the machine, and writing them into the docs."""

import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "benchmarks" / "README.md"
CHART = ROOT / "docs" / "benchmarks.svg"
RECORDS = Path(__file__).with_name("results")


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |"
        for line in (header, ["---"] * len(header), *lines)
    )


def gil_enabled() -> bool:
    return getattr(sys, "_is_gil_enabled", lambda: True)()


def environment(*packages: str) -> str:
    """The hardware, the interpreter, and the versions of those packages that are installed."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()})",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        platform.system(),
        f"Python {platform.python_version()}" + ("" if gil_enabled() else " with the GIL off"),
    ]
    for package in ("aioloader", "torch", *packages):
        with suppress(metadata.PackageNotFoundError):
            parts.append(f"{package} {metadata.version(package)}")
    return ", ".join(parts)


def recorded(section: str) -> dict[str, Any]:
    path = RECORDS / f"{section}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(section: str, rows: dict[str, Any]) -> dict[str, Any]:
    """Save rows over those last published, and return them all, so `--only` erases nothing."""
    merged = recorded(section) | rows
    RECORDS.mkdir(exist_ok=True)
    (RECORDS / f"{section}.json").write_text(json.dumps(merged, indent=1) + "\n")
    return merged


def require_section(section: str, page: Path = PAGE) -> None:
    """Fail before a long run, not after it."""
    if not (page.exists() and _pattern(section).search(page.read_text())):
        sys.exit(f"{page} needs <!-- {section}:start --> and <!-- {section}:end --> for --write")


def write_section(section: str, text: str, page: Path = PAGE) -> None:
    new = _pattern(section).sub(lambda old: f"{old[1]}\n\n{text}\n\n{old[2]}", page.read_text())
    page.write_text(new)


def _pattern(section: str) -> re.Pattern[str]:
    return re.compile(f"(<!-- {section}:start -->).*?(<!-- {section}:end -->)", re.DOTALL)
