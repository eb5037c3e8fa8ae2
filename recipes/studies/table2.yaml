# gptcli ablate table2
format_version: 1
description: Natural language inference (Table 2)
tasks: [mnli, snli, scitail, qnli, rte]
variants:
  - {name: full, title: Fine-tuned Transformer, paper: tasks}
