# gptcli pretrain CORPUS --preset small
format_version: 1
description: The paper's method at 5M parameters, for a laptop.
settings:
  layers: 4
  width: 256
  heads: 4
  context: 256
  vocab_size: 8192
  batch_size: 16
  steps: 4000
  lr: 2.0e-3
  warmup: 0.2  # post-norm blocks stall at the unigram loss if the rate rises fast
  full_rate_warmup: 140
  finetune_lr: 2.0e-4
