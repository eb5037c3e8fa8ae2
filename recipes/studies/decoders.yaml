# gptcli ablate decoders
format_version: 1
description: The paper's fine-tuning recipe on GPT, GPT-2 and SmolLM2
tasks: [story_cloze, rte, cola]
average: true
variants:
  - {name: gpt, title: GPT (2018), model: openai-community/openai-gpt, paper: tasks}
  - {name: gpt2, title: GPT-2 (2019), model: openai-community/gpt2}
  - {name: smollm2, title: SmolLM2 (2024), model: HuggingFaceTB/SmolLM2-135M}
claims:
  - {text: GPT-2 beats GPT, better: gpt2, worse: gpt}
  - {text: SmolLM2 beats GPT, better: smollm2, worse: gpt}
notes:
  - The three are of one size, and differ in their text, its amount, the tokenizer and the block. The settings are the paper's for all.
