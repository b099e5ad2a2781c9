"""The OpenAPI description of the routes."""

import importlib.metadata
from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from ppl_bandits.service.arms import Name
from ppl_bandits.service.http import bodies

Schema = dict[str, Any]


class Decision(BaseModel):
    """A decision. With a size, it has a list of arms and one of their propensities."""

    id: str | int
    arm: Name | list[Name]
    propensity: float | list[float | None] | None


class Observed(BaseModel):
    """How many rewards have been stored."""

    observed: int


class Health(BaseModel):
    """Whether the posterior can be trusted."""

    ok: bool
    problems: list[str]


class Summary(BaseModel):
    """How an experiment stands."""

    summary: list[dict[str, Name | None]] = Field(description="A row for each arm.")
    health: Health
    should_stop: bool
    paused: Name | None


class Evaluation(BaseModel):
    """A decision as the value of a flag."""

    key: str
    value: Name | bool
    variant: str
    reason: Literal["SPLIT", "STATIC"]
    metadata: dict[str, Name] = Field(description="The decision's id, and any propensity.")


class Error(BaseModel):
    """Why a request was refused."""

    error: str


class EvaluationError(BaseModel):
    """Why an evaluation was refused."""

    key: str
    code: Literal[
        "PARSE_ERROR", "TARGETING_KEY_MISSING", "INVALID_CONTEXT", "FLAG_NOT_FOUND", "GENERAL"
    ] = Field(alias="errorCode")
    details: str = Field(alias="errorDetails")


_REFUSALS = {
    400: "The request is wrong, and has changed nothing.",
    401: "The token is missing or wrong.",
    404: "There is no such experiment.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    429: "Too many requests are waiting. See Retry-After.",
    503: "The store or the agent is unavailable. See Retry-After.",
}
_MODELS: list[type[BaseModel]] = [bodies.Choose, bodies.Observe, bodies.Evaluate]
_MODELS += [Decision, Observed, Summary, Evaluation, Error, EvaluationError]
_REFERENCE = "#/components/schemas/{model}"


def _named(model: type[BaseModel]) -> Schema:
    return {"$ref": _REFERENCE.format(model=model.__name__)}


def _as_json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _responses(answer: type[BaseModel], error: type[BaseModel] = Error) -> Schema:
    responses = {"200": {"description": answer.__doc__, **_as_json(_named(answer))}}
    for status, text in _REFUSALS.items():
        responses[str(status)] = {"description": text, **_as_json(_named(error))}
    return responses


def _operation(id: str, summary: str, responses: Schema, body: Schema | None = None) -> Schema:
    operation = {"operationId": id, "summary": summary, "responses": responses}
    return operation if body is None else operation | {"requestBody": _as_json(body)}


def _paths(names: list[str]) -> Schema:
    name = {"name": "name", "in": "path", "required": True, "schema": {"enum": names}}
    baseline = {"name": "baseline", "in": "query", "schema": {"type": "string"}}
    reward = _named(bodies.Observe)
    rewards = {
        "oneOf": [reward, {"type": "array", "items": reward, "maxItems": bodies.MOST_REWARDS}]
    }
    evaluated = _responses(Evaluation, EvaluationError)
    ready = {"200": {"description": "Ready."}, "503": {"description": "No store can be used."}}
    scraped = {
        "200": {"description": "Prometheus' text format.", "content": {"text/plain": {}}},
        "401": {"description": _REFUSALS[401]},
    }
    choose = _operation("choose", "Make a decision", _responses(Decision), _named(bodies.Choose))
    observe = _operation("observe", "Report one reward or a list", _responses(Observed), rewards)
    summary = _operation("summary", "See how an experiment stands", _responses(Summary))
    evaluate = _operation("evaluate", "Decide by OpenFeature", evaluated, _named(bodies.Evaluate))
    return {
        "/experiments/{name}/choose": {"parameters": [name], "post": choose},
        "/experiments/{name}/observe": {"parameters": [name], "post": observe},
        "/experiments/{name}/summary": {"parameters": [name, baseline], "get": summary},
        "/ofrep/v1/evaluate/flags/{name}": {"parameters": [name], "post": evaluate},
        "/healthz": {"get": _operation("healthz", "Readiness", ready) | {"security": []}},
        "/metrics": {"get": _operation("metrics", "The metrics of all workers", scraped)},
    }


def description(names: list[str]) -> Schema:
    """Return the description of a service that has these experiments."""
    _, schemas = models_json_schema([(x, "validation") for x in _MODELS], ref_template=_REFERENCE)
    return {
        "openapi": "3.1.0",
        "info": {"title": "ppl-bandits", "version": importlib.metadata.version("ppl-bandits")},
        "security": [{"bearer": []}, {"key": []}],
        "paths": _paths(names),
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
            },
        },
    }
