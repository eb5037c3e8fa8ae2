# gptcli finetune --task cola
format_version: 1
name: cola
title: CoLA
description: Is a sentence grammatical?
format: classification
labels: [unacceptable, acceptable]
metrics: [matthews_correlation, accuracy]
paper: {matthews_correlation: 0.454}
published_sizes: {train: 8551, dev: 1043}
settings: {}  # such as lr, epochs or lm_coef; the defaults are the paper's
zero_shot: {rule: threshold, ceiling: 0.350}
files:
  download: https://gluebenchmark.com/tasks
  folder: CoLA
  archives: [CoLA, glue]
  quotes: text
  columns: {texts: [sentence], label: label, index: index}
  label_values: [0, 1]
  splits:
    train: {name: train.tsv, header: [source, label, mark, sentence]}
    dev: {name: dev.tsv, header: [source, label, mark, sentence]}
    test: test.tsv
hub:
  dataset: nyu-mll/glue
  config: cola
  columns: {texts: [sentence], label: label, index: idx}
  label_values: [0, 1]
  no_label: [-1]
  splits: {train: train, dev: validation, test: test}
submission:
  files: {test: CoLA.tsv}
example:
  texts:
    - The kettle boiled the slowly.
  label: unacceptable
