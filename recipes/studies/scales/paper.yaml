format_version: 1
description: The paper's own settings.
preset: paper
pretraining: {snapshots: 10}
