# gptcli ablate figure2-left
format_version: 1
description: The effect of transferring more layers (Figure 2, left)
tasks: [race, mnli]
splits: [dev, train]
vary: {transfer_layers: all}
figure: layers
claims:
  - {text: More layers help (all against embeddings only), better: last, worse: first}
