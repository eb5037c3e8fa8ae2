"""A study's results as tables, claims and figures, in every output format."""
