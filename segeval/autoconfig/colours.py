"""Detectors of raster images whose classes are colours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from segeval.autoconfig.decision import Decision, FileSet, Resolution, Source
from segeval.dataset.probes import FileProbe
from segeval.errors import InputError, UsageError
from segeval.findings import Code, Finding
from segeval.io.rasters import NEAR_BLACK_DISTANCE, compute_colour_distance, infer_class_colours
from segeval.io.value_profile import HALF_OF_8_BITS
from segeval.masks.segmentation import Side
from segeval.protocol.labels import BLACK, format_colour, format_label, is_colour
from segeval.scoring.resolved_protocol import Validator

_MAX_LISTED_COLOURS = 255


def detect_reference_colours(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `reference.colours` if any reference is in colour, or if their palettes conflict.

    Returns None if the references are not rasters, are soft, or already have `colours` set.
    """
    probes, protocol = files.get_probes(resolution), resolution.protocol
    rules = protocol.reference
    if rules.colours or rules.is_soft or not _are_rasters(probes):
        return None
    is_coloured = any(probe.is_coloured for probe in probes)
    if protocol.structures:
        labels = (n for structure in protocol.structures.values() for n in structure.reference)
        is_by_colour = is_coloured or any(map(is_colour, labels))
    else:
        is_by_colour = (
            is_coloured or any(map(_has_black_label, probes)) or _have_palette_conflicts(probes)
        )
    if not is_by_colour:
        return _keep_stored_values(Side.REFERENCE, probes)
    settings: dict[str, Any] = {"reference.colours": "exact"}
    message = "The references' classes are matched by colour"
    counts = _sum_counts(probe.colour_counts for probe in probes)
    lacks_black = (
        bool(counts)
        and compute_colour_distance(BLACK, counts) > NEAR_BLACK_DISTANCE
        and not rules.background
    )
    if lacks_black:
        settings["reference.background"] = format_colour(counts.most_common(1)[0][0])
        message += (
            f", with the most frequent, {settings['reference.background']}, as the background"
        )
    evidence = Finding("info", Code.BY_COLOUR, f"{message}.")
    return Decision(settings, evidence, needs_all_files=lacks_black or not is_coloured)


def detect_matching_colours(files: FileSet, resolution: Resolution) -> Decision | None:
    """Read a model's or rater's images by colour, where their stored values would not match.

    The background is always the references' or black, so an inverted mask stays inverted.

    Returns None if there is nothing to set or validate.
    """
    probes, side, protocol = files.get_probes(resolution), files.side, resolution.protocol
    rules, references = protocol.get_side_rules(side), resolution.reference_probes
    if rules.is_soft or not _are_rasters(probes):
        return None
    colours = {colour for probe in probes for colour in probe.colour_counts}
    background = protocol.reference.background if protocol.reference.colours else None
    settings: dict[str, Any]
    has_black_background = BLACK in colours and background not in colours
    if rules.colours and files.source == Source.RATER and background and has_black_background:
        message = f"The background of {files.description} is black."
        settings = {"reference.background": format_label(BLACK)}
        return Decision(settings, Finding("info", Code.BY_COLOUR, message))
    if rules.colours:
        return None
    # If the references are read by colour, so are grey images, unless they hold small indices or
    # probabilities.
    has_indices = any(
        probe.values and not probe.palette and (
            0 < probe.values.maximum < HALF_OF_8_BITS or probe.values.probability_scale
        )
        for probe in probes
    )  # fmt: skip
    is_coloured = any(probe.is_coloured for probe in probes)
    has_palettes = len({p.palette for p in (*references, *probes) if p.palette}) > 1
    is_by_colour = is_coloured or _have_palette_conflicts([*references, *probes])
    if not (is_by_colour or (protocol.reference.colours and not has_indices)):
        return Decision(needs_all_files=True) if has_palettes else _keep_stored_values(side, probes)
    settings = {f"{side}.colours": "exact"}
    if background and not rules.background and not has_black_background:
        settings[f"{side}.background"] = format_label(background)
    if files.source == Source.RATER:
        indices = {c: n for probe in references for n, c in probe.palette_in_use.items()}
        inherited = rules.relabel or {}
        if relabel := {
            format_label(c): inherited.get(n, n) for c, n in sorted(indices.items()) if n
        }:
            settings["reference.relabel"] = relabel
    evidence = Finding(
        "info", Code.BY_COLOUR, f"The classes of {files.description} are matched by colour."
    )
    return Decision(settings, evidence, needs_all_files=bool(background) or not is_coloured)


