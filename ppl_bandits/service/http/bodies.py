"""The bodies of requests, and their limits. The agent checks what is inside a context or reward."""

import datetime as dt
from typing import Annotated, Any, TypeVar

import pydantic_core
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationError,
)

from ppl_bandits.service.http.refusals import Refusal

MOST_BYTES = 2**20
MOST_NESTING = 16
MOST_REWARDS = 10_000
LONGEST_ID = 1000

_B = TypeVar("_B")


def _checked_id(id: object) -> str | int:
    if isinstance(id, float) and id.is_integer() and abs(id) < 2**53:
        return int(id)  # some languages have no other kind of number
    if (type(id) is int and abs(id) < 2**63) or (type(id) is str and 0 < len(id) <= LONGEST_ID):
        return id
    message = f"must be text of 1 to {LONGEST_ID:,} characters, or a 64-bit integer"
    raise pydantic_core.PydanticCustomError("id", message)


Id = Annotated[str | int, PlainValidator(_checked_id, json_schema_input_type=str | int)]


class Choose(BaseModel):
    """A request for a decision."""

    model_config = ConfigDict(extra="forbid")

    context: Any = Field(None, description="An object of columns, a list or a number.")
    eligible: Annotated[list[Any], Field(min_length=1)] | None = Field(
        None, description="The names of the arms that may be chosen; by default all."
    )
    id: Id | None = Field(None, description="Your own id, such as a sticky visitor's.")
    size: Annotated[StrictInt, Field(ge=1)] | None = Field(
        None, description="Makes it a slate of so many arms."
    )


class Observe(BaseModel):
    """The reward of a decision."""

    model_config = ConfigDict(extra="forbid")

    id: Id = Field(description="That of the decision, as text or as a number, as it came.")
    reward: Any = Field(description="A number, an object of several, or a list for a slate.")
    time: dt.datetime | None = Field(
        None, description="When it happened: ISO 8601, or seconds or milliseconds since 1970."
    )
    add: StrictBool = Field(False, description="Whether to add it to the decision's reward so far.")
    event: Id | None = Field(None, description="Names this report, so that it counts once.")


class Evaluate(BaseModel):
    """OpenFeature's request for a flag's value."""

    context: dict[str, Any] | None = Field(None, description="targetingKey, and any attributes.")


class Visitor(BaseModel):
    """The part of its context that a sticky experiment needs."""

    key: Id = Field(alias="targetingKey")


CHOOSE = TypeAdapter(Choose)
OBSERVE = TypeAdapter(Observe)
OBSERVE_MANY: TypeAdapter[list[Observe]] = TypeAdapter(
    Annotated[list[Observe], Field(max_length=MOST_REWARDS, fail_fast=True)]
)
EVALUATE = TypeAdapter(Evaluate)
VISITOR = TypeAdapter(Visitor)


def parsed(body: bytes) -> object:
    """Return the JSON of a body, whatever type it claims to have. An empty one is `{}`."""
    try:
        content = pydantic_core.from_json(body or b"{}", allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.", "PARSE_ERROR") from None
    if body.count(b"[") + body.count(b"{") > MOST_NESTING and _is_too_deep(content):
        message = f"The body is nested over {MOST_NESTING} deep. Flatten it."
        raise Refusal(400, message, "PARSE_ERROR")
    return content


def _is_too_deep(content: object) -> bool:
    level: list[Any] = [content] if isinstance(content, dict | list) else []
    for _ in range(MOST_NESTING):
        members = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for own in members for x in own if isinstance(x, dict | list)]
    return bool(level)


def checked(kind: TypeAdapter[_B], content: object, code: str = "GENERAL") -> _B:
    """Return a body of this kind, or refuse it for its first fault."""
    try:
        return kind.validate_python(content)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
    where = ".".join(map(str, fault["loc"])) or "The body"
    said = "must be a JSON object" if fault["type"] == "model_type" else fault["msg"]
    raise Refusal(400, f"{where}: {said}. See /openapi.json.", code)
