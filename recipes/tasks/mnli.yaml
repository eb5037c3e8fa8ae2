# gptcli finetune --task mnli
format_version: 1
name: mnli
title: MNLI
description: Entailment across ten genres, scored on matched and mismatched ones.
format: entailment
labels: [entailment, neutral, contradiction]
metrics: [accuracy]
paper: {accuracy: 0.818, accuracy_matched: 0.821, accuracy_mismatched: 0.814}
published_sizes: {train: 392702, dev: 19647}
settings: {}  # such as lr, epochs or lm_coef; the defaults are the paper's
parts: [matched, mismatched]
whole: mean
files:
  download: https://gluebenchmark.com/tasks
  folder: MNLI
  archives: [MNLI, glue]
  quotes: text
  columns: {texts: [sentence1, sentence2], label: gold_label, index: index}
  splits:
    train: train.tsv
    dev_matched: dev_matched.tsv
    dev_mismatched: dev_mismatched.tsv
    test_matched: test_matched.tsv
    test_mismatched: test_mismatched.tsv
hub:
  dataset: nyu-mll/glue
  config: mnli
  columns: {texts: [premise, hypothesis], label: label, index: idx}
  label_values: [0, 1, 2]
  no_label: [-1]
  splits:
    train: train
    dev_matched: validation_matched
    dev_mismatched: validation_mismatched
    test_matched: test_matched
    test_mismatched: test_mismatched
submission:
  files: {test_matched: MNLI-m.tsv, test_mismatched: MNLI-mm.tsv}
example:
  texts:
    - We never did get round to painting the shed.
    - We painted the shed last spring.
  label: contradiction
