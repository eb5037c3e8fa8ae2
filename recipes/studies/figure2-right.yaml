# gptcli ablate figure2-right
format_version: 1
description: Zero-shot scores during pretraining (Figure 2, right)
tasks: [sst2, dprd, cola, race]
zero_shot: true
figure: updates
variants:
  - {name: transformer, title: Transformer}
  - {name: lstm, title: LSTM, pretraining: {backbone: lstm}}
