"""An S3 server on loopback, behind a gate that can refuse or hold its requests."""

import logging
import threading
import uuid
from contextlib import contextmanager

import pytest

SECRET = "a-secret-that-no-file-may-hold"


class Gate:
    def __init__(self, application):
        self.application, self.writes = application, []
        self.refuses = self.holds = lambda method, path: False
        self.holding, self.released = threading.Event(), threading.Event()

    def __call__(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        held = self.holds(*request)
        if held:
            self.holding.set()
            self.released.wait(120)
        if self.refuses(*request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [f"<Error><Code>AccessDenied</Code><Message>not with {SECRET}</Message></Error>".encode()]
        if request[0] == "PUT":
            self.writes.append(request[1])
        return self.application(environ, start_response)


class Server:
    def __init__(self):
        moto = pytest.importorskip("moto.server")
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._application = moto.create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, Gate(self._application), threaded=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.port}",
            "AWS_ACCESS_KEY_ID": "an-access-key",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    @contextmanager
    def serving(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        try:
            yield self
        finally:
            self._server.shutdown()

    def new_bucket(self):
        """Its URL, and an open gate."""
        name = uuid.uuid4().hex
        assert self._application.test_client().put(f"/{name}").status_code == 200
        self._server.app = Gate(self._application)
        return f"s3://{name}/run", self._server.app
