"""Files that follow from the code. `make schemas` writes them, and a test keeps them current."""

import json

from batchgen.results.summary import Summary
from batchgen.spec.job import Job, Section
from batchgen.spec.loading import sections
from batchgen.state.tables import RESULT_SCHEMA
from tests.support.jobs import ROOT

DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
TEXT = {"type": "string"}
TABLE_MARK = "<!-- The tables below are written by `make schemas`. -->\n"


def job_schema():
    """Pydantic's, with the short forms and the variables that are expanded before it sees them."""
    schema = Job.model_json_schema()
    types = {name: part["properties"] for name, part in schema["$defs"].items()}

    def allow(properties, key, *others):
        about = {
            k: properties[key].pop(k) for k in ("description", "default") if k in properties[key]
        }
        properties[key] = about | {"anyOf": [properties[key], *others]}

    for name, properties in types.items():
        for key, kind in list(properties.items()):
            kinds = {option.get("type") for option in kind.get("anyOf", [kind])}
            if name != "RequestSpec" and (
                kinds & {"integer", "number", "boolean"} or "enum" in kind
            ):
                allow(properties, key, {"type": "string", "pattern": r"\$\{"})
    allow(schema["properties"], "input", TEXT, {"type": "array", "items": TEXT})
    for key in ("model", "cascade", "output"):
        allow(schema["properties"], key, TEXT)
    for key in ("path", "keep", "media_paths"):
        allow(types["InputSpec"], key, TEXT)
    allow(types["RequestSpec"], "json_schema", TEXT)
    allow(types["EngineSpec"], "replicas", {"type": "integer", "minimum": 1}, TEXT)
    return DIALECT | schema


def default_of(field):
    if field.is_required():
        return "required"
    is_empty = field.default in (None, {}, []) or isinstance(field.default, Section)
    if is_empty or "Default:" in field.description:
        return ""
    return f"`{json.dumps(field.default)}`"


def reference_page():
    lines = [(ROOT / "docs/job-file.md").read_text().partition(TABLE_MARK)[0] + TABLE_MARK]
    for path, section in sections().items():
        if path[:2] == ("cascade", "engine"):  # it has the keys of `engine`
            continue
        lines += [
            f"## {'.'.join(path) or 'Top level'}\n",
            "| Key | Default | Meaning |",
            "|---|---|---|",
        ]
        for key, field in section.model_fields.items():
            if field.description:
                lines.append(f"| `{key}` | {default_of(field)} | {field.description} |")
        lines.append("")
    return "\n".join(lines)


def generated_files():
    documents = {
        "job.json": job_schema(),
        "summary.json": DIALECT | Summary.model_json_schema(mode="serialization"),
        "results.json": [{"name": field.name, "type": str(field.type)} for field in RESULT_SCHEMA],
    }
    files = {
        f"schemas/{name}": json.dumps(value, indent=2) + "\n" for name, value in documents.items()
    }
    return files | {"docs/job-file.md": reference_page()}


if __name__ == "__main__":
    for name, text in generated_files().items():
        (ROOT / name).write_text(text)
