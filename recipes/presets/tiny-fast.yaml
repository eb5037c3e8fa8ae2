# gptcli pretrain CORPUS --preset tiny-fast
format_version: 1
description: The size of tiny, with pre-norm, Muon and a held rate. Not the paper's method.
settings:
  layers: 2
  width: 128
  heads: 2
  context: 128
  vocab_size: 2048
  norm: pre
  optimizer: muon
  schedule: hold-decay
  beta2: 0.95
  batch_size: 16
  steps: 1000
  lr: 1.0e-2
  muon_lr: 4.0e-3
  warmup: 0.02
  dropout: 0.1  # the built-in text is seen several times
  finetune_lr: 1.0e-3
