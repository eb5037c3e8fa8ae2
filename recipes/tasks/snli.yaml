# gptcli finetune --task snli
format_version: 1
name: snli
title: SNLI
description: Entailment between image captions.
format: entailment
labels: [entailment, neutral, contradiction]
metrics: [accuracy]
report_split: test
paper: {accuracy: 0.899}
published_sizes: {train: 549367, dev: 9842, test: 9824}
settings: {}  # such as lr, epochs or lm_coef; the defaults are the paper's
files:
  download: https://nlp.stanford.edu/projects/snli/
  archives: [snli]
  columns: {texts: [sentence1, sentence2], label: gold_label}
  no_label: ["-"]
  splits: {train: snli_1.0_train.jsonl, dev: snli_1.0_dev.jsonl, test: snli_1.0_test.jsonl}
hub:
  dataset: stanfordnlp/snli
  columns: {texts: [premise, hypothesis], label: label}
  label_values: [0, 1, 2]
  no_label: [-1]
  splits: {train: train, dev: validation, test: test}
example:
  texts:
    - A cyclist in a yellow cape waits at a level crossing.
    - Someone is late for work.
  label: neutral
