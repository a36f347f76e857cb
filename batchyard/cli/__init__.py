"""The `batchyard` command."""

import atexit
import contextlib
import errno
import gc
import io
import os
import sys
from collections.abc import Callable

from batchyard.console.messages import print_problems
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembering

_FILE_FIXES = {
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Check its owner and mode, and those of the folders above it."),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some disk space: quotas count files as well as bytes."),
    **dict.fromkeys((errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ESHUTDOWN), "Its file system may be down."),
    **dict.fromkeys((errno.EROFS, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR), "Check the path."),
    errno.EFBIG: "Raise ulimit -f.",
}


def main(arguments: list[str] | None = None) -> int:
    """Run a command line, and return its exit status: 0 if done or submitted, 1 if a run failed, and 2 if refused."""
    return guarded(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))


def _dispatch(arguments: list[str]) -> int:
    # Each branch imports only what it needs, so that commands start quickly on a login node.
    if any(item.partition("=")[0] == "--experiment" for item in arguments):
        from batchyard.cli.eurohpc import translate

        arguments = translate(arguments)
    if arguments and not arguments[0].startswith(("-", "~")) and "=" not in arguments[0]:
        from batchyard.cli.commands import run_command

        return run_command(arguments)
    from batchyard.cli.arguments import overrides_of
    from batchyard.cli.launch import launch, read_options

    if (options := read_options(arguments)).help or options.shell_completion or not arguments:
        from batchyard.cli import help_text

        return help_text.complete(overrides_of(options)) if options.shell_completion else help_text.show()
    return launch(arguments)


def guarded(command: Callable[[], int]) -> int:
    """Run a command, with no traceback for a refusal, an unusable file, Ctrl-C or a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A login node's locale may have no č.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Starting up makes many objects and almost no garbage, and at exit none needs collecting.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    try:
        with remembering():
            return command()
    except Refused as refusal:
        print_problems(refusal.problems)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.errno not in _FILE_FIXES:
            raise
        where = f"{error.filename} cannot be used" if error.filename else "A file cannot be written"
        print_problems([Problem("", None, f"{where}: {error.strerror}", _FILE_FIXES[error.errno])])
        return 2
