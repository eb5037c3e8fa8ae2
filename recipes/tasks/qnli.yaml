# gptcli finetune --task qnli
format_version: 1
name: qnli
title: QNLI
description: Does a sentence answer a question? The paper used version 1, and GLUE now ships version 2.
format: entailment
labels: [entailment, not_entailment]
metrics: [accuracy]
paper: {accuracy: 0.881}
published_sizes: {train: 104743, dev: 5463}
settings: {}  # such as lr, epochs or lm_coef; the defaults are the paper's
files:
  download: https://gluebenchmark.com/tasks
  folder: QNLI
  archives: [QNLI, glue]
  quotes: text
  columns: {texts: [question, sentence], label: label, index: index}
  splits: {train: train.tsv, dev: dev.tsv, test: test.tsv}
hub:
  dataset: nyu-mll/glue
  config: qnli
  columns: {texts: [question, sentence], label: label, index: idx}
  label_values: [0, 1]
  no_label: [-1]
  splits: {train: train, dev: validation, test: test}
submission:
  files: {test: QNLI.tsv}
example:
  texts:
    - When was the lighthouse built?
    - The lighthouse stands on a rock north of the bay.
  label: not_entailment
