"""DRIP's settings. The default model, the paper's model and most ablations differ only in these values."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from driprec.models.base import PAPER_GRID, Fraction
from driprec.models.encoders.bpr import BprSettings


class DripSettings(BprSettings):
    """The values here are the default model's. docs/method.md explains each."""

    encoder: Literal["als", "bpr"] = "als"
    factors: PositiveInt = 32
    spectral_share: NonNegativeFloat = 0.5
    encoder_epochs: PositiveInt = 12
    linear_factors: NonNegativeInt = 64
    blending: bool = True
    narrowing: NonNegativeFloat = 0.005
    time_prior: bool = True
    adoption_examples: bool = True
    cold_start: bool = True
    content_factors: PositiveInt = 128
    attributes: bool = True
    index: bool = True

    mixer: Literal["pooled", "transformer"] = "pooled"
    width: PositiveInt = 64
    heads: PositiveInt = 4
    layers: PositiveInt = 1
    feed_forward: PositiveInt = 128
    norm_first: bool = True
    dropout: Fraction = 0
    token_dropout: Fraction = 0.2
    networks: PositiveInt = 1

    masking: Literal["redrawn", "scheduled"] = "redrawn"
    mask_ratio: Annotated[float, Field(ge=0.01, le=0.99)] = 0.5
    adaptive_slope: NonNegativeFloat = 0.002

    softmax: Literal["sampled", "full"] = "sampled"
    sample_size: PositiveInt = 512
    popularity_start: bool = True
    item_rate: NonNegativeFloat = 0.06
    history_power: NonNegativeFloat = 0.5
    domain_weight: NonNegativeFloat = 0.5
    domain_softmax: Literal["unseen", "all"] = "unseen"
    loss_mean: Literal["rows", "users"] = "rows"

    epochs: PositiveInt | None = None
    patience: PositiveInt = 15
    pace: PositiveFloat = 5
    batch_size: PositiveInt = 256
    learning_rate: PositiveFloat = 7e-3
    weight_decay: NonNegativeFloat = 0.5
    decoupled_decay: bool = True

    space: ClassVar[dict[str, list[Any]]] = {
        "factors": [16, 32, 64],
        "layers": [1, 2],
        "token_dropout": [0.0, 0.1, 0.2, 0.3],
        "pace": [3.0, 6.0, 12.0],
        "learning_rate": [2.5e-3, 5e-3, 1e-2],
    }

    efforts: ClassVar[dict[str, dict[str, Any]]] = {
        "fast": {
            "factors": 16,
            "encoder_epochs": 5,
            "linear_factors": 0,
            "content_factors": 96,
            "sample_size": 128,
            "pace": 2,
            "learning_rate": 1e-2,
        },
        "best": {
            "factors": 48,
            "linear_factors": 96,
            "content_factors": 192,
            "narrowing": 0.001,
            "encoder_epochs": 30,
            "sample_size": 1024,
            "networks": 4,
        },
    }

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.mixer == "transformer" and self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class PaperSettings(DripSettings):
    encoder: Literal["als", "bpr"] = "bpr"
    factors: PositiveInt = 64
    encoder_epochs: PositiveInt = 40
    linear_factors: NonNegativeInt = 0
    blending: bool = False
    index: bool = False
    time_prior: bool = False
    adoption_examples: bool = False
    mixer: Literal["pooled", "transformer"] = "transformer"
    narrowing: NonNegativeFloat = 0
    layers: PositiveInt = 2
    feed_forward: PositiveInt = 256
    norm_first: bool = False
    dropout: Fraction = 0.1
    token_dropout: Fraction = 0
    masking: Literal["redrawn", "scheduled"] = "scheduled"
    mask_ratio: Annotated[float, Field(ge=0.01, le=0.99)] = 0.3
    softmax: Literal["sampled", "full"] = "full"
    popularity_start: bool = False
    history_power: NonNegativeFloat = 0
    domain_weight: NonNegativeFloat = 1
    domain_softmax: Literal["unseen", "all"] = "all"
    loss_mean: Literal["rows", "users"] = "users"
    epochs: PositiveInt | None = 300
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 1e-3
    decoupled_decay: bool = False

    efforts: ClassVar[dict[str, dict[str, Any]]] = {}
    space: ClassVar[dict[str, list[Any]]] = {
        "learning_rate": PAPER_GRID,
        "weight_decay": PAPER_GRID,
        "heads": [1, 2, 4, 8],
        "layers": [1, 2, 3, 4],
        "mask_ratio": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.9],
    }
