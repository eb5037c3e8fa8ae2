# gptcli ablate figure2-right
format_version: 1
description: "Figure 2, right: zero-shot scores during pretraining"
tasks: [sst2, dprd, cola, race]
zero_shot: true
figure: updates
variants:
  - {name: transformer, title: Transformer}
  - {name: lstm, title: LSTM, pretraining: {backbone: lstm}}
