# gptcli ablate table3
format_version: 1
description: Question answering and commonsense reasoning (Table 3)
tasks: [story_cloze, race]
variants:
  - {name: full, title: Fine-tuned Transformer, paper: tasks}
