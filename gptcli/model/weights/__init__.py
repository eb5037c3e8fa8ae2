"""Loading and converting weights: Transformers checkpoints, LoRA, and transfer of some of the layers."""
