"""The GPT paper, end to end."""

__version__ = "0.1.0"
