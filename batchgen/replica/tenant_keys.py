"""Keeps a service's client from naming what another team has left in the engine.

An engine looks some things up by a key that the request gives. `cache_salt` covers none of them.
"""

import hashlib
from typing import Any

from batchgen.jsontext import JsonObject
from batchgen.records import InvalidRecord
from batchgen.spec.job import Job, Tenant

# These group or label requests, which they do as well when they are salted.
_SALTED = {"prompt_cache_key", "session_id", "request_id", "extra_key", "rid"}
# These point at work that the engine can do again from the request itself.
_DROPPED = {"cache_salt", "kv_transfer_params", "ec_transfer_params", "id_slot", "bootstrap_room"}
# These stand for a part of the prompt, so the answer would be wrong without them.
_REFUSED = {
    "previous_response_id",
    "conversation",
    "cached_content",
    "session_params",
    "mm_payload",
}
_PROMPTS = {"messages", "input"}
_LISTS_OF_PARTS = {"content", "output"}


def body_to_send(body: JsonObject, job: Job) -> JsonObject:
    """Returns a copy with what is never stored: the job's credentials, and its team's salt."""
    if job.tenant:
        body = for_tenant(body, job.tenant, job.request.params)
    return body | job.request.credentials


def for_tenant(body: JsonObject, tenant: Tenant, defaults: JsonObject) -> JsonObject:
    """Returns the body as the engine may see it. `defaults` are the operator's own parameters."""
    sent: JsonObject = {}
    for name, value in body.items():
        if value is None or defaults.get(name) == value:
            sent[name] = value
        elif name in _REFUSED:
            raise _refusal(name)
        elif name in _SALTED:
            sent[name] = _salted(value, tenant)
        elif name in _PROMPTS:
            sent[name] = _without_media_keys(value)
        elif name not in _DROPPED:
            sent[name] = value
    if tenant.cache_salt:
        sent["cache_salt"] = tenant.cache_salt
    return sent


def _salted(key: object, tenant: Tenant) -> str:
    return hashlib.sha256(f"{tenant.cache_salt}/{tenant.team}/{key}".encode()).hexdigest()


def _without_media_keys(value: Any) -> Any:
    """With no `uuid`, vLLM knows an image or a recording by its content."""
    if isinstance(value, list):
        return [_without_media_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "item_reference":
        raise _refusal("item_reference")
    return {
        name: _without_media_keys(item) if name in _LISTS_OF_PARTS else item
        for name, item in value.items()
        if name != "uuid"
    }


def _refusal(name: str) -> InvalidRecord:
    return InvalidRecord(
        f"`{name}` refers to something that the engine has stored. Send the whole prompt instead."
    )
