"""A study becomes a list of jobs, and their results become tables and figures."""
