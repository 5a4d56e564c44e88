"""What every group of settings shares: unknown keys are errors, and choices ignore letter case."""

from collections.abc import Mapping
from difflib import SequenceMatcher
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
        if len(parents) > 40:
            raise NeuroclError(f"The key {key[:60]}... has over 40 parts.")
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
        try:
            return cls.model_validate(nest(flat))
        except ValidationError as error:
            problems = error.errors()
        if unknown := [_key_of(problem) for problem in problems if problem["type"] == "extra_forbidden"]:
            key = next((key for key in flat if f"{key}.".startswith(f"{unknown[0]}.")), unknown[0])
            raise NeuroclError(f"Unknown key {key}. {_nearest_keys(key, cls.keys())}")
        raise NeuroclError("\n".join(map(_explain, problems)))

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))


def _key_of(problem: Any) -> str:
    return ".".join(map(str, problem["loc"]))


def _nearest_keys(key: str, known: list[str]) -> str:
    """A key may be misspelt, or lie in another section."""

    def likeness(other: str) -> float:
        pairs = ((key, other), (key.rpartition(".")[2], other.rpartition(".")[2]))
        whole, name = (SequenceMatcher(None, *pair).ratio() for pair in pairs)
        return whole + name

    near = [other for other in sorted(known, key=likeness, reverse=True)[:3] if likeness(other) > 1]
    return f"Did you mean {' or '.join(near)}?" if near else "docs/keys.md and the task's page list the keys."


def _explain(problem: Any) -> str:
    key, given = _key_of(problem), problem["input"]
    message = problem["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if problem["type"] == "literal_error":
        message = f"Not a valid choice. {nearest_choice(str(given), problem['ctx']['expected'].split(chr(39))[1::2])}"
    return message if isinstance(given, dict) and problem["type"] == "value_error" else f"{key}={given}: {message}"
