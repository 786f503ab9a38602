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

from spirula.cli import commands
from spirula.errors import SpirulaError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Bad input gets a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # labels and sampled text may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:  # the process is the command's own
        _collect_less()
    command = None
    try:
        command = tyro.cli(
            commands.all_commands(),
            args=arguments,
            prog="spirula",
            description="Sequence models that train in parallel and run as an exact stream.",
            config=(
                tyro.conf.OmitSubcommandPrefixes,
                tyro.conf.OmitArgPrefixes,
                tyro.conf.FlagCreatePairsOff,
            ),
        )
        is_quiet = isinstance(command, commands.Fit) and command.job.quiet
        with _showing_log(not is_quiet and os.environ.get("RANK", "0") == "0"):
            commands.execute(command)
    except BrokenPipeError:  # the reader has had enough; nothing may be flushed to it at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        advice = " The fit can go on with --resume." if isinstance(command, commands.Fit) else ""
        print(f"spirula: interrupted.{advice}", file=sys.stderr)
        return 130
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        print(f"spirula: {message}", file=sys.stderr)
        return 1
    return 0


def _collect_less() -> None:
    """Torch's modules hold many objects that never die. Searching them would take a second."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def _explain(error: Exception) -> str | None:
    """The message for an error that the input or the machine caused. A bug has none."""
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
