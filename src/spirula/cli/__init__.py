"""The `spirula` command."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import tyro

from spirula import __version__
from spirula.cli import commands
from spirula.errors import SpirulaError
from spirula.training.options import Training

_DESCRIPTION = """Train sequence models in parallel, and run them as exact, real-time streams.

Run spirula COMMAND --help for a command's options, or spirula --version for the version."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Bad input gets a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # labels and sampled text may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:  # this process runs only the command
        _collect_less()
    if list(sys.argv[1:] if arguments is None else arguments) == ["--version"]:
        print(f"spirula {__version__}")
        return 0
    command = None
    try:
        parsed = tyro.cli(
            commands.all_commands(),
            args=arguments,
            prog="spirula",
            description=_DESCRIPTION,
            config=(
                tyro.conf.OmitSubcommandPrefixes,
                tyro.conf.OmitArgPrefixes,
                tyro.conf.FlagCreatePairsOff,
                tyro.conf.DisallowNone,
            ),
        )
        command = commands.command_in(parsed)
        is_quiet = isinstance(command, Training) and command.quiet
        with _showing_log(not is_quiet and os.environ.get("RANK", "0") == "0"):
            commands.execute(command)
    except BrokenPipeError:  # the reader closed the pipe, so nothing may be flushed to it at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        advice = (
            " To continue the fit, run it again with --resume."
            if isinstance(command, Training)
            else ""
        )
        print(f"spirula: interrupted.{advice}", file=sys.stderr)
        return 130
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        print(f"spirula: {message}", file=sys.stderr)
        return 1
    return 0


def _collect_less() -> None:
    """Skip full garbage collections, which take a second once torch is imported."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def _explain(error: Exception) -> str | None:
    """Return a message if the input or the machine caused the error, and None for a bug."""
    torch = sys.modules.get("torch")
    if torch and isinstance(error, torch.OutOfMemoryError):
        return "The GPU ran out of memory. Use a smaller batch, model or length, or --device cpu."
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "This machine ran out of memory. Use a smaller batch, model or length."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) if isinstance(error, SpirulaError | OSError) else None


@contextmanager
def _showing_log(is_shown: bool) -> Iterator[None]:
    """Show what the library reports, such as what it read, on standard error."""
    logger, handler = logging.getLogger("spirula"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.INFO if is_shown else logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
