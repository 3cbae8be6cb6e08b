"""Earlier commits of aioloader, as contenders."""

import compileall
import importlib
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from .publish import ROOT


def resolve(name: str) -> str:
    """The commit's short hash, or an empty string if there is no such commit."""
    command = ["git", "rev-parse", "--quiet", "--verify", "--short", f"{name}^{{commit}}"]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()


class Commit:
    def __init__(self, name: str, scratch: Path) -> None:
        self.name = name
        self._folder = scratch / name
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def imported(self) -> Iterator[None]:
        """In this block, and in a child that is forked in it, `aioloader` is this commit's."""
        if not self._folder.exists():
            self._unpack()
        current = _exchange(self._modules)
        sys.path.insert(0, str(self._folder))
        try:
            package = importlib.import_module("aioloader")
            if not Path(package.__file__).is_relative_to(self._folder):
                raise ImportError(f"{package.__file__} was imported in place of {self.name}'s")
            yield
        finally:
            sys.path.remove(str(self._folder))
            self._modules = _exchange(current)

    def _unpack(self) -> None:
        self._folder.mkdir()
        command = ["git", "archive", self.name, "aioloader"]
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x"], cwd=self._folder, input=archive, check=True)
        # Otherwise a module that is imported on first use would be compiled on the clock.
        compileall.compile_dir(self._folder, quiet=1)


def _exchange(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Put `modules` in place of the package's imported modules, and return those."""
    names = [name for name in sys.modules if name.partition(".")[0] == "aioloader"]
    removed = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return removed
