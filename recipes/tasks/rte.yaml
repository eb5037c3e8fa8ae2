# gptcli finetune --task rte
format_version: 1
name: rte
title: RTE
description: Does a news text entail a claim?
format: entailment
labels: [entailment, not_entailment]
metrics: [accuracy]
paper: {accuracy: 0.560}
published_sizes: {train: 2490, dev: 277, test: 3000}
test_labels: the test pairs of the RTE-1, RTE-2, RTE-3 and RTE-5 challenges (see docs/tasks.md)
settings: {}  # such as lr, epochs or lm_coef; the defaults are the paper's
files:
  download: https://gluebenchmark.com/tasks
  folder: RTE
  archives: [RTE, glue]
  quotes: text
  columns: {texts: [sentence1, sentence2], label: label, index: index}
  splits: {train: train.tsv, dev: dev.tsv, test: test.tsv}
hub:
  dataset: nyu-mll/glue
  config: rte
  columns: {texts: [sentence1, sentence2], label: label, index: idx}
  label_values: [0, 1]
  no_label: [-1]
  splits: {train: train, dev: validation, test: test}
submission:
  files: {test: RTE.tsv}
example:
  texts:
    - The council reopened the harbour bridge on Monday after two years of repairs.
    - The harbour bridge was repaired.
  label: entailment
