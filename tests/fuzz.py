"""Mutate inputs at random, with memory and time limits: python -m tests.fuzz [ROUNDS] [SEED]

Each input must be rejected or scored, and scored correctly if the mutation is detectable.
"""

import faulthandler
import gzip
import io
import json
import random
import re
import resource
import struct
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import nibabel as nib
import numpy as np
import openpyxl
import PIL.Image

import segeval
from tests.support.helpers import ROOT, Study
from tests.support.writers import (
    AFFINE,
    PREDICTION,
    REFERENCE,
    STACK_WRITERS,
    WRITERS,
    make_nibabel_writer,
)

MAX_MEMORY_BYTES, INPUT_TIMEOUT_SECONDS = 4 << 30, 30
STRUCTURES = {"structures": {"liver": 1, "kidney_l": 2}}
EXTREME_NUMBERS = [
    b"0",
    b"-1",
    b"1e308",
    b"1e-320",
    b"nan",
    b"inf",
    b"524288",
    b"9" * 25,
    b"",
    b"2.5",
    b"x",
]
EXTREME_FIELDS = [
    *(struct.pack(f"{order}h", n) for order in "<>" for n in (0, -1, 7, 32767)),
    *(struct.pack(f"{order}f", x) for order in "<>" for x in (np.nan, np.inf, 3e38, 1e-44, -2)),
    *(struct.pack(f"{order}q", n) for order in "<>" for n in (1 << 62, -1, 1 << 19)),
]
SYNTAX_TOKENS = [b"&a ", b"*a", b"<<: *a\n", b"[" * 3000, b"{", b"!!python/object ", b"!!binary ", b"\0",
          b"\t", b"? ", b"- ", b"---\n", b'"', b",", b";", b"\r", b"null", b"[]", b"{}", b"\xff"]  # fmt: skip


def truncate_content(content, rng):
    return content[: rng.randrange(len(content))]


def flip_bit(content, rng):
    offset = rng.randrange(len(content))
    return (
        content[:offset] + bytes([content[offset] ^ 1 << rng.randrange(8)]) + content[offset + 1 :]
    )


def mutate_header_field(content, rng):
    offset, field = rng.randrange(min(len(content), 540)) & ~1, rng.choice(EXTREME_FIELDS)
    return content[:offset] + field + content[offset + len(field) :]


def mutate_number(content, rng):
    return replace_random_match(rb"-?\d[\d.e]*", EXTREME_NUMBERS, content, rng)


def mutate_word(content, rng):
    return replace_random_match(rb"\w+", SYNTAX_TOKENS, content, rng)


def insert_syntax_token(content, rng):
    return replace_random_match(rb"\b", SYNTAX_TOKENS, content, rng)


def drop_line(content, rng):
    return replace_random_match(rb".*\n", [b""], content, rng)


def replace_random_match(pattern, replacements, content, rng):
    if not (matches := list(re.finditer(pattern, content))):
        return content
    start, end = rng.choice(matches).span()
    return content[:start] + rng.choice(replacements) + content[end:]


MUTATORS = [
    truncate_content,
    flip_bit,
    flip_bit,
    mutate_header_field,
    mutate_number,
    mutate_number,
    mutate_word,
    drop_line,
    insert_syntax_token,
]


def mutate_content(content, rng):
    """Return `(mutated_content, is_detectable)`.

    A mutation made before gzip recompression has a valid checksum, so only truncation is detectable.
    """
    mutator = rng.choice(MUTATORS)
    if not content.startswith(b"\x1f\x8b"):
        return mutator(content, rng), mutator is truncate_content or content.startswith(b"\x89PNG")
    if rng.random() < 0.3:
        return mutator(content, rng), True
    return gzip.compress(mutator(gzip.decompress(content), rng)), mutator is truncate_content


def write_npz(stem, labels):
    WRITERS["nifti"](stem, labels)
    np.savez_compressed(
        stem, probabilities=np.stack([n == labels.T for n in range(3)]).astype("f2")
    )


def write_label_archive(stem, labels):
    np.savez_compressed(stem, mask=labels, spacing=[0.5, 1.25, 2])


def write_logits(stem, labels):
    logits = np.stack([labels == n for n in range(3)], axis=-1).astype("f4") * 9
    nib.save(nib.Nifti1Image(logits, AFFINE), f"{stem}.nii.gz")


def make_raster_writer(extension):
    """Return a writer that saves slice 2 of a label map as a 2-D image with `extension`."""
    return lambda stem, labels: PIL.Image.fromarray(labels[:, :, 2]).save(f"{stem}{extension}")


def write_jpeg(stem, labels):
    make_raster_writer(".jpg")(stem, 255 * labels.clip(max=1))


def write_colours(stem, labels):
    make_raster_writer(".png")(stem, np.uint8([[0, 0, 0], [255, 0, 0], [0, 0, 255]])[labels])


def write_frames(stem, labels):
    WRITERS["nifti"](stem, np.stack([labels] * 3, axis=-1))


