"""Diagnostics about a run's data. Findings are informational: no code branches on one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum, auto
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

from segeval.errors import SuggestedFix, format_with_fixes

Level = Literal["error", "warning", "info"]
LEVELS: tuple[Level, ...] = ("error", "warning", "info")


class Code(StrEnum):
    """The kinds of finding. Each is written in lower case, and the docs list its comment."""

    # fmt: off
    ABSENT_PLUGIN = auto()  # A cohort metric is compared without its plug-in, so it has no interval.
    ABSENT_STRUCTURE = auto()  # The prediction has no file or ROI for a structure of the reference.
    BAD_INPUT = auto()  # A file cannot be read, or the prediction does not fit the reference's grid.
    BINARY_MASKS = auto()  # Two foreground values, such as 1 and 255, were taken as one structure.
    BINNED = auto()  # A numeric column was divided into bins, to make subgroups.
    BLANK_FRAMES = auto()  # Some frames of a time series have an empty reference, and may not be annotated.
    BLANK_SLICES = auto()  # A directory of slices skips some numbers, which were taken as blank.
    BY_COLOUR = auto()  # The classes of raster images were identified by their colours.
    CONTOURS_ON_CENTRES = auto()  # DICOM contours run through pixel centres; those pixels were included.
    CROPPED_GRID = auto()  # The grids differ in extent. Foreground beyond the reference's is false positive.
    CUT_BY_EDGE = auto()  # The image's edge cuts a structure of the reference.
    CUT_IN_HALF = auto()  # The predictions hold probabilities, and were thresholded at half their range.
    DATASET_JSON = auto()  # The references' dataset.json supplied the structures.
    DATASET_NAMES = auto()  # The predictions' dataset.json supplied structure names, for display only.
    DEFAULT_TOLERANCE = auto()  # The default tolerance does not suit the pixel size, so `nsd` was left out.
    EMPTY_REFERENCE = auto()  # A reference contains none of the structures.
    FOLDS = auto()  # The cases come from nnU-Net's validation folds.
    FRAMES = auto()  # The files are time series, and each frame is a case.
    GREY_VALUES = auto()  # Masks seem to have blurred edges or stray values, which became structures.
    GRID_OFFSET = auto()  # The grids differ by less than half a voxel, and were scored as one.
    HEADER_REPLACED = auto()  # The prediction's header was disregarded, as the protocol requests.
    INCOMPLETE = auto()  # A compared model has unscored cases.
    INTERNAL_ERROR = auto()  # A bug in segeval prevented scoring this case.
    INVERTED = auto()  # A label fills the background, so the masks seem to be inverted.
    LABEL_MISMATCH = auto()  # The predictions and the references seem to number their labels differently.
    LABEL_SWAP = auto()  # Two structures are swapped in a prediction.
    LABEL_TABLE = auto()  # A label table gave the labels their names.
    LAYOUT = auto()  # The masks were found in subdirectories, or among other files.
    LOOSE_PAIRING = auto()  # Files were paired by the id that their names share.
    MANIFEST = auto()  # A manifest chose the cases.
    METRIC_FAILED = auto()  # A plug-in's metric raised an exception, or returned a value outside its range.
    MISSING_PREDICTION = auto()  # A reference has no prediction.
    MISSING_RATING = auto()  # A rater did not annotate a case.
    MODEL_KEYS = auto()  # The compared models differ in how their files were read or post-processed.
    NEAR_MISS = auto()  # A mask was not used, although its name nearly matches that of a structure.
    NEVER_IN_PREDICTION = auto()  # A structure occurs in none of the predictions.
    NEVER_IN_REFERENCE = auto()  # A structure occurs in none of the references.
    NOT_ANNOTATED = auto()  # Rows were left out, since the references have no mask for them.
    NO_CLASSES = auto()  # Masks overlap, so there is no confusion matrix.
    NO_HEADER = auto()  # One of the two files has no header, so the arrays were compared voxel by voxel.
    NO_ORIENTATION = auto()  # A file does not state its orientation in space.
    NO_REFERENCE = auto()  # A prediction has no reference, and was not scored.
    NO_SCAN = auto()  # The scan of a DICOM reference was not found, so its grid is unknown.
    NO_STRUCTURES = auto()  # No file has any foreground.
    ODD_METADATA = auto()  # A header has unusual or unused metadata. The file was read regardless.
    OFF_BY_ONE = auto()  # Prediction and reference files seem to be numbered from different starts.
    OLDER_FORMAT = auto()  # Compared results have an older format version.
    OPEN_CONTOURS = auto()  # An ROI has points or open lines, which enclose nothing.
    OTSU_THRESHOLD = auto()  # Otsu's method chose this threshold for a case.
    OUTSIDE_REGION = auto()  # `region` does not list a label of the reference, so it was ignored.
    PAIRED_ROWS = auto()  # Paired statistics include rows that a model's own mean leaves out.
    PASSED_OVER = auto()  # Some files in a directory of masks were skipped, and not scored as cases.
    PLACEHOLDER_SPACING = auto()  # A spacing of exactly 1 mm may be a placeholder.
    POSTPROCESSING_GAIN = auto()  # Post-processing improves a mean by more than 5%.
    PRESET_OVERRIDDEN = auto()  # A protocol key overrides one of the preset's definitions.
    PRIOR_PROCESSING = auto()  # Compared models declare different prior processing.
    PROBABILITIES = auto()  # A metric needs probabilities: nnU-Net's were used, or none were found.
    QFORM_SFORM_CONFLICT = auto()  # A NIfTI file's two affines disagree, and the sform was used.
    RANKING = auto()  # The ranking needs a metric that the results lack, or have no value for.
    REFUSED = auto()  # `check` found a problem that would stop `run`.
    REORIENTED = auto()  # The prediction's axes were flipped or reordered, without loss.
    REPEATED_CASE = auto()  # Two processes of a distributed training run scored the same case differently.
    RESAMPLED = auto()  # The prediction was resampled to the reference's grid.
    SAME_INPUT = auto()  # A file or directory was scored against itself, or against a copy.
    SLICE_THICKNESS = auto()  # A DICOM SEG states no slice spacing, so its slice thickness was used.
    SHARED_FILE = auto()  # One file or export holds both reference and prediction, identified by name.
    SKIPPED_SLICES = auto()  # Contours skip slices, which were filled from the nearest or left empty.
    SIGNED_PENALTY = auto()  # The mean of a signed metric leaves out missed, spurious or unscored rows.
    SLICES = auto()  # Numbered images were stacked into a volume.
    SMALL_PENALTY = auto()  # The fixed penalty for a miss is smaller than some measured distances.
    SPARSE_REFERENCE = auto()  # The references seem to be annotated on only some slices.
    STRAY_LABELS = auto()  # A case has a label that no other reference has.
    SUBSAMPLED = auto()  # Distances are estimates from a sample of each surface.
    SUBSET = auto()  # Only the cases that have a prediction were scored.
    SUFFIX_DROPPED = auto()  # A suffix was dropped to pair the files.
    SWAPPED_SIDES = auto()  # The directory names suggest that PREDS and REFS were exchanged.
    TAKEN_BY_NUMBER = auto()  # A structure's label number selected a mask that has a different name.
    TOO_FEW_CASES = auto()  # No difference can be significant with so few patients.
    TOO_MANY_SUBGROUPS = auto()  # A manifest column is not a subgroup, so its values are only in cases.csv.
    TOO_MANY_TESTS = auto()  # No difference can stay significant after correcting for so many tests.
    TRAINING_DATA = auto()  # The predictions seem to be of cases that the model was trained on.
    TRANSPOSED = auto()  # The predictions' axes are, or seem to be, reordered or mirrored.
    TRUE_LESIONS_REMOVED = auto()  # Post-processing removed a lesion that the reference has.
    TWO_GRIDS = auto()  # The grids differ, so each volume was measured on its own grid.
    UNDEFINED_METRIC = auto()  # A cohort metric is null, because a case is unscored.
    UNUSED_LABELS = auto()  # A label in the files belongs to no structure, so it was not scored.
    WORKER_LOST = auto()  # A case crashed its worker twice, or exceeded the time limit.
    # fmt: on


# The findings that can be strong evidence of a misreading, and so make a run fail.
MisreadingCode = Literal[
    "inverted", "label_mismatch", "passed_over", "same_input", "taken_by_number", "transposed"
]


class Finding(NamedTuple):
    """One diagnostic message about a case or, if `case` is None, about the whole run."""

    level: Level
    code: str  # a Code, or in stored results one that is no longer in use
    message: str
    case: str | None = None

    def to_dict(self) -> dict[str, str | None]:
        """Return the keys `level`, `code`, `case` and `message`, for JSON output."""
        return {
            "level": self.level,
            "code": str(self.code),
            "case": self.case,
            "message": self.message,
        }


EncodedFinding: TypeAlias = Annotated[dict[str, Any], Finding]  # the output of `Finding.to_dict`


class InputWarning(NamedTuple):
    """A possible misinterpretation of the input, with the fixes that would avoid it."""

    code: Code
    cause: str
    fixes: list[SuggestedFix]
    case: str | None = None
    is_misreading: bool = False  # the evidence is strong enough to fail the run

    def to_finding(self, accepted_codes: Collection[str] = ()) -> Finding:
        """Return an error for a misreading that is not in `accepted_codes`, and else a warning."""
        assert not self.is_misreading or self.code in get_args(MisreadingCode)
        level: Level = (
            "error" if self.is_misreading and self.code not in accepted_codes else "warning"
        )
        return Finding(level, self.code, format_with_fixes(self.cause, self.fixes), self.case)


def prefix_findings(side: str, findings: Iterable[Finding]) -> list[Finding]:
    """Return `findings` with "The {side}" before each message, since file readers do not know the side."""
    return [finding._replace(message=f"The {side} {finding.message}") for finding in findings]


def sort_by_level(findings: Iterable[Finding]) -> list[Finding]:
    """Return `findings` with errors first and then warnings, otherwise in their given order."""
    return sorted(findings, key=lambda finding: LEVELS.index(finding.level))


def merge_findings(findings_by_model: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """List the findings of several models, each with its model's name unless all models have it."""
    shared = set.intersection(*map(set, findings_by_model.values()))
    return list(
        dict.fromkeys(
            finding if finding in shared else finding._replace(message=f"{name}: {finding.message}")
            for name, findings in findings_by_model.items()
            for finding in findings
        )
    )
