# gptcli pretrain --preset micro
format_version: 1
description: The paper's method at 0.2M parameters, for studies that pretrain many times.
settings:
  layers: 2
  width: 64
  heads: 2
  context: 64
  vocab_size: 1024
  batch_size: 16
  steps: 1400
  lr: 4.0e-3
  warmup: 0.2
  full_rate_warmup: 140
  finetune_lr: 1.0e-3
