# gptcli ablate figure2-left
format_version: 1
description: "Figure 2, left: layers transferred"
tasks: [race, mnli]
splits: [dev, train]
vary: {transfer_layers: all}
figure: layers
claims:
  - {text: More layers help (all against embeddings only), better: last, worse: first}
