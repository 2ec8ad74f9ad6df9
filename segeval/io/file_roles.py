"""Classification of file names as prediction, reference or scan by their words."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import IntEnum, auto

from segeval.masks.segmentation import Side

WORD = re.compile(r"\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


class Role(IntEnum):
    """The kind of file that a word in its name indicates.

    If a name has several, the first member takes precedence: `img1_pred_mask` is a prediction.
    """

    PREVIEW = auto()
    PREDICTION = auto()
    REFERENCE = auto()
    MASK = auto()  # of either side
    SCAN = auto()
    NONE = auto()


_WORDS = {
    Role.PREVIEW: "overlay overlays preview vis viz thumbnail",
    Role.PREDICTION: "pred preds predict predicted prediction predictions output outputs out result "
    "results auto automatic prob probs infer inference segmented fake",
    Role.REFERENCE: "gt gts ground truth groundtruth true ref refs reference references manual "
    "target targets anno annot annotation annotations gold expert",
    Role.MASK: "mask masks seg segs segm segmentation segmentations dseg aseg label labels lbl lab contours",
    Role.SCAN: "img imgs image images imaging scan scans ct mr mri pet suv adc dwi flair raw input "
    "inputs orig original vol volume data",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
_MODEL_PATTERN = re.compile(
    r"\b(auto ?(contour|seg)\w*|automat(ic|ed)|pred|predict(ed|ions?)|inference|(nn ?)?u ?net"
    r"|deep ?learning|ai rad|limbus|m ?vision|thera ?panacea|radformation)\b"
)
# These indicate a model only with generic words: "AI contours" does, and "AI Smith" does not.
_STANDALONE_MODEL_WORDS = "ai auto"
_GENERIC = (
    "contour contours structure structures set seg segmentation rs rt rtstruct struct oar oars v"
)
# These may be initials or have other meanings, so they only order suggestions.
_POSSIBLE_MODEL_WORDS = "ai dl dls dlc cnn model"
_EDIT_WORDS = "edit edited corr corrected approved reviewed checked adjusted final manual clinical"
# Words that may name a split, a side, a time point or a class. Two names that differ in one of
# them are different cases, whatever their ids.
_QUALIFIER_WORDS = (
    "train training test testing val valid validation dev holdout internal external "
    "left right l r lt rt lh rh od os upper lower anterior posterior medial lateral ipsi contra "
    "pre post preop postop pretreatment posttreatment before after baseline followup follow fu "
    "early late first second initial repeat retest rescan ed es diastole systole inhale exhale "
    "insp exp inspiration expiration arterial venous portal delayed prone supine "
    "benign malignant normal abnormal healthy control positive negative pos neg hgg lgg"
)
QUALIFIERS = frozenset(_QUALIFIER_WORDS.split())
# A qualifier as the start of a compound, as in trainset, leftlung or posttx.
COMPOUND_QUALIFIER = re.compile(
    r"train(?!e[dr])|test(?!i[cs]|es)|left|right|diastol|systol"
    r"|(pre|post)(tx|op|surg|treat|therap|contrast|chemo|rt|rad|dose)"
)
# These name a time point together with the number that follows them.
TIME_WORDS = frozenset(["ses", "session", "visit", "timepoint", "tp", "day", "week", "wk", "month"])
# These introduce an id or describe a model, and so never distinguish two cases.
_FILLER_WORDS = (
    "c p s id case patient pat pt subject subj sub study sample nii gz "
    "model net u nn unet nnunet ai epoch fold checkpoint ckpt best final"
)
FILLERS = frozenset(_FILLER_WORDS.split())
_PERSON_WORDS = "dr md prof doctor physician clinician expert observer"
_SEQUENCE = re.compile(r"(?<![a-z\d])t[12](?:w|c|ce|n|f|gd)?(?![a-z\d])", re.I)
_PREFERRED = {
    Side.REFERENCE: (Role.REFERENCE, Role.MASK, Role.NONE),
    Side.PREDICTION: (Role.PREDICTION, Role.MASK, Role.NONE),
}


def infer_role(text: str) -> Role:
    """Return the highest-precedence role among the words of `text`, or `Role.NONE`."""
    roles = [_ROLES[word] for word in map(str.casefold, WORD.findall(text)) if word in _ROLES]
    roles.append(Role.SCAN if _SEQUENCE.search(text) else Role.NONE)
    return min(roles)


def list_non_role_words(text: str) -> list[str]:
    """List the words of `text` other than role words, MR sequences, numbers and nnU-Net's Tr and Ts."""
    words = [word.casefold() for word in WORD.findall(_SEQUENCE.sub("", text))]
    return [word for word in words if word not in (*_ROLES, "tr", "ts") and not word.isdecimal()]


def select_side_role(side: Side, available_roles: Iterable[Role]) -> Role | None:
    """Return the preferred role for the masks of `side` among `available_roles`, or None."""
    roles = set(available_roles)
    return next((role for role in _PREFERRED[side] if role in roles), None)


def is_automatic(text: str) -> bool:
    """Return True if `text`, a label, suffix or manufacturer, states that a model drew the contours."""
    if is_manual(text):
        return False
    words = [word.casefold() for word in WORD.findall(text)]
    # Both spellings are searched, since WORD splits "nnUNet" and "AutoContour" at their capitals.
    spellings = (" ".join(words), re.sub(r"[\W\d_]+", " ", text.casefold()))
    specific = {word for word in words if not word.isdecimal()} - set(_GENERIC.split())
    has_only_model_words = bool(specific) and specific <= set(_STANDALONE_MODEL_WORDS.split())
    return has_only_model_words or any(map(_MODEL_PATTERN.search, spellings))


def may_be_automatic(text: str) -> bool:
    """Return True if `text` has even weak evidence of a model. Used only to order suggestions."""
    words = {word.casefold() for word in WORD.findall(text)}
    has_hint = infer_role(text) == Role.PREDICTION or bool(
        words & set(_POSSIBLE_MODEL_WORDS.split())
    )
    return is_automatic(text) or (has_hint and not is_manual(text))


def is_manual(text: str) -> bool:
    """Return True if `text` has a person's title, or states that the contours were edited."""
    words = {word.casefold() for word in WORD.findall(text)}
    return bool(words & {*_EDIT_WORDS.split(), *_PERSON_WORDS.split()})
