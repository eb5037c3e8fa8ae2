# gptcli ablate table3
format_version: 1
description: "Table 3: question answering and commonsense reasoning"
tasks: [story_cloze, race]
variants:
  - {name: full, title: Fine-tuned Transformer, paper: tasks}
