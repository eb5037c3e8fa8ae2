format_version: 1
description: The micro model, which one core pretrains in under a minute. Splits are capped at 8,000 examples.
preset: micro
pretraining: {val_share: 0.05}  # a small corpus then holds out enough for an interval
settings: {max_examples: 8000}
