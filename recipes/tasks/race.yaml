# gptcli finetune --task race
format_version: 1
name: race
title: RACE
description: Reading questions from middle and high school exams.
format: multiple-choice
metrics: [accuracy]
parts: [middle, high]
report_split: test
paper: {accuracy: 0.590, accuracy_middle: 0.629, accuracy_high: 0.574}
published_sizes: {train: 87866, dev: 4887, test: 4934}
settings: {}  # such as lr, epochs or lm_coef; the defaults are the paper's
zero_shot: {rule: answer, ceiling: 0.533}  # the best before the paper, an ensemble
files:
  download: https://www.cs.cmu.edu/~glai1/data/race/
  folder: RACE
  archives: [RACE]
  reader: passage-json
  columns: {texts: [article, question], choices: [options], label: answer}
  label_values: [A, B, C, D]
  splits:
    train_middle: train/middle/*.txt
    train_high: train/high/*.txt
    dev_middle: dev/middle/*.txt
    dev_high: dev/high/*.txt
    test_middle: test/middle/*.txt
    test_high: test/high/*.txt
hub:
  dataset: ehovy/race
  columns: {texts: [article, question], choices: [options], label: answer}
  label_values: [A, B, C, D]
  splits:
    train_middle: {name: train, config: middle}
    train_high: {name: train, config: high}
    dev_middle: {name: validation, config: middle}
    dev_high: {name: validation, config: high}
    test_middle: {name: test, config: middle}
    test_high: {name: test, config: high}
example:
  texts:
    - The island's ferry sails at dawn, except in January, when the harbour freezes.
    - Why is there no ferry in January?
  choices: [The crew rests., The harbour is frozen., Dawn is too late., Nobody travels.]
  label: The harbour is frozen.
