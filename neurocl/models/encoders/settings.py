"""The `model.` keys of an encoder. Each kind of encoder has its own subclass, which the registry finds by name."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, SerializeAsAny, TypeAdapter, ValidationError, model_validator

from neurocl.config.arguments import Arguments, call_with
from neurocl.config.settings import BelowOne, ModelSettings
from neurocl.registry import ENCODERS

if TYPE_CHECKING:
    from neurocl.models.encoders.base import Encoder

_CHANGES_NO_WEIGHT = {"init_from", "init_epoch", "trust", "dropout", "drop_path", "activation_checkpointing"}


def _families() -> list[type["EncoderSettings"]]:
    return [*dict.fromkeys(ENCODERS.built_in.values()), OwnEncoderSettings]


def _is_default(family: type["EncoderSettings"], key: str, value: Any) -> bool:
    field: Any = family.model_fields[key]
    try:
        return TypeAdapter(field.annotation).validate_python(value) == field.default
    except ValidationError:
        return False


class EncoderSettings(ModelSettings):
    family: ClassVar[str] = "an encoder"

    dropout: BelowOne = 0.0
    activation_checkpointing: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_defaults(cls, given: Any) -> Any:
        """Stored runs list every family's keys. At its default such a key asks for nothing."""
        kept = dict(given)
        for key in kept.keys() - cls.model_fields.keys():
            if not (owners := [family for family in _families() if key in family.model_fields]):
                continue
            if not _is_default(owners[0], key, kept.pop(key)):
                raise ValueError(cls.misplaced(key, " or ".join(owner.family for owner in owners), given.get("name")))
        return kept

    @classmethod
    def misplaced(cls, key: str, owners: str, name: str) -> str:
        return f"model.{key} applies to {owners}, not to model.name={name}"

    @classmethod
    def keys(cls) -> list[str]:
        return list(dict.fromkeys(key for family in (cls, *_families()) for key in family.model_fields))

    @classmethod
    def own_keys(cls) -> set[str]:
        return cls.model_fields.keys() - EncoderSettings.model_fields.keys()

    def architecture(self) -> dict[str, Any]:
        """The keys that decide what the weights mean. A model that starts from saved weights takes them from there."""
        return self.model_dump(mode="json", exclude=_CHANGES_NO_WEIGHT)

    def build(self, channels: int, shape: Sequence[int]) -> "Encoder":
        """Freshly initialised, for volumes `[B, channels, *shape]`."""
        raise NotImplementedError

    def stride(self) -> int:
        """A dense output needs sides that are multiples of this."""
        return 1


class OwnEncoderSettings(EncoderSettings):
    """Any callable that returns a module from `[B, C, X, Y, Z]` to `[B, D]`."""

    family = "your own network"

    args: Arguments = Field(default={})

    @model_validator(mode="after")
    def _check_honoured(self) -> "OwnEncoderSettings":
        for key in ("dropout", "activation_checkpointing"):
            if getattr(self, key):
                raise ValueError(f"model.{key} cannot reach into {self.name}. Give it an argument, and use model.args")
        return self

    def build(self, channels: int, shape: Sequence[int]) -> "Encoder":
        from neurocl.models.encoders.own import as_encoder

        offered = {"channels": channels, "shape": tuple(shape)}
        network = call_with(ENCODERS.find(self.name), self.args, "model.args", offered)
        return as_encoder(network, self.name, channels, shape)


def encoder_kind(name: Any) -> type[EncoderSettings]:
    found = ENCODERS.find(name)
    return found if isinstance(found, type) and issubclass(found, EncoderSettings) else OwnEncoderSettings


def encoder_settings(given: Mapping[str, Any] | EncoderSettings) -> EncoderSettings:
    """Checked by the class that its name calls for."""
    if not isinstance(given, Mapping):
        return given
    name = ENCODERS.canonical(given.get("name") or "resnet18")
    return encoder_kind(name).model_validate({**given, "name": name})


# The type of the `model` section in a task's settings.
AnyEncoder = Annotated[
    SerializeAsAny[EncoderSettings], BeforeValidator(encoder_settings), Field(default={}, validate_default=True)
]
