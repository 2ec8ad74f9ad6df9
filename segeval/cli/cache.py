"""segeval cache"""

from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

import typer

from segeval.cli import options
from segeval.errors import UsageError, format_count

if TYPE_CHECKING:
    from segeval.execution.cache import ReferenceCache

app = typer.Typer(help="Show or empty the reference cache.", no_args_is_help=True)


class CacheState(TypedDict):
    """The output of `segeval cache info --json` and `segeval cache clear --json`."""

    directory: str
    references: int
    bytes: int
    max_bytes: int
    removed: NotRequired[int]  # the references that `clear` removed


def _open_cache(cache_dir: Path | None) -> "ReferenceCache":
    """Return the cache in `cache_dir`, or the default cache if it is None.

    Raises `UsageError` if there is no default because there is no home directory.
    """
    from segeval.execution.cache import ReferenceCache

    if cache := ReferenceCache.from_directory(cache_dir):
        return cache
    raise UsageError("There is no home directory, and so no cache. Name one with --cache-dir.")


def _measure_cache(cache: "ReferenceCache") -> CacheState:
    sizes = [stat.st_size for stat in cache.list_entries().values()]
    return CacheState(
        directory=str(cache.directory),
        references=len(sizes),
        bytes=sum(sizes),
        max_bytes=cache.max_bytes,
    )


@app.command()
def info(cache_dir: options.CacheDir = None, json: options.Json = False) -> None:
    """Show where the cache is and how large."""
    from segeval.cli.terminal import show_json

    state = _measure_cache(_open_cache(cache_dir))
    if json:
        show_json(state)
    else:
        typer.echo(
            f"{state['directory']}: {format_count(state['references'], 'reference')}, "
            f"{state['bytes'] / 2**20:.1f} of at most {state['max_bytes'] >> 20:,} MiB"
        )


@app.command()
def clear(cache_dir: options.CacheDir = None, json: options.Json = False) -> None:
    """Remove every cached reference, and nothing else."""
    from segeval.cli.terminal import show_json

    cache = _open_cache(cache_dir)
    count_before = len(cache.list_entries())
    cache.prune(max_bytes=0)
    state = _measure_cache(cache)
    state["removed"] = count_before - state["references"]
    if json:
        show_json(state)
    else:
        typer.echo(f"Removed {format_count(state['removed'], 'reference')} from {cache.directory}")
