"""The `transformer-fp8` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from transformer_fp8 import __version__
from transformer_fp8._cli import bench, check, compare, estimate
from transformer_fp8._cli.arguments import BadInput
from transformer_fp8._core.table import printable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="transformer-fp8", description="FP8 training for PyTorch."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    modules = {"check": check, "compare": compare, "estimate": estimate, "bench": bench}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except BadInput as error:
        parser.exit(2, f"transformer-fp8: error: {printable(str(error))}\n")
