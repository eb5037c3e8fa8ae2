# gptcli finetune --task story_cloze
format_version: 1
name: story_cloze
title: Story Cloze
description: Which of two sentences ends a four-sentence story?
format: multiple-choice
metrics: [accuracy]
# There is no labelled training set. As in the authors' code, the validation file is cut into 1,497 and 374,
# and the epoch that is best on those 374 is scored on test.
dev_share: 0.2
report_split: test
paper: {accuracy: 0.865}
published_sizes: {train: 1497, dev: 374, test: 1871}
settings: {keep_best: true, also_score: [test]}
files:
  download: https://cs.rochester.edu/nlp/rocstories/
  archives: [story, cloze]
  columns:
    texts: [[InputSentence1, InputSentence2, InputSentence3, InputSentence4]]
    choices: [RandomFifthSentenceQuiz1, RandomFifthSentenceQuiz2]
    label: AnswerRightEnding
    index: InputStoryid
  label_values: [1, 2]
  splits: {train: cloze_test_val__spring2016*.csv, test: cloze_test_test__spring2016*.csv}
hub:
  dataset: MoE-UNC/story_cloze  # a third party's copy; the publisher's own does not load
  columns:
    texts: [[input_sentence_1, input_sentence_2, input_sentence_3, input_sentence_4]]
    choices: [sentence_quiz1, sentence_quiz2]
    label: answer_right_ending
    index: story_id
  label_values: [1, 2]
  splits: {train: validation, test: test}
example:
  texts:
    - A baker left her loaves in the oven. The phone rang. She talked for an hour. Then she smelt smoke.
  choices: [The loaves were burnt black., The loaves were still raw.]
  label: The loaves were burnt black.
