"""The command line: arguments in, library calls out, readable output."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ragserve.errors import RagserveError, UsageError


def main() -> NoReturn:
    status = run(sys.argv[1:])
    # Everything is closed by now, and tearing torch down would take another second.
    logging.shutdown()
    sys.stderr.flush()
    os._exit(status)


def run(argv: Sequence[str]) -> int:
    """The exit status: 0 done, 1 failed, 2 bad usage, 130 interrupted."""
    try:
        from ragserve.cli.arguments import parse  # Here, so that Ctrl-C is caught from the first moment.

        arguments = parse(argv)
        from ragserve.cli import commands  # Only now, so that --help is instant.

        status = commands.dispatch(getattr(commands, f"run_{arguments.command}"), arguments)
        sys.stdout.flush()
    except RagserveError as error:
        print(f"ragserve: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("\nragserve: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has all it wants, as with `| head`.
        return 0
    return status
