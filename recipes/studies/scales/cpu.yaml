format_version: 1
description: Splits capped at 8,000 examples, and by default the small model. Sized for a CPU with bf16 instructions.
preset: small
pretraining: {snapshots: 6}
settings: {max_examples: 8000}
