# gptcli pretrain CORPUS --preset paper-fast
format_version: 1
description: The size of paper, with pre-norm, Muon and a held rate. Not the paper's method.
settings:
  layers: 12
  width: 768
  heads: 12
  context: 512
  vocab_size: 40478
  norm: pre
  optimizer: muon
  schedule: hold-decay
  beta2: 0.95
  batch_size: 64
  epochs: 1
  lr: 1.0e-3
  warmup: 0.02
  dropout: 0.0  # set it to 0.1 if the run makes more than a few passes over the text
