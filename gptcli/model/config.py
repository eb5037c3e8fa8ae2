"""What a model is. The defaults are the paper's."""

from transformers import PreTrainedConfig

MODEL_FORMAT_VERSION = 1


class GptcliConfig(PreTrainedConfig):
    """The shape of a model, and the few facts that must travel with its weights.

    Attributes:
        norm: "post" is the paper's block. "pre" is GPT-2's, which adds a final norm.
        backbone: "transformer", or "lstm" for the paper's ablation.
        dropout: The rate on embeddings, attention weights and residual branches.
        task_format: The input format that a fine-tuned head expects.
        target_mean, target_std: A regression head predicts standardised targets; these undo that.
        pretraining_tokens: How many tokens the weights were pretrained on, where that is known.
        finetune_lr: The fine-tuning rate that suits this size, if it is not the paper's.
    """

    model_type = "gptcli"
    attribute_map = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    keys_to_ignore_at_inference = ["cache"]

    format_version: int = MODEL_FORMAT_VERSION
    vocab_size: int = 40478
    n_positions: int = 512
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    norm: str = "post"
    backbone: str = "transformer"
    lstm_units: int = 2048
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    dropout: float = 0.1
    head_dropout: float = 0.1
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    task_format: str | None = None
    target_mean: float = 0.0
    target_std: float = 1.0
    pretraining_tokens: int | None = None
    finetune_lr: float | None = None

    @property
    def can_share_prefixes(self) -> bool:
        """Attention can branch from a shared prefix; a recurrent state cannot."""
        return self.backbone == "transformer"

    @property
    def shape_in_words(self) -> str:
        body = f"LSTM of {self.lstm_units:,} units" if self.backbone == "lstm" else f"{self.n_layer} layers"
        return f"{body}, width {self.n_embd}"
