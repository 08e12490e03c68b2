"""The web page's files, and the headers that keep a browser from loading or running anything else."""

from importlib.resources import files

from aiohttp import web

_FOLDER = files("ragserve.server") / "web"
_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

FILES = {"/": ("index.html", "text/html")} | {
    f"/web/{file.name}": (file.name, _TYPES[suffix])
    for file in _FOLDER.iterdir()
    if (suffix := file.name.rpartition(".")[2]) in _TYPES
}

_HEADERS = {
    # With Trusted Types required and no policy defined, assigning any string as markup throws.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


async def send_file(request: web.Request) -> web.Response:
    name, content_type = FILES[request.path]
    body = (_FOLDER / name).read_bytes()
    return web.Response(body=body, content_type=content_type, charset="utf-8")


async def add_protective_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
