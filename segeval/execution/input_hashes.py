"""The content hashes of one task's input files, and detection of files that change meanwhile."""

from __future__ import annotations

from pathlib import Path

from segeval.dataset.case import Case, compute_content_hash, format_rater_key
from segeval.files import FileLruCache, get_stat_signature
from segeval.io.image import Source
from segeval.masks.segmentation import Side

_series_hashes = FileLruCache[str](size=2)  # so that a series is not hashed for each frame


class InputHashes:
    """Hashes the files of one case, each once."""

    def __init__(self, case: Case, shared_hashes: dict[object, str]) -> None:
        """Record the stat signature of each file of `case`.

        `shared_hashes` is a cache, by paths and stat signatures, that the models of `case` share.
        """
        self._case, self._shared_hashes = case, shared_hashes
        self._stat_signatures = {path: get_stat_signature(path) for path in case.paths}
        self.by_role: dict[str, str] = {}  # by side or rater key

    def hash_side(self, side: Side, source: Source) -> str:
        """Return the content hash of `side`, which was opened as `source`, and record it."""
        if side not in self.by_role:
            self._stat_signatures |= {file: get_stat_signature(file) for file in source.data_files}
            self.by_role[str(side)] = self._get_content_hash(getattr(self._case, side), source)
        return self.by_role[side]

    def hash_rater(self, name: str, source: Source) -> str:
        """Return the content hash of rater `name`, which was opened as `source`, and record it."""
        content_hash = self._get_content_hash(self._case.raters[name], source)
        self.by_role[format_rater_key(name)] = content_hash
        return content_hash

    def are_files_unchanged(self) -> bool:
        """Return True if no file's stat signature has changed since it was recorded."""
        return all(
            signature == get_stat_signature(path)
            for path, signature in self._stat_signatures.items()
        )

    def _get_content_hash(self, path: Path, source: Source) -> str:
        """Return the hash of `path` and its data files, reusing it while they are unchanged."""
        files = [path, *source.data_files]
        if self._case.frame is not None:
            return _series_hashes.get(files, lambda: compute_content_hash(path, source))
        key = tuple((file, self._stat_signatures.get(file)) for file in files)
        if key not in self._shared_hashes:
            self._shared_hashes[key] = compute_content_hash(path, source)
        return self._shared_hashes[key]
