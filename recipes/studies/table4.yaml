# gptcli ablate table4
format_version: 1
description: "Table 4: classification and semantic similarity"
tasks: [cola, sst2, mrpc, stsb, qqp]
variants:
  - {name: full, title: Fine-tuned Transformer, paper: tasks}
notes:
  - The paper's GLUE score (72.8) is the leaderboard's own, on private test labels, and cannot be computed here.
