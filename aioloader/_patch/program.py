"""Runs a script or module as `python` would, under `patch()`."""

import builtins
import importlib.machinery
import io
import json
import os
import pkgutil
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from aioloader._patch.switch import patch


def keep_gil_off() -> None:
    """On a free-threaded build, start this command again with the GIL held off.

    An import such as triton's would switch it on, and Python takes the setting only at start-up.
    """
    chosen = os.environ.get("PYTHON_GIL") or "gil" in sys._xoptions
    if chosen or not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return
    # An ordinary build would refuse to start under PYTHON_GIL=0, so children get another variable.
    os.environ["AIOLOADER_GIL_OFF"] = "1"
    command = [sys.executable, "-X", "gil=0", *sys.orig_argv[1:]]
    if os.name == "nt":  # There, exec would hand the prompt back while the program still runs.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


def run(script: str, module: str | None, arguments: list[str], options: dict[str, Any]) -> None:
    """The program keeps this process's `__main__`, for its threads and exit hooks to find."""
    patch(**options)
    _pass_on(options)
    try:
        _execute(script, module, arguments)
    except SystemExit:
        raise
    except BaseException as error:
        _report_from(error.__traceback__)
        raise


def _report_from(frames: TracebackType | None) -> None:
    """Python reports the error and sets the exit status. Its hook is given the program's frames."""
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = report


def _execute(script: str, module: str | None, arguments: list[str]) -> None:
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __cached__=None)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if module is not None:
        sys.argv[:] = ["-m", *arguments]
        run_module(module)
        return
    sys.argv[:] = [script, *arguments]
    path = os.path.abspath(script)
    archive = pkgutil.get_importer(path) is not None  # a folder or zip file with a __main__.py
    if archive or not sys.flags.safe_path:
        first = path if archive else os.path.dirname(os.path.realpath(path))
        sys.path[: 0 if sys.flags.safe_path else 1] = [first]
    if archive:
        run_module("__main__", alter_argv=False)
        return
    main.__file__ = path
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _pass_on(options: dict[str, Any]) -> None:
    """Launchers start ranks and workers as new Pythons, which `children` has patch themselves."""
    folder = str(Path(__file__).with_name("children"))
    others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and p != folder]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others])
    os.environ["AIOLOADER_RUN"] = json.dumps(options)
