# gptcli pretrain CORPUS --preset mini
format_version: 1
description: The paper's method at 1.1M parameters, for the studies that run on two CPU cores.
settings:
  layers: 3
  width: 128
  heads: 2
  context: 128
  vocab_size: 4096
  batch_size: 16
  steps: 7000
  lr: 3.0e-3
  warmup: 0.2
  full_rate_warmup: 140
  finetune_lr: 1.0e-3
