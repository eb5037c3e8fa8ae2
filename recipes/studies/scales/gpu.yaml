# Table 5 is about 1e18 FLOPs: three hours at a sustained 100 TFLOP/s.
format_version: 1
description: The paper's model with 655M pretraining tokens and capped training sets, for a few hours of one GPU.
preset: paper
pretraining: {steps: 20000, snapshots: 8}
settings: {max_examples: 50000}
seeds: 3
