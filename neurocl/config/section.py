"""What every group of settings shares: unknown keys are errors, and choices ignore letter case."""

from collections.abc import Mapping
from typing import Any, Literal, Self, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from neurocl.errors import NeuroclError, nearest_choice


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} becomes {"a.b": 1}."""
    flat = {}
    for key, value in nested.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, last = key.split(".")
        section = nested
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise NeuroclError(f"{parent} is given both as a value and as the section of {key}.")
        section[last] = value
    return nested


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _lower_choices(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        choices = {name for name, field in cls.model_fields.items() if get_origin(field.annotation) is Literal}
        return {key: v.lower() if key in choices and isinstance(v, str) else v for key, v in given.items()}

    @classmethod
    def keys(cls) -> list[str]:
        found = []
        for name, field in cls.model_fields.items():
            inner = field.annotation
            is_section = isinstance(inner, type) and issubclass(inner, Section)
            found += [f"{name}.{key}" for key in inner.keys()] if is_section else [name]  # type: ignore[union-attr]  # noqa: SIM118
        return found

    @classmethod
    def parse(cls, flat: Mapping[str, Any]) -> Self:
        """Validate dotted keys, with a message for each one that is wrong."""
        known = cls.keys()
        for key in flat:
            if not any(key == name or key.startswith(f"{name}.") for name in known):
                raise NeuroclError(f"Unknown key {key}. {nearest_choice(key, known)}")
        try:
            return cls.model_validate(nest(flat))
        except ValidationError as error:
            raise NeuroclError("\n".join(_explain(problem) for problem in error.errors())) from None

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))


def _explain(problem: Any) -> str:
    key, given = ".".join(map(str, problem["loc"])), problem["input"]
    message = problem["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if problem["type"] == "literal_error":
        message = f"Not a valid choice. {nearest_choice(str(given), problem['ctx']['expected'].split(chr(39))[1::2])}"
    return message if isinstance(given, dict) and problem["type"] == "value_error" else f"{key}={given}: {message}"
