"""The `ukpjax` command. Results go to standard output, and everything else to standard error."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax

import ukpjax
from ukpjax.cli import _compare, _fingerprint, _fit, _forecast, _predict
from ukpjax.cli._cache import keeping_programs

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's own, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="ukpjax",
        description="Compare representations, learn kernels from tables, and forecast series.",
        epilog="`ukpjax COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"ukpjax {ukpjax.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (_compare, _fingerprint, _fit, _predict, _forecast):
        command.register(commands)
    for options in commands.choices.values():
        options.add_argument(
            "--no-cache", action="store_true", help="neither read nor keep compiled programs"
        )
    args = parser.parse_args(argv)

    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = _show_note
        try:
            with keeping_programs(not args.no_cache):
                args.run(args)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # as in `| head`; Python would complain again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except OSError as error:
            return _fail(f"{error.filename}: {error.strerror}" if error.filename else error)
        except MemoryError as error:
            return _fail(f"out of memory. {error}")
        except (ValueError, TypeError, ImportError, jax.errors.JaxRuntimeError) as error:
            return _fail(error)
    return 0


def _show_note(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"note: {message}", file=sys.stderr)


def _fail(message: object) -> int:
    print(f"ukpjax: error: {message}", file=sys.stderr)
    return 1