def detect_class_colours(files: FileSet, resolution: Resolution) -> Decision | None:
    """Replace `colours: nearest` by the list of the classes' colours.

    Raises `UsageError` if no colour other than the background can be inferred.
    """
    rules, side = resolution.protocol.get_side_rules(files.side), files.side
    if rules.colours != "nearest":
        return None
    classes = {*_list_class_colours(files, resolution), rules.background or BLACK}
    if len(classes) < 2:
        raise UsageError(
            f"{side}.colours: the images have no uniform area from which to infer a class colour. List the "
            "colours, as in ['#000000', '#ff0000']."
        )
    colours = list(map(format_label, sorted(classes)))
    message = f"Each pixel of {files.description} takes the nearest of {len(colours)} colours."
    evidence = Finding("info", Code.BY_COLOUR, message)
    return Decision({f"{side}.colours": colours}, evidence, needs_all_files=True)


def _list_class_colours(files: FileSet, resolution: Resolution) -> Sequence[int]:
    """Return the references' colours or, where those have none, the solid colours of `files`."""
    rules, references = resolution.protocol.reference, resolution.reference_probes
    if isinstance(rules.colours, tuple):
        return rules.colours
    probes = files.get_probes(resolution)
    has_colours = rules.colours or any(probe.palette for probe in references)
    are_greys = not any(probe.is_coloured for probe in probes) and any(
        probe.values and probe.values.maximum > HALF_OF_8_BITS for probe in references
    )
    if references and (has_colours or are_greys) and not rules.is_soft:
        counts = _sum_counts(probe.colour_counts for probe in references)
        return [colour for colour, _ in counts.most_common(_MAX_LISTED_COLOURS)]
    return infer_class_colours(_sum_counts(probe.solid_colour_counts for probe in probes))


def _keep_stored_values(side: Side, probes: Sequence[FileProbe]) -> Decision:
    """Return the decision to read `side` by stored value, valid for files with the palette of `probes`.

    A colour image needs no validator, since reading it by value raises an error.
    """
    palettes = {probe.palette for probe in probes}
    if len(palettes) > 1:
        return Decision(needs_all_files=True)
    has_black_label = any(map(_has_black_label, probes))
    validate = Validator(_validate_palette, side, palettes.pop(), has_black_label)
    return Decision(validate_sample=validate)


def _validate_palette(
    side: Side, palette: tuple[int, ...], has_black_label: bool, probe: FileProbe
) -> None:
    """Raise `InputError` if a raster image of `side` differs from the sample in its palette.

    `palette` and `has_black_label` describe the sample.
    """
    if probe.side != side or not probe.values or not probe.is_raster:
        return
    if probe.palette != palette or (_has_black_label(probe) and not has_black_label):
        raise InputError("has a palette that differs from that of the sampled files.")


def _are_rasters(probes: Sequence[FileProbe]) -> bool:
    return bool(probes) and all(probe.is_raster for probe in probes)


def _sum_counts(all_counts: Iterable[Mapping[int, int]]) -> Counter[int]:
    """Add up `all_counts`, with the keys sorted so that ties do not depend on the files' order."""
    total = Counter[int]()
    for counts in all_counts:
        total.update(counts)
    return Counter(dict(sorted(total.items())))


def _has_black_label(probe: FileProbe) -> bool:
    """Return True if `probe` uses a nonzero palette index whose colour is black."""
    return any(value and colour == BLACK for value, colour in probe.palette_in_use.items())


def _have_palette_conflicts(probes: Sequence[FileProbe]) -> bool:
    """Return True if two of `probes` store one colour under different palette indices."""
    entries = {entry for probe in probes for entry in probe.palette_in_use.items()}
    has_repeats = any(len({*p.palette_in_use.values()}) < len(p.palette_in_use) for p in probes)
    return not has_repeats and len({colour for _, colour in entries}) < len(entries)
