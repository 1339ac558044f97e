"""Schemas that pydantic and zod write, and those libraries' own verdicts on values."""

import json
import subprocess
from datetime import date, datetime, time, timedelta
from enum import Enum
from ipaddress import IPv4Network, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
from pydantic import BaseModel, ConfigDict, Field


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool = True


class Tree(BaseModel):
    name: str = Field(max_length=4)
    children: list["Tree"] = Field([], max_length=2)


Colour = Enum("Colour", {name: name for name in ("red", "green", "blue")})
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]

_FIELDS = {
    "tagged": Pet,
    "tagged_list": Annotated[list[Pet | None], Field(min_length=1, max_length=3)],
    "tree": Tree,
    "uuid": UUID,
    "uuid4": pydantic.UUID4,
    "path": Path,
    "bytes": bytes,
    "base64": pydantic.Base64Bytes,
    "secret": pydantic.SecretStr,
    "set": set[int],
    "set_of_strings": Annotated[set[Annotated[str, Field(pattern="^[a-d]$")]], Field(min_length=3, max_length=4)],
    "set_of_enum": Annotated[frozenset[Colour], Field(min_length=2)],
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "past_int64": Annotated[int, Field(gt=2**63, lt=2**63 + 12)],
    "share": Annotated[float, Field(gt=0, le=1)],
    "date": date,
    "time": time,
    "datetime": datetime,
    "timedelta": timedelta,
    "url": pydantic.AnyUrl,
    "http_url": pydantic.HttpUrl,
    "email": pydantic.EmailStr,
    "ip": pydantic.IPvAnyAddress,
    "ipv6": IPv6Address,
    "network": IPv4Network,
    "tuple": tuple[int, str, Colour],
    "dict": Annotated[dict[str, float], Field(min_length=1, max_length=2)],
    "dict_of_enum": dict[Colour, bool],
    "dict_of_uuid": dict[UUID, None],
    "literal": Literal[1, "a\n", None, True],
    "any": Any,
    "look_around": Annotated[str, Field(pattern=r"^(?!-)[a-c-]{1,5}(?<!-)$")],
    "boundary": Annotated[str, Field(pattern=r"^[a-c ]*\bab\b[a-c ]*$")],
}
_CONFIG = ConfigDict(extra="forbid", regex_engine="python-re")
MODELS = {name: pydantic.create_model(name, __config__=_CONFIG, value=(kind, ...)) for name, kind in _FIELDS.items()}


def pydantic_schemas():
    return {name: model.model_json_schema() for name, model in MODELS.items()}


def pydantic_rejects(values):
    """Those of the (name, JSON text) pairs that it rejects."""
    rejected = []
    for name, text in values:
        try:
            MODELS[name].model_validate_json(text)
        except pydantic.ValidationError:
            rejected.append([name, text])
    return rejected


def zod_schemas():
    return _zod([], "")


def zod_rejects(values):
    return _zod(["check"], json.dumps(values))


def _zod(arguments, given):
    command = ["node", Path(__file__).with_name("zod_schemas.mjs"), *arguments]
    return json.loads(subprocess.run(command, input=given, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout)


LIBRARIES = {"pydantic": (pydantic_schemas, pydantic_rejects), "zod": (zod_schemas, zod_rejects)}
