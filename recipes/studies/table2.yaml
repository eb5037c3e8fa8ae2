# gptcli ablate table2
format_version: 1
description: "Table 2: natural language inference"
tasks: [mnli, snli, scitail, qnli, rte]
variants:
  - {name: full, title: Fine-tuned Transformer, paper: tasks}
