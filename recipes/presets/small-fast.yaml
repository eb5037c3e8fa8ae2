# gptcli pretrain CORPUS --preset small-fast
format_version: 1
description: The size of small, with pre-norm, Muon and a held rate. Not the paper's method.
settings:
  layers: 4
  width: 256
  heads: 4
  context: 256
  vocab_size: 8192
  norm: pre
  optimizer: muon
  schedule: hold-decay
  beta2: 0.95
  batch_size: 16
  steps: 4000
  lr: 1.0e-2
  muon_lr: 4.0e-3
  warmup: 0.02
  dropout: 0.0  # set it to 0.1 if the run makes more than a few passes over the text
  finetune_lr: 2.0e-4
