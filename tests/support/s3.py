"""moto's S3 server on loopback, behind a layer that counts what it serves and can be told to fail."""

import logging
import socket
import threading
from contextlib import contextmanager

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SECRET = "test-secret-access-key"


class S3:
    def __init__(self):
        self.moto, self.lock = DomainDispatcherApplication(create_backend_app), threading.Lock()
        self.requests, self.bytes_served, self.fault = [], 0, lambda method, url: None

    def __call__(self, environ, start_response):
        method, url = environ["REQUEST_METHOD"], f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        self.requests.append((method, url))
        fault = self.fault(method, url)
        if isinstance(fault, int):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{fault} Fault", [("Content-Type", "application/xml")])
            code = "AccessDenied" if fault == 403 else "InternalError"
            yield f"<Error><Code>{code}</Code><Message>Fault</Message></Error>".encode()
            return
        with self.lock:  # moto is not thread-safe
            body = b"".join(self.moto(environ, start_response))
            self.bytes_served += len(body)
        yield body[: len(body) // 2] if fault == "cut" else body
        if fault == "cut":
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)

    def upload(self, folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.client.put_object(
                Bucket=self.bucket, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes()
            )
        return self.url(prefix)

    def url(self, prefix):
        return f"s3://{self.bucket}/{prefix}"

    def snapshot(self, prefix):
        keys = [
            entry["Key"]
            for entry in self.client.list_objects_v2(Bucket=self.bucket, Prefix=f"{prefix}/").get("Contents", [])
        ]
        return {
            key.removeprefix(f"{prefix}/"): self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            for key in keys
        }

    def open_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])


@contextmanager
def local_s3():
    """The server, whose `environment` points AWS clients at it and at nothing else."""
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    s3 = S3()
    server = make_server("127.0.0.1", 0, s3, threaded=True)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    s3.environment = {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": SECRET}
    s3.environment |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "3"}
    s3.client = boto3.client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="test", aws_secret_access_key=SECRET
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield s3
    finally:
        server.shutdown()
