"""The `[rfcoa]` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from labrig.attacks.image.base import ImageAttackSettings
from labrig.core.settings import CaseInsensitive

LPIPS_TRUNK = "vgg16"


class RfcoaSettings(ImageAttackSettings):
    autoencoder: str = "stabilityai/sd-vae-ft-mse"
    variant: Annotated[Literal["ours", "paper"], CaseInsensitive] = "ours"
    size: int = Field(default=112, ge=32, le=512, multiple_of=8)  # The autoencoder's input size.
    feature_steps: int = Field(default=24, ge=1, le=100_000)
    fusion_steps: int = Field(default=48, ge=1, le=100_000)
    ssim: float = Field(default=0.895, gt=0, lt=1)
    lpips: float = Field(default=0.0, ge=0, lt=1)  # On VGG-16. 0 sets no limit.
    lpips_alex: float = Field(default=0.0, ge=0, lt=1)  # The same, on AlexNet.
    min_scale: float = Field(default=0.42, ge=0.1, le=1)  # The least fraction of the view that a print fills.
    tau: float = Field(default=1.0, gt=0, le=1)

    @model_validator(mode="after")
    def _validate_lpips_trunk(self) -> Self:
        if self.lpips and LPIPS_TRUNK not in self.classifiers:
            raise ValueError(f"a limit on lpips needs {LPIPS_TRUNK} among rfcoa.classifiers")
        return self
