"""Shell quoting for POSIX shells, cmd.exe and PowerShell."""

import os
import re
import shlex
import subprocess


def format_command_line(arguments: list[str], is_windows: bool = os.name == "nt") -> str:
    """Return `arguments` as one quoted line for a POSIX shell or, if `is_windows`, a Windows shell."""
    if not is_windows:
        return shlex.join(arguments)
    # cmd.exe and PowerShell both accept double quotes. A leading space forces list2cmdline to add
    # them, and is then removed.
    return " ".join(
        argument
        if re.fullmatch(r"[\w./\\:=-]+", argument)
        else '"' + subprocess.list2cmdline([f" {argument}"])[2:]
        for argument in arguments
    )


def strip_single_quotes(argument: str) -> str:
    """Remove enclosing single quotes from `argument`: cmd.exe, unlike other shells, keeps them."""
    return match[1] if (match := re.fullmatch(r"'([^']+)'", argument)) else argument
