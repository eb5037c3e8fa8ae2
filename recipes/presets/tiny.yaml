# gptcli pretrain --preset tiny
format_version: 1
description: The paper's method at 0.7M parameters, for the demo and for tests.
settings:
  layers: 2
  width: 128
  heads: 2
  context: 128
  vocab_size: 2048
  batch_size: 16
  steps: 2000
  lr: 4.0e-3
  warmup: 0.2
  full_rate_warmup: 140
  finetune_lr: 1.0e-3
