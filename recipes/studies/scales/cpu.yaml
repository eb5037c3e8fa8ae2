format_version: 1
description: It is sized for two CPU cores, with at most 4,000 examples in a split unless you set another cap.
preset: mini
pretraining: {snapshots: 6}
settings: {max_examples: 4000}
