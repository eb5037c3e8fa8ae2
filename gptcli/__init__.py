"""The GPT paper, end to end."""

import os

__version__ = "0.4.0"

# OpenMP's idle threads spin for milliseconds, which starves the working ones if any other process wants a core.
# It reads this when torch is imported, so it is set before anything else.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
