"""Checks a request's fields. One that would change the result is honoured, or refused by name."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from nextoken.errors import OptionError


class Fields(BaseModel):
    """A JSON object, or one inside it. A field that is null counts as left out."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    IGNORED: ClassVar[Collection[str]] = ()  # these only label a request, or hint at how to speed it up
    DEFAULT_ONLY: ClassVar[Mapping[str, Any]] = {}  # these are not supported, but clients send their defaults

    @model_validator(mode="before")
    @classmethod
    def _given(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value
            for name, value in body.items()
            if value is not None and name not in cls.IGNORED and value != cls.DEFAULT_ONLY.get(name)
        }

    @classmethod
    def check(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as errors:
            error = errors.errors(include_url=False, include_input=False)[0]
        name = ".".join(map(str, error["loc"]))[:80] or "The request"
        if error["type"] == "extra_forbidden":
            raise OptionError(f"{name} is not supported. Leave it out.", name)
        if error["type"] == "union_tag_invalid":
            found, known = error["ctx"]["tag"], error["ctx"]["expected_tags"]
            raise OptionError(f"{name} is {found!r:.80}, which is not supported. Use one of: {known}.", name)
        raise OptionError(f"{name} is not valid: {error['msg'].lower()}.", name)
