"""Print docs/api-reference.md from the OpenAPI description on standard input."""

import json
import sys
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

INTRO = """# API reference

Every route and body. [HTTP API](api.md) says how to use them, and [Running the API](serving.md#keys) which key
each needs. An error is `{"detail": "the cause"}`.
`curl -s localhost:8000/openapi.json | python scripts/api_reference.py` prints this page."""
BOUNDS = {"minimum": "from {:,g}", "maximum": "up to {:,g}", "maxItems": "up to {:,} entries"}


def kind(schema: Schema) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if choices := schema.get("anyOf"):
        return " or ".join(dict.fromkeys(kind(each) for each in choices if each.get("type") != "null"))
    if values := schema.get("enum"):
        return ", ".join(f"`{value}`" for value in values)
    name = schema.get("format") or schema.get("type", "any")
    name = " or ".join(each for each in name if each != "null") if isinstance(name, list) else name
    if (inner := schema.get("items") or schema.get("additionalProperties")) and isinstance(inner, dict):
        name = f"{name} of {kind(inner)}"
    return " ".join([name, *(text.format(schema[key]) for key, text in BOUNDS.items() if key in schema)])


def table(schema: Schema) -> str:
    rows = ["| Field | Type | Default | Meaning |", "|---|---|---|---|"]
    for name, field in schema["properties"].items():
        default = "" if field.get("default") in (None, [], {}) else f"`{json.dumps(field['default'])}`"
        default = "required" if name in schema.get("required", ()) else default
        rows.append(f"| `{name}` | {kind(field)} | {default} | {one_line(field)} |")
    return "\n".join(rows)


def one_line(schema: Schema) -> str:
    return " ".join(schema.get("description", "").split())


def json_of(message: Schema) -> Schema:
    return dict(message.get("content", {}).get("application/json", {}).get("schema", {}))


def route(method: str, path: str, operation: Schema) -> Iterator[str]:
    body = json_of(operation.get("requestBody", {}))
    answer = json_of(next(each for status, each in operation["responses"].items() if status.startswith("2")))
    takes = f"Takes {kind(body)}." if "$ref" in body else ""
    gives = f"Returns {kind(answer)}." if "$ref" in answer.get("items", answer) else ""
    yield f"### `{method.upper()} {path}`"
    yield " ".join(filter(None, [one_line(operation), takes, gives]))
    if parameters := operation.get("parameters"):
        fields = {each["name"]: each["schema"] | each for each in parameters}
        yield table({"properties": fields, "required": [name for name, each in fields.items() if each["required"]]})
    if (record := body.get("anyOf", [body])[0]).get("properties"):
        yield table(record)


def sections(description: Schema) -> Iterator[str]:
    yield from (INTRO, "## Routes")
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            yield from route(method, path, operation)
    yield "## Bodies"
    for name, schema in description["components"]["schemas"].items():
        yield from (f"### {name}", one_line(schema), table(schema) if "properties" in schema else kind(schema))


if __name__ == "__main__":
    print(*filter(None, sections(json.load(sys.stdin))), sep="\n\n")
