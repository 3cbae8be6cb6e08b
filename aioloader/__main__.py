"""`python -m aioloader`: `demo`, `check` and `run`."""

import argparse
import os
import pkgutil
import sys

from aioloader import AioLoader, check
from aioloader._patch import program


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m aioloader")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a small model from a built-in loopback store")
    checking = commands.add_parser("check", help="compare a loader's concurrent and serial reads")
    checking.add_argument("target", metavar="module:function", help="returns the AioLoader")
    checking.add_argument(
        "--batches", type=int, help="how many to read (default: about 512 samples)"
    )
    running = commands.add_parser(
        "run",
        help="run a program with every DataLoader on aioloader",
        usage="%(prog)s [--num-workers auto|N] (script.py | -m module) ARGS...",
    )
    running.add_argument(
        "--num-workers",
        type=_workers,
        default={},
        metavar="auto|N",
        help="threads for every loader, or auto to tune them (default: each loader's own number)",
    )
    running.add_argument("-m", dest="module", metavar="module", help="run a module, as python -m")
    running.add_argument("script", nargs="?", metavar="script.py")
    own, theirs = _split(sys.argv[1:] if arguments is None else arguments)
    options, unknown = parser.parse_known_args(own)
    if unknown and options.command == "run":
        running.error(
            f"run has no option {unknown[0]}. Python's own options go before -m aioloader, and "
            "the program's after its name"
        )
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")

    if options.command == "run":
        if options.module is None and options.script is None:
            running.error("give a script, or -m and a module")
        if options.module is None and not os.path.exists(options.script):
            running.error(f"there is no file {options.script!r}")
        if arguments is None:  # A caller that passes arguments has a process of its own to keep.
            program.keep_gil_off()
        program.run(options.script, options.module, theirs, options.num_workers)
        return 0
    if options.command == "demo":
        from aioloader._demo import run

        run()
        return 0
    module, _, name = options.target.partition(":")
    if not name or module.endswith(".py"):
        checking.error(
            f"expected module:function, such as train:make_loader, not {options.target!r}"
        )
    if options.batches is not None and options.batches < 1:
        checking.error("--batches must be at least 1")
    try:
        function = pkgutil.resolve_name(options.target)
    except (ImportError, AttributeError, ValueError) as error:
        checking.error(f"cannot load {options.target}: {error}")
    loader = function() if callable(function) else function
    if not isinstance(loader, AioLoader):
        checking.error(f"{options.target} gave a {type(loader).__name__}, not an AioLoader")
    report = check(loader, options.batches)
    print(report)
    return 0 if report.ok else 1


def _workers(text: str) -> dict[str, int | None]:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected auto or a number of threads, not {text!r}")
    return {"num_workers": None if text == "auto" else int(text)}


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """All that follows the name of `run`'s program is the program's, whatever it looks like."""
    for at in range(1, len(arguments)) if arguments[:1] == ["run"] else ():
        word, before = arguments[at], arguments[at - 1]
        is_value = len(before) > 2 and "--num-workers".startswith(before)
        if not (word.startswith("-") or is_value) or (word.startswith("-m") and word != "-m"):
            return arguments[: at + 1], arguments[at + 1 :]
    return arguments, []


if __name__ == "__main__":
    sys.exit(main())
