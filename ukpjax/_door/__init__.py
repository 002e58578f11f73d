"""The one door for what users pass: data become checked arrays here, or are refused."""

# ruff: noqa: F401

from ukpjax._door.alignment import aligned
from ukpjax._door.arrays import AnyArray, as_floats, as_rows, check_finite, fetched, is_concrete
from ukpjax._door.examples import as_examples, check_paired, described_examples, described_weighted
from ukpjax._door.layers import Named, paired_layers, token_rows
from ukpjax._door.notices import ResolutionWarning, listed, warn
from ukpjax._door.options import (
    check_choice,
    check_count,
    check_key,
    check_loss,
    check_mesh,
    check_not_negative,
    check_one_lam,
    check_positive,
    check_running,
    host_rng,
)
from ukpjax._door.representations import Tokens, checked_labels, checked_rows, enumerated
from ukpjax._door.schema import Schema, described
from ukpjax._door.tables import is_table
