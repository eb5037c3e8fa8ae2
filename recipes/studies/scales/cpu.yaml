format_version: 1
description: The small model and capped training sets, for about 90 minutes of two cores.
preset: small
pretraining: {snapshots: 6}
settings: {max_examples: 8000}
