"""`python -m aioloader demo` and `python -m aioloader check module:function`."""

import argparse
import pkgutil
import sys

from aioloader import AioLoader, check


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m aioloader")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a small model from a built-in loopback store")
    checking = commands.add_parser("check", help="compare a loader's concurrent and serial reads")
    checking.add_argument("target", metavar="module:function", help="returns the AioLoader")
    checking.add_argument(
        "--batches", type=int, help="how many to read (default: about 512 samples)"
    )
    options = parser.parse_args(arguments)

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


if __name__ == "__main__":
    sys.exit(main())
