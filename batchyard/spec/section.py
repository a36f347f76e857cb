"""What all parts of the spec have in common. The text under each key is its entry in docs/keys.md."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from batchyard.spec.durations import to_seconds


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )


def _check_duration(text: str) -> str:
    if to_seconds(text) <= 0:
        raise ValueError("must be longer than zero")
    return text


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _spell_boolean(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


Duration = Annotated[str, AfterValidator(_check_duration)]
Number = BeforeValidator(_refuse_boolean)
Count = Annotated[int, Field(ge=1), Number]
Whole = Annotated[int, Field(ge=0), Number]
Positive = Annotated[float, Field(gt=0), Number]
NonNegative = Annotated[float, Field(ge=0), Number]
Fraction = Annotated[float, Field(ge=0, lt=1), Number]
Text = Annotated[str, Field(min_length=1)]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Variables = dict[VariableName, Annotated[str, BeforeValidator(_spell_boolean)]]
