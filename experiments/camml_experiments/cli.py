"""What every console script shares: help, messages, and one line for a fault in the input."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags


def parse(
    values: flags.FlagValues, argv: Sequence[str], usage: str, positional: bool = False
) -> list[str]:
    """Parses the command line into `values`, and returns the positional arguments."""
    if {"--help", "-h", "--helpfull", "--helpshort"} & {*argv[1:]}:
        print(
            usage.strip(), *values.get_help(include_special_flags=False).splitlines()[2:], sep="\n"
        )
        raise SystemExit(0)
    rest = values(list(argv))[1:]
    if rest and not positional:
        raise ValueError(f"unexpected argument {rest[0]!r}: flags are written --name=value")
    return rest


def _log_to_terminal() -> None:
    """Shows this project's messages, without those of the libraries beneath it."""
    for name in "camml_jax", "camml_experiments":
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO)


def binary(main: Callable[[Sequence[str]], Any]) -> Callable[[], None]:
    """Makes a console script. Set `CAMML_TRACEBACK=1` to see where an error came from."""

    def run() -> None:
        _log_to_terminal()
        try:
            main(sys.argv)
        except KeyboardInterrupt:
            sys.exit(130)
        except (flags.Error, ValueError, OSError, ImportError, FloatingPointError) as error:
            if os.environ.get("CAMML_TRACEBACK"):
                raise
            sys.exit(f"error: {' '.join(str(error).split())}")

    return run
