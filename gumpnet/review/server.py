"""The review server. It binds to loopback, requires a random token, and serves only the page and its cases."""

import secrets
from pathlib import Path
from typing import Any

import flask
from waitress.server import create_server

from gumpnet.errors import GumpError
from gumpnet.paths import DataDirectories
from gumpnet.review.case_routes import create_case_routes
from gumpnet.review.jobs import JobRunner
from gumpnet.review.routes import create_worklist_routes
from gumpnet.review.worklist import Worklist

LOOPBACK = "127.0.0.1"
_STATIC_DIRECTORY = Path(__file__).parent / "static"
_MIME_TYPE_BY_SUFFIX = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_MAX_REQUEST_BYTES = 1 << 20
_OUTDATED_URL_MESSAGE = (
    "This is not the URL of the running gump review, which creates a new one at each start. Open the URL that the "
    "terminal shows. Your earlier edits are kept."
)


def _install_request_guards(app: flask.Flask, token: str) -> None:
    # Any port is accepted, because a tunnel may change it. Other host names could belong to a foreign site.
    app.config.update(TRUSTED_HOSTS=[LOOPBACK, "localhost"], MAX_CONTENT_LENGTH=_MAX_REQUEST_BYTES)

    @app.before_request
    def check_token_and_origin() -> flask.Response | None:
        request = flask.request
        has_token = secrets.compare_digest(request.path[1:].partition("/")[0].encode(), token.encode())
        may_lack_origin = request.method in ("GET", "HEAD") and request.origin is None
        if has_token and (may_lack_origin or request.origin == f"http://{request.host}"):
            return None
        return flask.Response(_OUTDATED_URL_MESSAGE, 403, mimetype="text/plain")

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(GumpError)
    @app.errorhandler(OSError)
    def handle_error(error: Exception) -> flask.Response:
        return flask.Response(str(error).encode(errors="backslashreplace"), 409, mimetype="text/plain")


def create_app(worklist: Worklist, jobs: JobRunner, directories: DataDirectories, token: str) -> flask.Flask:
    """Create the application that serves `worklist` under the URL prefix `token`."""
    app, page = flask.Flask(__name__, static_folder=None), flask.Blueprint("page", __name__)
    _install_request_guards(app, token)
    files = {file.name: file for file in _STATIC_DIRECTORY.iterdir() if file.suffix in _MIME_TYPE_BY_SUFFIX}

    @page.get("/", defaults={"name": "index.html"})
    @page.get("/<name>")
    def get_static_file(name: str) -> flask.Response:
        if name not in files:
            flask.abort(404)
        return flask.Response(files[name].read_bytes(), mimetype=_MIME_TYPE_BY_SUFFIX[files[name].suffix])

    for routes in (page, create_worklist_routes(worklist, jobs, directories), create_case_routes(worklist)):
        app.register_blueprint(routes, url_prefix=f"/{token}{routes.url_prefix or ''}")
    return app


def bind_server(worklist: Worklist, jobs: JobRunner, directories: DataDirectories, port: int = 0) -> tuple[Any, str]:
    """Return a server that is ready to `run`, and the page's URL. A `port` of 0 selects a free port."""
    token = secrets.token_urlsafe(24)
    try:
        app = create_app(worklist, jobs, directories, token)
        server: Any = create_server(app, host=LOOPBACK, port=port, threads=16)
    except OSError as error:
        raise GumpError(f"Port {port} cannot be used ({error.strerror}). Choose another, or omit --port.") from None
    return server, f"http://{LOOPBACK}:{server.effective_port}/{token}/"
