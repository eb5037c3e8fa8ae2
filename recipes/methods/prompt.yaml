# The defaults of `--method prompt`, which `gptcli finetune --train FILE` uses. A flag or --set overrides any setting.
description: Put each text in a prompt, fit the head to the frozen model, and then tune the top layers with LoRA.

settings: {batch_size: 16, warmup: 0.1, lm_coef: 0, head_dropout: 0}

# Models under this size are too small to follow a prompt, so gptcli leaves the prompt out and trains all their weights.
min_parameters: 50_000_000
small_model_settings: {least_steps: 100}

large_model_settings: {dropout: 0, least_steps: 15}
lora_settings: {lora: 8, lr: 0.001}
tuned_layers: 10  # counted from the top; the layers below are frozen
temperature: 1.3  # fine-tuning leaves a model overconfident, so its logits are divided by this

# The words before the text are computed once for a whole batch. Each word after it costs as much as a word of the text.
prompts:
  classification: |-
    Each text in one word.
    "What a wonderful day it was!" = happy
    "The team won the match in extra time." = sports
    "How do I reset my password?" = password
    "The food was cold and the waiter rude." = bad
    "{text}" =
  entailment: '"{text}" Does this mean that "{other}"? Answer:'
  similarity: '"{text}" Does this mean that "{other}"? Answer:'
  multiple-choice: "{text}\nAnswer: {other}\nThis answer is"
min_length_for_prompt: 128  # in fewer tokens, a prompt would crowd out the text

# The n-gram baseline is blended in if it beats the frozen model by this much. Tuning makes up a smaller lead.
min_lead_of_ngrams: 0.01

# The head is fitted in closed form before the first step.
head:
  shrinkage: 20  # the ridge penalty, for features whose mean squared length is 1
  folds: 5  # of the cross-validation that calibrates the head's scale
  initial_logit_scale: 0.5  # a fully confident head would leave the layers little to learn
  zero_shot_logit_scale: 8  # turns a cosine similarity into a logit, in `predict --labels`

# What was measured for a particular model, by its name on the Hub. Any other model keeps all its layers.
models:
  HuggingFaceTB/SmolLM2-135M:
    # Its top layers serve only to choose the next token, and a classifier is better and faster without them.
    keep_layers: {classification: 24, entailment: 20, similarity: 20, multiple-choice: 20}
