"""The base of every configuration schema. Unknown keys and invalid values are refused by name."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from tta_bench.core.errors import InputError, format_error_list, format_unknown_name


def _wrap_in_list(raw_value: object) -> object:
    return raw_value if isinstance(raw_value, list | tuple) else [raw_value]


def _check_unique[Item](items: list[Item]) -> list[Item]:
    representations = set()
    for item in items:
        if repr(item) in representations:
            raise InputError(f"{getattr(item, 'name', item)} is listed twice")
        representations.add(repr(item))
    return items


type UniqueList[Item] = Annotated[list[Item], BeforeValidator(_wrap_in_list), AfterValidator(_check_unique)]
"""A list without duplicates. A single item may be written without brackets."""
NameList = UniqueList[str]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    shorthand: ClassVar[str | None] = None
    """The field that a plain string sets: `resnet18` means `{name: resnet18}`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_and_check_keys(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, str) and cls.shorthand:
            return {cls.shorthand: raw_value}
        if isinstance(raw_value, dict):
            for key in raw_value:
                if key not in cls.model_fields:
                    raise InputError(format_unknown_name("key", str(key), cls.model_fields))
        return raw_value


def validate_config[Model: BaseModel](model: type[Model], raw_value: object, location: object) -> Model:
    """Return `raw_value` as an instance of `model`, or raise an InputError that names `location` and every key."""
    try:
        return model.model_validate(raw_value)
    except ValidationError as error:
        messages = []
        for detail in error.errors():
            key = ".".join(map(str, detail["loc"]))
            cause = detail["msg"].removeprefix("Value error, ")
            if detail["type"] != "value_error" and isinstance(detail["input"], str | int | float):
                cause += f", not {str(detail['input'])[:80]!r}"
            messages.append(f"{key}: {cause}" if key else cause)
        message = f"{location}: {messages[0]}" if len(messages) == 1 else format_error_list(str(location), messages)
        raise InputError(message) from None
