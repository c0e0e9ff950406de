"""Reads what clients send beside a file, and to create a batch."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, StrictStr, ValidationError, field_validator

from batchgen.service.documents import Refusal
from batchgen.service.validation import ENDPOINTS

Body = TypeVar("Body", bound=BaseModel)
_MetadataKey = Annotated[StrictStr, Field(max_length=64)]
_MetadataValue = Annotated[StrictStr, Field(max_length=512)]
_MAX_EXPIRY_S = 10 * 365 * 24 * 3600


class Expiry(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=_MAX_EXPIRY_S)


class NewFile(BaseModel):
    purpose: Literal["batch"]
    expires_after: Expiry | None = None


class NewBatch(BaseModel):
    input_file_id: StrictStr = Field(max_length=512)
    endpoint: StrictStr
    completion_window: Literal["24h"]
    metadata: Annotated[dict[_MetadataKey, _MetadataValue], Field(max_length=16)] | None = None
    output_expires_after: Expiry | None = None
    idempotency_key: StrictStr | None = Field(default=None, exclude=True)

    @field_validator("endpoint")
    @classmethod
    def _is_served(cls, value: str) -> str:
        if value not in ENDPOINTS:
            raise ValueError(f"must be one of {', '.join(ENDPOINTS)}")
        return value


def read_body(kind: type[Body], values: Any) -> Body:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        cause = first["msg"].removeprefix("Value error, ")
        raise Refusal(400, f"{param or 'The body'}: {cause}.", param) from None


def with_nested_expiry(fields: dict[str, str]) -> dict[str, Any]:
    """A form spells an object's keys as `expires_after[seconds]`, or with a dot."""
    expiry = {}
    for key in Expiry.model_fields:
        for name in (f"expires_after[{key}]", f"expires_after.{key}"):
            if name in fields:
                expiry[key] = fields[name]
    if not expiry:
        return fields
    return {**fields, "expires_after": expiry}
