# gptcli ablate table4
format_version: 1
description: Classification and semantic similarity (Table 4)
tasks: [cola, sst2, mrpc, stsb, qqp]
variants:
  - {name: full, title: Fine-tuned Transformer, paper: tasks}
notes:
  - The paper's GLUE score (72.8) is the leaderboard's own, on private test labels, and cannot be computed here.
