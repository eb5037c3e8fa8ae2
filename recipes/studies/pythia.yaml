# gptcli ablate pythia
# It downloads eight checkpoints of the model, and pretrains nothing.
format_version: 1
description: Zero-shot scores during the pretraining of Pythia
tasks: [sst2, dprd, cola, race]
zero_shot: true
vary:
  model:
    - EleutherAI/pythia-70m@step8
    - EleutherAI/pythia-70m@step64
    - EleutherAI/pythia-70m@step256
    - EleutherAI/pythia-70m@step1000
    - EleutherAI/pythia-70m@step4000
    - EleutherAI/pythia-70m@step16000
    - EleutherAI/pythia-70m@step48000
    - EleutherAI/pythia-70m@step143000
figure: updates
