"""The training loop, with its optimizer, schedule, checkpoints and safety checks."""
