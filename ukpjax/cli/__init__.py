"""The `ukpjax` command. Results go to standard output, and everything else to standard error."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence

import jax

import ukpjax
from ukpjax.cli import _compare, _fingerprint, _fit, _forecast, _predict
from ukpjax.cli._cache import keeping_programs

__all__ = ["main"]

# Each module's docstring is its command's help.
_COMMANDS = {
    "compare FILE...": _compare,
    "fingerprint FILE": _fingerprint,
    "fit TABLE --target COLUMN": _fit,
    "predict MODEL TABLE": _predict,
    "forecast TABLE --steps N": _forecast,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's own, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="ukpjax",
        description="Compare representations, learn kernels from tables, and forecast series.",
        epilog="`ukpjax COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"ukpjax {ukpjax.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for usage, command in _COMMANDS.items():
        options = commands.add_parser(
            usage.split()[0],
            help=(command.__doc__ or "").partition("\n")[0],
            description=command.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            usage=f"ukpjax {usage} [options]",
        )
        command.add_options(options)
        options.add_argument("--no-cache", action="store_true", help="use no stored programs")
        options.set_defaults(run=command.run, flags=re.findall(r"--[\w-]+", options.format_help()))
    args = parser.parse_args(argv)

    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: _say("note", message, args.flags)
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
            fault: object = f"{error.filename}: {error.strerror}" if error.filename else error
        except MemoryError as error:
            fault = f"out of memory. {error}"
        except (ValueError, TypeError, ImportError, jax.errors.JaxRuntimeError) as error:
            fault = error
        else:
            return 0
    _say("ukpjax: error", fault, args.flags)
    return 1


def _say(kind: str, message: object, flags: Sequence[str]) -> None:
    """Print one of the library's messages, with its advice in this command's options."""

    def option(found: re.Match[str]) -> str:
        name, value = found[1].replace("_", "-"), (found[2] or "").strip("='\"")
        if f"--no-{name}" in flags and value in ("True", "False"):
            return f"--no-{name}" if value == "False" else f"leave out --no-{name}"
        if f"--{name}" in flags:
            return f"--{name} {value.replace('True', '')}".strip()
        return found[0] + " in Python" * bool(found[2])

    text = re.sub(r"`(\w+)(=[^`]*)?`", option, str(message))
    text = re.sub(r"(?:rows? )?\d+ \(index (line \d+)\)", r"\1", text)
    print(f"{kind}: {text}", file=sys.stderr)
