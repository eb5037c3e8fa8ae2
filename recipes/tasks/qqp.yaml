# gptcli finetune --task qqp
format_version: 1
name: qqp
title: QQP
description: Do two questions ask the same?
format: similarity
labels: [not_duplicate, duplicate]
metrics: [f1, accuracy]
paper: {f1: 0.703}
published_sizes: {train: 363846, dev: 40430}
settings: {}  # such as lr, epochs or lm_coef; the defaults are the paper's
files:
  download: https://gluebenchmark.com/tasks
  folder: QQP
  archives: [QQP, glue]
  quotes: auto  # some questions are quoted as in CSV
  columns: {texts: [question1, question2], label: is_duplicate, index: id}
  label_values: [0, 1]
  splits: {train: train.tsv, dev: dev.tsv, test: test.tsv}
hub:
  dataset: nyu-mll/glue
  config: qqp
  columns: {texts: [question1, question2], label: label, index: idx}
  label_values: [0, 1]
  no_label: [-1]
  splits: {train: train, dev: validation, test: test}
submission:
  files: {test: QQP.tsv}
example:
  texts:
    - How do I keep basil alive indoors?
    - Why does my indoor basil keep dying?
  label: duplicate
