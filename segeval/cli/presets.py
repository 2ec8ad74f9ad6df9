"""segeval presets"""

from typing import Annotated, Any, TypedDict

import typer

from segeval.cli import options
from segeval.errors import UsageError, format_suggestion


class PresetEntry(TypedDict):
    """One preset in the output of `segeval presets --json`."""

    name: str
    reproduces: str
    checked_against: str
    protocol: dict[str, Any]  # the keys that the preset sets


def presets(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Print this preset in full.")
    ] = None,
    json: options.Json = False,
) -> None:
    """List the tools and challenges whose numbers segeval reproduces."""
    from rich.table import Table

    from segeval.cli import terminal
    from segeval.protocol.preset_files import PRESETS, list_preset_names, read_preset

    names = list_preset_names()
    if name is not None and name.lower() not in names:
        raise UsageError(f"There is no preset '{name}'. {format_suggestion(name, names)}")
    if json:
        terminal.show_json(_build_entry(name.lower()) if name else list(map(_build_entry, names)))
    elif name:
        terminal.print_stdout((PRESETS / f"{name.lower()}.yaml").read_text("utf-8").rstrip())
    else:
        table = Table("preset", "reproduces", "checked against", box=None, pad_edge=False)
        table.columns[0].no_wrap = True
        for preset_name in names:
            table.add_row(preset_name, *read_preset(preset_name).about)
        terminal.stdout.print(table)


def _build_entry(name: str) -> PresetEntry:
    from segeval.protocol.preset_files import read_preset

    preset = read_preset(name)
    return PresetEntry(
        name=name,
        reproduces=preset.about.reproduces,
        checked_against=preset.about.checked_against,
        protocol=preset.keys | ({"ranking": preset.ranking} if preset.ranking else {}),
    )
