"""Small summaries of representations, from streams of rows."""
