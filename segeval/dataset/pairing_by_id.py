"""Pairing of predictions with references whose file names differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from segeval.dataset.case_ids import (
    FilenamePattern,
    find_filename_patterns,
    find_shared_affixes,
    infer_numbering_offset,
    is_unambiguous_pair,
    list_dropped_qualifiers,
    pair_by_numbers,
    pair_without_shared_tokens,
    tokenize_name,
)
from segeval.dataset.cohort import ONLY_PREDICTED, Cohort
from segeval.dataset.dicom_exports import pair_by_frame
from segeval.dataset.layouts import CaseListing, is_pattern
from segeval.dataset.mixed_directories import classify_content, group_by_suffix
from segeval.errors import SuggestedFix, format_list
from segeval.findings import Code, InputWarning
from segeval.io.file_roles import Role, infer_role
from segeval.io.files import get_stem
from segeval.io.slice_stacks import index_numbered_rasters
from segeval.masks.segmentation import Side
from segeval.protocol.input_sections import CaseRules

_MAX_SUFFIX_COUNT = 12
_PAIRED_BY_ID = "Files were paired by their ids."


@dataclass
class NamePairing:
    """Pairs two listings by file name, and records findings and validation errors in `cohort`."""

    cohort: Cohort
    predictions: CaseListing
    references: CaseListing
    rules: CaseRules

    def find_pairs(self) -> dict[str, str]:
        """Map reference stems to prediction stems. Validation errors are added to `cohort`."""
        self._drop_reference_copies()
        names, references = self.predictions.paths, self.references.paths
        common_names = set() if self.rules.offset else names.keys() & references.keys()
        identical = {name: name for name in common_names}
        if not (names and references):
            return {}
        if len(common_names) == len(references):
            self._report_other_predictions([name for name in names if name not in common_names])
            return identical
        if not common_names and (pairs := pair_by_frame(self.predictions, self.references)):
            self._report_pairs(pairs, ["Files were paired by their DICOM frame of reference."])
            return pairs
        patterns = find_filename_patterns(names, references, self.rules.offset or 0)
        patterns = [f for f in patterns if all(f.pairs.get(name) == name for name in common_names)]
        patterns = _filter_prediction_patterns(patterns)
        if (best := self._get_unambiguous_pattern(patterns)) and len(best.pairs) == len(references):
            return self._accept_pattern(best)
        is_explicit = best is not None and best.role == Role.PREDICTION and best.differs_by_suffix
        is_unresolved = not (
            self.rules.offset or is_explicit or self._covers_all_references(patterns)
        )
        if (
            is_unresolved
            and not common_names
            and (pairs := pair_without_shared_tokens(names, references))
        ):
            return self._accept_pairs(pairs)
        if not self._covers_all_references(patterns) and (offset := self._find_numbering_offset()):
            self._report_numbering_offset(offset, is_scored=bool(common_names))
        elif is_unresolved and (pairs := self._pair_mixed_names(patterns, identical)):
            return self._accept_pairs(pairs)
        elif best and not common_names and self._allows_partial_pairing(best):
            return self._accept_pattern(best)
        elif not common_names:
            self._report_unmatched_names(patterns)
        return identical

    def _drop_reference_copies(self) -> None:
        """Drop files such as a_gt from the predictions, if most have a counterpart such as a_pred."""
        paths, references = self.predictions.paths, self.references.paths
        others = {name: path for name, path in paths.items() if name not in references}
        copies = paths.keys() - others.keys()
        if not (others and copies) or any(infer_role(name) != Role.REFERENCE for name in copies):
            return
        if any(
            pattern.role == Role.PREDICTION and 2 * len(pattern.pairs) >= len(copies)
            for pattern in find_filename_patterns(others, references)
        ):
            self.predictions = replace(self.predictions, paths=others)

    def _classify_pattern(self, pattern: FilenamePattern) -> bool | None:
        """Return `classify_content` of the predictions in `pattern`."""
        return classify_content([self.predictions.paths[name] for name in pattern.pairs.values()])

    def _pair_mixed_names(
        self, patterns: list[FilenamePattern], identical: dict[str, str]
    ) -> dict[str, str]:
        """Return `pair_by_numbers` if it keeps `identical` and pairs more than any of `patterns`,
        else {}.
        """
        references = self.references.paths
        pairs = pair_by_numbers(self.predictions.paths, references)
        pair_count = max([len(identical), *(len(pattern.pairs) for pattern in patterns)])
        if len(pairs) <= pair_count or identical.items() - pairs.items():
            return {}
        ids = list(map(find_shared_affixes(references).extract_id, pairs))
        return pairs if len(pairs) == len(references) or self._are_case_ids(ids) else {}

    def _covers_all_references(self, patterns: list[FilenamePattern]) -> bool:
        return bool(patterns) and len(patterns[0].pairs) == len(self.references.paths)

    def _get_unambiguous_pattern(self, patterns: list[FilenamePattern]) -> FilenamePattern | None:
        """Return the most likely of `patterns`, or None if it is tied or its affixes conflict."""
        if not patterns or (len(patterns) > 1 and patterns[0].likelihood == patterns[1].likelihood):
            return None
        best = patterns[0]
        is_ambiguous = len(self.references.paths) == 1 and not is_unambiguous_pair(best)
        return None if best.has_other_numbers or is_ambiguous else best

    def _allows_partial_pairing(self, pattern: FilenamePattern) -> bool:
        """Return True if `pattern` is reliable although it leaves some references unpaired."""
        has_two_suffixes = all(
            map(pattern.get_distinct_suffix, (pattern.affixes, pattern.reference_affixes))
        )
        if pattern.differs_by_suffix and (len(pattern.pairs) > 1 or not has_two_suffixes):
            return True
        if self.rules.offset or all(
            map(is_pattern, (self.cohort.predictions, self.cohort.references))
        ):
            return True
        is_explicit = is_pattern(self.cohort.predictions) or self.rules.only
        ids = [pattern.affixes.extract_id(name) for name in pattern.pairs.values()]
        return not pattern.unpaired_ids and bool(is_explicit or self._are_case_ids(ids))

    def _are_case_ids(self, ids: list[str]) -> bool:
        """Return True if `ids` are at least 3, cover most references and are not just 1, 2, 3, …."""
        is_sequential = sorted(map(tokenize_name, ids), key=str) == sorted(
            ((number,) for number in range(1, len(ids) + 1)), key=str
        )
        return not is_sequential and 2 * len(ids) > len(self.references.paths) and len(ids) > 2

    def _accept_pattern(self, pattern: FilenamePattern) -> dict[str, str]:
        """Return `_accept_pairs` of the pairs of `pattern`, with a finding on any dropped suffix."""
        if not pattern.differs_by_suffix or pattern.affixes == pattern.reference_affixes:
            return self._accept_pairs(dict(pattern.pairs), pattern)
        sides = {Side.PREDICTION: pattern.affixes, Side.REFERENCE: pattern.reference_affixes}
        dropped = [
            f"'{suffix}' was dropped from every {side}'s name."
            for side, affixes in sides.items()
            if (suffix := pattern.get_distinct_suffix(affixes))
        ]
        reference, name = min(pattern.pairs.items())
        file_stem = get_stem(self.references.paths[reference])
        if file_stem != reference and file_stem.startswith(name):
            # The case is named after a directory, and its file has the prediction's suffix too.
            dropped = [_PAIRED_BY_ID]
        return self._accept_pairs(dict(pattern.pairs), pattern, dropped, Code.SUFFIX_DROPPED)

    def _accept_pairs(
        self,
        pairs: dict[str, str],
        pattern: FilenamePattern | None = None,
        sentences: Sequence[str] = (_PAIRED_BY_ID,),
        code: Code = Code.LOOSE_PAIRING,
    ) -> dict[str, str]:
        """Return `pairs` and record `sentences` as a finding.

        If the names of a pair differ in a qualifier, record a validation error and return {}
        instead.
        """
        conflicts = {r: name for r, name in pairs.items() if self._drops_qualifier(name, r)}
        if not conflicts:
            self._report_pairs(pairs, sentences, code)
            return pairs
        reference, qualifiers = min(conflicts), list_dropped_qualifiers(conflicts)
        cause = (
            f"{self.predictions.paths[pairs[reference]]} and {self.references.paths[reference]} have the "
            f"same id, but differ in words that may name a split, side, time point or class: "
            f"{format_list(qualifiers)}. "
        )
        if pattern:
            self.cohort.add_validation_error(
                f"{cause}They pair only if you confirm that they are the same cases.",
                self._suggest_pattern_fix(pattern),
            )
        else:
            self.cohort.add_validation_error(
                f"{cause}If they are the same cases, list the pairs with --manifest."
            )
        return {}

    def _drops_qualifier(self, name: str, reference: str) -> bool:
        """Return True if the two case names differ in a qualifier, even with their file names added."""
        if not list_dropped_qualifiers({reference: name}):
            return False
        full_name = f"{name} {get_stem(self.predictions.paths[name])}"
        full_reference = f"{reference} {get_stem(self.references.paths[reference])}"
        return bool(list_dropped_qualifiers({full_reference: full_name}))

    def _report_pairs(
        self, pairs: dict[str, str], sentences: Sequence[str], code: Code = Code.LOOSE_PAIRING
    ) -> None:
        """Record an info finding of `sentences` and one example from `pairs`."""
        reference = min(pairs)
        prediction_path = self.predictions.paths[pairs[reference]]
        example = f"{prediction_path.name} pairs with {self.references.paths[reference].name}."
        self.cohort.add_info_finding(code, " ".join([*sentences, example]))

    def _suggest_pattern_fix(self, pattern: FilenamePattern) -> SuggestedFix:
        """Return a fix whose `{case}` path patterns select the files that `pattern` pairs."""
        reference, name = next(iter(pattern.pairs.items()))
        prediction_pattern = self.predictions.build_path_pattern(*pattern.affixes, name) or str(
            self.cohort.predictions
        )
        reference_pattern = self.references.build_path_pattern(
            *pattern.reference_affixes, reference
        )
        if self.references.alternatives and self.references.paths[reference].is_dir():
            reference_pattern = self.references.alternatives[0]
        elif len(self.references.paths) == 1:
            prediction_pattern = str(self.predictions.paths[name])
            reference_pattern = str(self.references.paths[reference])
        return SuggestedFix(
            sides=(prediction_pattern, reference_pattern or str(self.cohort.references))
        )

    def _report_other_predictions(self, unpaired_names: list[str]) -> None:
        """Suggest fixes if `unpaired_names` contain a second full set of predictions.

        The files named exactly like the references may be the model's input scans, or copies of the
        references. If they are named as masks and both sets are label maps, it is a validation
        error.
        """
        references = self.references.paths
        if len(unpaired_names) < len(references):
            return
        affixes = find_shared_affixes(references)
        identical = FilenamePattern(affixes, affixes, {name: name for name in references}, [])
        competing_roles = [Role.PREDICTION]
        if all(infer_role(name) == Role.REFERENCE for name in references):
            competing_roles += [Role.MASK, Role.NONE]
        competing_patterns = [
            pattern
            for pattern in find_filename_patterns(unpaired_names, references)
            if len(pattern.pairs) == len(references) and pattern.role in competing_roles
        ]
        are_named_as_masks = all(
            infer_role(name) in (Role.REFERENCE, Role.MASK) for name in references
        )
        label_maps = (
            list(filter(self._classify_pattern, competing_patterns)) if are_named_as_masks else []
        )
        if label_maps and self._classify_pattern(identical):
            reference, name = min(label_maps[0].pairs.items())
            self.cohort.add_validation_error(
                f"Both {self.predictions.paths[name]} and {self.predictions.paths[reference]} are label "
                f"maps for {references[reference]}. The second may be a copy of the reference.",
                *map(self._suggest_pattern_fix, label_maps[:2]),
                self._suggest_pattern_fix(identical),
            )
            return
        patterns = [
            self._suggest_pattern_fix(pattern)
            for pattern in competing_patterns
            if pattern.role == Role.PREDICTION
        ]
        self.cohort.fixes += patterns
        self.cohort.other_prediction_patterns += patterns

    def _find_numbering_offset(self) -> int | None:
        if self.rules.offset or len(self.predictions.paths) < len(self.references.paths):
            return None
        return infer_numbering_offset(self.predictions.paths, self.references.paths)

    def _report_numbering_offset(self, offset: int, is_scored: bool) -> None:
        """Record `offset` as a warning if some names match (`is_scored`), else as a validation error."""
        cause = (
            f"The references' numbers are those of the predictions {'plus' if offset > 0 else 'minus'} "
            f"{abs(offset)}, so the two sides may be numbered from different starts."
        )
        fixes = [SuggestedFix.from_settings(f"cases.offset={offset}")]
        sides = (list(side.paths.values()) for side in (self.predictions, self.references))
        are_directories = not any(
            map(is_pattern, (self.cohort.predictions, self.cohort.references))
        )
        if abs(offset) == 1 and are_directories and all(map(index_numbered_rasters, sides)):
            cause += " The images may be the slices of one volume, or separate cases."
            fixes.insert(0, SuggestedFix.from_settings("cases.slices=true"))
        self.cohort.may_be_shifted = True
        if is_scored:
            self.cohort.input_warnings.append(InputWarning(Code.OFF_BY_ONE, cause, fixes))
        else:
            self.cohort.add_validation_error(cause, *fixes)

    def _report_unmatched_names(self, patterns: list[FilenamePattern]) -> None:
        """Record the validation error that no names match, with the plausible `patterns` as fixes."""
        cohort, names, references = self.cohort, self.predictions.paths, self.references.paths
        cause = (
            f"No name in {cohort.predictions} ({format_list(names, 3)}) matches one in "
            f"{cohort.references} ({format_list(references, 3)})."
        )
        best = [pattern for pattern in patterns if len(pattern.pairs) == len(patterns[0].pairs)]
        # A single pair among many names may be a coincidence, such as a digit of a hash.
        has_single_file = min(len(names), len(references)) == 1
        plausible = [
            pattern
            for pattern in best
            if not self._has_unpaired_zero_id(pattern)
            and (len(pattern.pairs) > 1 or (has_single_file and not pattern.unpaired_ids))
        ]
        if plausible[1:]:
            plausible.sort(key=lambda pattern: self._classify_pattern(pattern) is False)
        fixes = list(map(self._suggest_pattern_fix, plausible[:3]))
        if not plausible and (subsets := self._pair_reference_subsets()):
            cause += " The references have several files for each id."
            fixes = list(map(self._suggest_pattern_fix, subsets))
        elif not plausible:
            cause += (
                " Name each prediction after its reference, give a pattern such as "
                '"directory/pred_{case}.nii.gz", or list the pairs with --manifest, in the columns '
                "case and prediction."
            )
        elif len(plausible[0].pairs) == len(references):
            cause += " Their ids agree, but the rest of the names may denote different scans."
        else:
            cause += f" By their ids, only {len(plausible[0].pairs):,} of {len(references):,} would pair."
            if self._get_unambiguous_pattern(patterns) and not (
                plausible[0].unpaired_ids or plausible[0].dropped_qualifiers
            ):
                # The references stay as given, so that the cases keep their names.
                suggested_sides = fixes[0].sides
                fixes[:1] = [
                    ONLY_PREDICTED,
                    SuggestedFix(
                        sides=suggested_sides and (suggested_sides[0], str(cohort.references))
                    ),
                ]
        cohort.add_validation_error(cause, *fixes)

    def _pair_reference_subsets(self) -> list[FilenamePattern]:
        """List the complete pattern for each suffix of the references, such as _rater1 and _rater2."""
        groups = group_by_suffix(self.references.paths)
        return [
            pattern
            for stems in (groups.values() if 1 < len(groups) <= _MAX_SUFFIX_COUNT else ())
            for pattern in find_filename_patterns(self.predictions.paths, stems)[:1]
            if len(pattern.pairs) == len(stems) > 1
        ]

    def _has_unpaired_zero_id(self, pattern: FilenamePattern) -> bool:
        """Return True if `pattern` is incomplete and has an unpaired id 0, so it may be off by one."""
        return len(pattern.pairs) < len(self.references.paths) and any(
            0 in k for k in pattern.unpaired_ids
        )


def _filter_prediction_patterns(patterns: list[FilenamePattern]) -> list[FilenamePattern]:
    """Drop the `patterns` of references and scans if any other role is present, even if incomplete."""
    roles = {pattern.role for pattern in patterns}
    if Role.PREDICTION in roles:
        return [pattern for pattern in patterns if pattern.role == Role.PREDICTION]
    if roles & {Role.MASK, Role.NONE}:
        return [pattern for pattern in patterns if pattern.role in (Role.MASK, Role.NONE)]
    return patterns
