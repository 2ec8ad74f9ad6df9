"""segeval view"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from segeval.cli import options
from segeval.errors import UsageError, format_suggestion


def view(
    results: Annotated[
        list[str],
        typer.Argument(
            metavar="RESULTS...",
            help="Give result directories, NAME=DIR, or one audit.",
        ),
    ],
    images: options.Images = None,
    case: Annotated[str | None, typer.Option(metavar="NAME", help="Start at this case.")] = None,
    structure: Annotated[
        str | None, typer.Option(metavar="NAME", help="Start at this structure.")
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, max=65535, help="Listen on this port, and not on any free one."
        ),
    ] = 0,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the address.")
    ] = False,
) -> None:
    """Open a local page that shows the voxels behind any row."""
    import os
    import webbrowser
    from threading import Thread
    from urllib.parse import urlencode

    from segeval.auditing.outcome import load_audit
    from segeval.cli import terminal
    from segeval.kernels import load_all_kernels
    from segeval.results.results import load_results
    from segeval.storage.output_files import AUDIT
    from segeval.viewer.cases import Viewer
    from segeval.viewer.review import Review
    from segeval.viewer.server import serve

    if images and not images.exists():
        raise UsageError(f"{images} does not exist. Check the path.")
    review = None
    if len(results) == 1 and Path(results[0], AUDIT).is_file():
        rows, models = load_audit(Path(results[0]))
        review = Review(rows, models)
    else:
        models = {
            f"{name} (run {number})" if paths[1:] else name: load_results(path)
            for name, paths in options.parse_result_arguments(results).items()
            for number, path in enumerate(paths, start=1)
        }
    tables, start = [model_results.table for model_results in models.values()], {}
    for kind, name, known in (
        ("case", case, {name for table in tables for name in table.cases}),
        ("structure", structure, {name for table in tables for name in table.structures}),
    ):
        if name is not None:
            if name not in known:
                raise UsageError(
                    f"The results have no {kind} '{name}'. {format_suggestion(name, known)}"
                )
            start[kind] = name

    def announce_address(address: str) -> None:
        if start:
            address += f"#{urlencode(start)}"
        with terminal.stdout.suppress_broken_pipe():
            print(address, flush=True)
        terminal.print_stderr("Press Ctrl-C to stop.")
        # Over SSH, a text browser would take the terminal.
        if not (no_browser or ("SSH_CONNECTION" in os.environ and "BROWSER" not in os.environ)):
            Thread(target=webbrowser.open, args=[address], daemon=True).start()

    with terminal.show_log_messages():
        viewer = Viewer(models, images, review)
        load_all_kernels()  # so that the first case is as quick as any other
    with suppress(KeyboardInterrupt):
        serve(viewer, port, announce_address)
