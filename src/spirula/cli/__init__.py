"""The `spirula` command."""

import io
import os
import sys
from collections.abc import Sequence

import tyro

from spirula.cli import commands
from spirula.errors import SpirulaError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Bad input gets a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # labels and sampled text may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = tyro.cli(
            commands.Command,
            args=arguments,
            prog="spirula",
            description="Sequence models that train in parallel and run as an exact stream.",
            config=(
                tyro.conf.OmitSubcommandPrefixes,
                tyro.conf.OmitArgPrefixes,
                tyro.conf.FlagCreatePairsOff,
            ),
        )
        command.execute()
    except BrokenPipeError:  # the reader has had enough; nothing may be flushed to it at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (SpirulaError, OSError, MemoryError) as error:
        print(f"spirula: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("spirula: interrupted. A fit can go on with --resume.", file=sys.stderr)
        return 130
    return 0
