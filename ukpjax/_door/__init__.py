"""The one door for what users pass: data become checked arrays here, or are refused."""

from ukpjax._door.alignment import aligned
from ukpjax._door.arrays import AnyArray, as_floats, as_rows, check_finite, is_concrete
from ukpjax._door.examples import as_examples, check_present, described_examples
from ukpjax._door.notices import ResolutionWarning, warn
from ukpjax._door.options import (
    check_choice,
    check_count,
    check_fraction,
    check_key,
    check_loss,
    check_mesh,
    check_not_negative,
    check_positive,
    check_running,
)
from ukpjax._door.representations import Named, checked_rows, enumerated
from ukpjax._door.schema import Schema, described
from ukpjax._door.series import Series, described_series
from ukpjax._door.tables import is_table

__all__ = [
    "AnyArray",
    "Named",
    "ResolutionWarning",
    "Schema",
    "Series",
    "aligned",
    "as_examples",
    "as_floats",
    "as_rows",
    "check_choice",
    "check_count",
    "check_finite",
    "check_fraction",
    "check_key",
    "check_loss",
    "check_mesh",
    "check_not_negative",
    "check_positive",
    "check_present",
    "check_running",
    "checked_rows",
    "described",
    "described_examples",
    "described_series",
    "enumerated",
    "is_concrete",
    "is_table",
    "warn",
]
