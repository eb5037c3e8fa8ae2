# gptcli pretrain CORPUS --preset paper
format_version: 1
description: The paper's model and schedule, 117M parameters. For GPUs.
settings:
  layers: 12
  width: 768
  heads: 12
  context: 512
  vocab_size: 40478
  batch_size: 64
  epochs: 100
  lr: 2.5e-4
  warmup_steps: 2000