# Name → the prediction's writer, the reference's, and keys for the protocol.
TARGETS = {
    **{
        name: (write, write if name != "rtstruct" else WRITERS["nifti"], {})
        for name, write in WRITERS.items()
    },
    "rtstruct reference": (WRITERS["nifti"], WRITERS["rtstruct"], {}),
    "nifti-2": (*[make_nibabel_writer(nib.Nifti2Image, ".nii")] * 2, {}),
    "npy": (np.save, np.save, {"geometry": {"spacing": [1, 1, 2]}}),
    "npz": (write_npz, WRITERS["nifti"], {"prediction": {"kind": "probabilities"}}),
    "npz labels": (write_label_archive, write_label_archive, {}),
    "logits": (write_logits, WRITERS["nifti"], {"prediction": {"kind": "logits", "sweep": [0.3]}}),
    **{
        name: (*[make_raster_writer(f".{name}")] * 2, {})
        for name in ("png", "tif", "bmp", "gif", "pgm")
    },
    **{name: (write, write, {}) for name, write in STACK_WRITERS.items()},
    "jpeg": (write_jpeg, make_raster_writer(".png"), {"prediction": {"kind": "probabilities"}}),
    "colours": (write_colours, write_colours, {}),
    "frames": (write_frames, write_frames, {}),
}


def fuzz_images(root, name, rounds, rng):
    """Mutate one file of format `name` in each of `rounds` runs, and yield each outcome."""
    study, (write_prediction, write_reference, protocol_keys) = Study(root), TARGETS[name]
    write_prediction(study.predictions / "a", PREDICTION)
    write_reference(study.references / "a", REFERENCE)
    protocol = segeval.load_protocol(STRUCTURES | protocol_keys)
    expected = segeval.run(*study.directories, protocol, cache=False)
    assert expected.complete, expected.findings
    paths = sorted(path for path in root.rglob("*") if path.is_file())
    for path in rng.choices(paths, k=rounds):
        original = path.read_bytes()
        content, is_detectable = mutate_content(original, rng)
        path.write_bytes(content)
        results = try_run(lambda: segeval.run(*study.directories, protocol, cache=False))
        if isinstance(results, str):
            yield results
        elif bugs := [f.message for f in results.findings if f.code == "internal_error"]:
            yield f"BUG {bugs[0]}"
        elif results.complete and is_detectable and results.rows != expected.rows:
            yield "BUG a wrong score"
        else:
            yield "scored" if results.complete else "refused"
        path.write_bytes(original)


def build_workbook(rows):
    workbook, stream = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        workbook.active.append(row)
    workbook.save(stream)
    return stream.getvalue()


def fuzz_text(root, rounds, rng):
    """Mutate a protocol, manifest, label table or splits file in each round, and yield each outcome."""
    study = Study(root).add(PREDICTION, REFERENCE).add(PREDICTION, REFERENCE, "b")
    dataset = {"labels": {"background": 0, "liver": 1, "both": [1, 2], "ignore": 3}}
    seed_files = [
        *(
            ("protocol", "protocol.yaml", path.read_bytes())
            for path in sorted(ROOT.glob("configs/*.yaml"))
        ),
        ("manifest", "cases.csv", b"case,patient,site\na,007,x\nb,8,y\n"),
        ("manifest", "sheet.csv", b"id;age\na;1,5\nb;2\n"),
        ("manifest", "cases.xlsx", build_workbook([["case", "age"], ["a", 1.5], ["b", 2]])),
        (None, "dseg.tsv", b"index\tname\n1\tliver\n2\tkidney\n"),
        (None, "LUT.txt", b"1 liver 0 0 0 0\n2 kidney 0 0 0 0\n"),
        ("splits", "splits.json", b'[{"train": ["b"], "val": ["a"]}, {"train": [], "val": ["b"]}]'),
        (None, "dataset.json", json.dumps(dataset).encode()),
    ]
    for option, name, original in rng.choices(seed_files, k=rounds):
        (path := root / name).write_bytes(
            mutate_content(
                re.sub(rb" *#.*", b"", original) if option == "protocol" else original, rng
            )[0]
        )
        options = {option: path} if option else {}
        results = try_run(lambda: segeval.run(*study.directories, cache=False, **options))  # noqa: B023
        yield (
            results
            if isinstance(results, str)
            else "scored"
            if results.complete
            else "BUG incomplete"
        )
        path.unlink()


def try_run(run):
    """Return the results of `run()`, "refused" on `SegevalError`, or "BUG ..." on another exception.

    The process exits with a traceback after `INPUT_TIMEOUT_SECONDS`.
    """
    faulthandler.dump_traceback_later(INPUT_TIMEOUT_SECONDS, exit=True)
    try:
        results = run()
        results.summary_json()
    except segeval.SegevalError:
        return "refused"
    except Exception as error:
        return f"BUG {error!r}"
    return results


def main(rounds=25, seed=0):
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    warnings.simplefilter("error", RuntimeWarning)
    bug_count = 0
    for name in (*TARGETS, "text"):
        rng = random.Random(f"{name} {seed}")
        with tempfile.TemporaryDirectory() as temp_directory:
            root = Path(temp_directory)
            outcomes = Counter(
                fuzz_text(root, 8 * rounds, rng)
                if name == "text"
                else fuzz_images(root, name, rounds, rng)
            )
        print(name, dict(outcomes), flush=True)
        bug_count += sum(outcome.startswith("BUG") for outcome in outcomes)
    return bool(bug_count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
