"""The package version and source hash."""

import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.3.0"


@cache
def get_engine_version() -> str:
    """Return the version plus a hash of the source, so that editing it invalidates cached results."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:12]}"
