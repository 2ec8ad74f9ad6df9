"""The date that a report or workbook carries."""

from __future__ import annotations

import os
from datetime import UTC, date, datetime

from segeval.errors import UsageError


def get_document_date() -> date:
    """Return today's date in UTC, or that of SOURCE_DATE_EPOCH, which makes output reproducible."""
    if not (epoch := os.environ.get("SOURCE_DATE_EPOCH")):
        return datetime.now(UTC).date()
    try:
        return datetime.fromtimestamp(int(epoch), UTC).date()
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"SOURCE_DATE_EPOCH is '{epoch}', which is not a date in seconds since 1970. Correct or "
            "unset it."
        ) from None
