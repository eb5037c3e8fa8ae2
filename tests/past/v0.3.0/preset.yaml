format_version: 1
settings: {layers: 2, width: 8, heads: 2, context: 32, vocab_size: 270, batch_size: 4, steps: 8,
  lr: 1.0e-2, finetune_lr: 3.0e-3}
