"""A user's table becomes a task: which columns hold what, and what kind of label it has."""
