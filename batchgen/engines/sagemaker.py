"""Talks to a SageMaker endpoint whose container takes OpenAI bodies."""

from contextlib import AsyncExitStack

import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore import exceptions as boto

from batchgen import jsontext
from batchgen.engines.base import Engine, EngineDied, Misconfigured, SlowDown, TryAgain
from batchgen.engines.constraint_support import ConstraintSupport
from batchgen.engines.replies import read_reply
from batchgen.engines.room import UnknownRoom
from batchgen.errors import UsageError, describe
from batchgen.jsontext import JsonObject
from batchgen.records import ErrorCode, InvalidRecord, Request
from batchgen.requests.completion import UNKNOWN_ROOM, is_open_ended
from batchgen.requests.kinds import KINDS
from batchgen.spec.job import Job
from batchgen.storage import aws_keys

_MAX_BODY_BYTES = 6 << 20
_SOCKET_TIMEOUT_S = 70  # SageMaker gives the container 60 s


class SageMakerEngine(Engine):
    async def start(self) -> None:
        spec = self.config.engine
        self._exits = AsyncExitStack()
        self._constraints = ConstraintSupport(self._send_as_is)
        options = AioConfig(
            read_timeout=spec.request_timeout_s or _SOCKET_TIMEOUT_S,
            max_pool_connections=self.capacity() + 1,
            retries={"total_max_attempts": 1},
        )
        try:
            client = get_session().create_client("sagemaker-runtime", spec.region, config=options)
            self._client = await self._exits.enter_async_context(client)
        except boto.NoRegionError:
            raise UsageError("SageMaker needs a region. Set engine.region.") from None

    async def send(self, request: Request) -> JsonObject:
        return await self._constraints.send(request)

    def summary_warnings(self, job: Job) -> list[str]:
        return self._constraints.warnings_for(job)

    async def _send_as_is(self, request: Request) -> JsonObject:
        if is_open_ended(request):
            raise UnknownRoom(UNKNOWN_ROOM)
        data = jsontext.encode(KINDS[request.kind].as_sent(request.body))
        if len(data) > _MAX_BODY_BYTES:
            raise InvalidRecord("The request is over SageMaker's 6 MiB.", ErrorCode.CONTEXT_LENGTH)
        try:
            reply = await self._client.invoke_endpoint(
                EndpointName=self.config.engine.endpoint_name,
                ContentType="application/json",
                Body=data,
            )
            return read_reply(200, await reply["Body"].read(), sent=data)
        except boto.ClientError as error:
            return _read_error(error.response, data)
        except boto.NoCredentialsError:
            raise Misconfigured("No AWS credentials were found for SageMaker.") from None
        except (boto.ReadTimeoutError, TimeoutError):
            raise TryAgain("SageMaker did not reply in time.", code=ErrorCode.TIMEOUT) from None
        except (boto.BotoCoreError, aiohttp.ClientError) as error:
            raise TryAgain(f"No whole reply from SageMaker: {describe(error)}") from None

    async def stop(self) -> None:
        await self._exits.aclose()


def _read_error(response: JsonObject, sent: bytes) -> JsonObject:
    """Raises the error that SageMaker's stands for, unless it wraps a container's good answer."""
    code = response["Error"].get("Code", "")
    status = response["ResponseMetadata"]["HTTPStatusCode"]
    detail = response["Error"].get("Message") or response.get("Message", "")
    message = f"{code}: {detail}"
    if code == "ModelError":
        container_status = response.get("OriginalStatusCode")
        if not container_status:  # the container did not reply
            raise TryAgain(message, code=ErrorCode.TIMEOUT)
        container_reply = response.get("OriginalMessage") or message
        return read_reply(container_status, container_reply.encode(), sent=sent)
    if code in ("ModelNotReadyException", "ThrottlingException") or status == 429:
        raise SlowDown(message)
    if status >= 500 or status < 400:
        raise TryAgain(message)
    if code in aws_keys.EXPIRED and aws_keys.drop_session_keys():
        raise EngineDied(message)  # a new client looks the keys up again
    raise Misconfigured(
        f"{message}\nCheck engine.endpoint_name, engine.region and the credentials."
    )
