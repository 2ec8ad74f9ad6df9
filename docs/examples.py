"""Run the commands of a documentation page on the sample data, and insert their output.

Commands in `sh` blocks are only run. In `console` blocks, each is followed by its output.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "sample_data"
_CODE_BLOCK_PATTERN = re.compile(r"(?:Save this as `(.+?)`:\s+)?```(\w+)\n(.*?)```", re.DOTALL)
_PROGRESS_PREFIXES = ("Finished ", "Compiling ")


def run_command(line, directory):
    """Run the command `line`, check its exit code, and return its output without progress lines."""
    arguments = shlex.split(line, comments=True)
    if arguments[0] == "head":
        return (directory / arguments[3]).read_text("utf-8").splitlines()[: int(arguments[2])]
    process = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=directory,
        env=os.environ | {"COLUMNS": "88", "PYTHONUTF8": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    assert process.returncode == int(line.partition("# exit code ")[2] or 0), (line, process.stdout)
    return [
        output_line.rstrip()
        for output_line in process.stdout.splitlines()
        if not output_line.startswith(_PROGRESS_PREFIXES)
    ]


def insert_command_output(text):
    """Return the Markdown `text` with the output in its `console` blocks regenerated."""

    def run_block(block):
        name, language, content = block.groups()
        if name:
            (directory / name).write_text(content, "utf-8")
        for line in re.findall(r"^segeval .*", content, re.MULTILINE) if language == "sh" else ():
            if not line.endswith("\\"):  # multi-line commands refer to data that is not in SAMPLES
                run_command(line, directory)
        if language != "console":
            return block[0]
        commands = re.findall(r"^\$ (.*)", content, re.MULTILINE)
        lines = [
            output_line
            for line in commands
            for output_line in (f"$ {line}", *run_command(line, directory))
        ]
        return "```console\n" + "\n".join(lines).rstrip() + "\n```"

    if "```console" not in text:
        return text
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        shutil.copytree(SAMPLES, directory / "sample_data")
        return _CODE_BLOCK_PATTERN.sub(run_block, text)
