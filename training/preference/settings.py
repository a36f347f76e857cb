"""The `preference` keys, which choose the preference loss."""

from typing import Annotated, Any, Literal

from pydantic import Field

from batchyard.spec.section import NonNegative, Number, Positive, Text
from batchyard.spec.settings import Settings

# The keys that only one method has.
OWN_KEYS = {
    "dpo": ("loss_weights", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef", "discopop_tau"),
    "cpo": ("cpo_alpha", "simpo_gamma", "alpha"),
}


class PreferenceSpec(Settings):
    """All keys but `method` are those of TRL's `DPOConfig` or `CPOConfig`. Unset, they keep TRL's default."""

    method: Literal["dpo", "cpo"] = "dpo"
    """DPO uses the starting model as a reference. CPO has no reference, and also learns the chosen reply."""
    beta: Positive = 0.1
    """The scale of the rewards. The higher it is, the less the model changes."""
    loss_type: Text | Annotated[list[Text], Field(min_length=1)] = "sigmoid"
    """One of [TRL's losses](preference.md#methods-and-losses). DPO also takes a list of them, and sums them."""
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] | None = None
    """The share of pairs that are assumed to be labelled the wrong way round."""
    disable_dropout: bool = True
    """Turn off the model's dropout, and the adapter's."""

    loss_weights: list[NonNegative] | None = None
    """DPO: the weight of each loss in `loss_type`."""
    ld_alpha: Annotated[NonNegative, Field(le=1)] | None = None
    """DPO: the weight of the tokens by which one reply is longer than the other."""
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] | None = None
    """DPO: how the distance from the reference model is measured."""
    f_alpha_divergence_coef: Positive | None = None
    """DPO: the alpha of `f_divergence_type=alpha_divergence`."""
    discopop_tau: Positive | None = None
    """DPO: the temperature of `discopop`."""

    cpo_alpha: NonNegative | None = None
    """CPO: the weight of the chosen reply's own loss."""
    simpo_gamma: NonNegative | None = None
    """CPO: the margin of `simpo`."""
    alpha: Annotated[float, Field(allow_inf_nan=False), Number] | None = None
    """CPO: the shape of AlphaPO's reward."""

    @property
    def loss_types(self) -> list[str]:
        return [self.loss_type] if isinstance(self.loss_type, str) else self.loss_type

    def loss_settings(self, spec: Any) -> dict[str, Any]:
        # Validation has no dropout anyway.
        own = self.model_dump(exclude={"disable_dropout"}, exclude_none=True) | {"loss_type": self.loss_types}
        # DPO's loss is measured from the model that the run starts from.
        reference = {"model.name": spec.fingerprints.get("model") or spec.model.name} if self.method == "dpo" else {}
        return {f"preference.{key}": value for key, value in own.items()} | reference

    def for_trl(self) -> dict[str, Any]:
        """Return the arguments for TRL's `DPOConfig` or `CPOConfig`."""
        given = self.model_dump(include={"beta", "label_smoothing", *OWN_KEYS[self.method]}, exclude_none=True)
        return given | {"loss_type": self.loss_types if self.method == "dpo" else self.loss_types[0]}
