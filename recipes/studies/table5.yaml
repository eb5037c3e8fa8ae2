# gptcli ablate table5
format_version: 1
description: Ablations of GPT (Table 5)
tasks: [cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte]
average: true
least_train_examples: 600  # enough for pretraining to show on STS-B
variants:
  - name: full
    title: Transformer with auxiliary LM
    paper: tasks
    paper_average: 0.747
  - name: no_pretraining
    title: Transformer without pretraining
    settings: {pretrained: false}
    paper: {cola: 0.189, sst2: 0.840, mrpc: 0.794, stsb: 0.309, qqp: 0.655, mnli: 0.757, qnli: 0.712, rte: 0.538}
    paper_average: 0.599
  - name: no_auxiliary_lm
    title: Transformer without auxiliary LM
    settings: {lm_coef: 0}
    paper: {cola: 0.479, sst2: 0.920, mrpc: 0.849, stsb: 0.832, qqp: 0.698, mnli: 0.811, qnli: 0.869, rte: 0.544}
    paper_average: 0.750
  - name: lstm
    title: LSTM with auxiliary LM
    pretraining: {backbone: lstm}
    paper: {cola: 0.303, sst2: 0.905, mrpc: 0.832, stsb: 0.718, qqp: 0.681, mnli: 0.737, qnli: 0.811, rte: 0.546}
    paper_average: 0.691
claims:
  - {text: Pretraining helps, better: full, worse: no_pretraining}
  - {text: The Transformer beats the LSTM, better: full, worse: lstm}
  - text: The auxiliary loss helps larger tasks
    better: full
    worse: no_auxiliary_lm
    tasks: [qqp, mnli, qnli]
    least_train_examples: 50000  # cut to a few thousand, they are the small tasks on which the paper saw no gain
