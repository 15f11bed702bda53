"""Finds the command, and turns an `InputError` into one message.

Command modules import what they run only when they run it, so that `--help` is instant.
"""

import argparse
import logging
import sys
from collections.abc import Sequence

from pmvla_jax.cli import ask, bench, data, demo, evaluate, export, plan, serve, train
from pmvla_jax.errors import InputError

_COMMANDS = (demo, train, plan, export, data, serve, evaluate, ask, bench)
_OVERRIDE = "--config."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="pmvla", description="PointmapVLA in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_to(commands)
    rest, overrides = _split_overrides(sys.argv[1:] if arguments is None else arguments)
    options = parser.parse_args(rest)
    if overrides and not hasattr(options, "config"):
        parser.error("this command takes no --config.KEY")
    options.overrides = overrides
    _log_to_terminal()
    try:
        options.run(options)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except ModuleNotFoundError as error:  # The install for simulators leaves JAX out.
        print(f"error: This command needs {error.name}. In the checkout, run: pip install .", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out each `--config.KEY=VALUE` and `--config.KEY VALUE`."""
    rest, overrides, remaining = [], {}, iter(arguments)
    for argument in remaining:
        if argument.startswith(_OVERRIDE):
            key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
            overrides[key] = value if equals else next(remaining, "")
        else:
            rest.append(argument)
    return rest, overrides


class _CurrentStderr(logging.Handler):
    """A progress bar replaces `sys.stderr` while it is shown, to keep messages above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _log_to_terminal() -> None:
    handler, logger = _CurrentStderr(), logging.getLogger("pmvla_jax")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    for name in ("absl", "asyncio"):  # Orbax's threads log, with tracebacks, the errors that it then raises.
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
