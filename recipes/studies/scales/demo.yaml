format_version: 1
description: The tiny model on the built-in text and task. It shows the machinery, not the paper's results.
preset: tiny
pretraining: {steps: 700, snapshots: 4}
tasks: [docstrings]
