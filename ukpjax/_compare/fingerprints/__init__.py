"""Small summaries of representations, from streams of rows."""

from ukpjax._compare.fingerprints.fingerprint import Fingerprint

__all__ = ["Fingerprint"]  # Pickles of release 0.2 look for it here.
