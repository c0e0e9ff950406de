"""A real MinIO on loopback."""

import base64
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

from botocore.session import Session

from tests.support.jobs import ROOT, free_port, is_listening, wait_for

PROGRAM = shutil.which("minio", path=f"{ROOT}/.tools/minio/bin:{os.environ['PATH']}")


@contextmanager
def running_minio(folder):
    """Yields its storage_options."""
    port, key, secret = free_port(), "test-user", "hush-hush-1"
    settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_BROWSER": "off"}
    settings["MINIO_KMS_SECRET_KEY"] = f"test:{base64.b64encode(os.urandom(32)).decode()}"
    with subprocess.Popen(
        [PROGRAM, "server", folder, "--address", f"127.0.0.1:{port}"],
        env=os.environ | settings,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            wait_for(lambda: is_listening(port))
            yield {"endpoint_url": f"http://127.0.0.1:{port}", "key": key, "secret": secret}
        finally:
            process.kill()


def session_keys(options, policy):
    """Returns MinIO's temporary keys for a user that may do only what the policy allows."""
    sts = Session().create_client(
        "sts",
        "us-east-1",
        endpoint_url=options["endpoint_url"],
        aws_access_key_id=options["key"],
        aws_secret_access_key=options["secret"],
    )
    role = {"RoleArn": "arn:aws:iam::000000000000:role/any", "RoleSessionName": "test"}
    keys = sts.assume_role(**role, Policy=json.dumps(policy))["Credentials"]
    return {
        "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
        "AWS_SESSION_TOKEN": keys["SessionToken"],
    }
