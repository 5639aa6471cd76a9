"""GET /, the playground, and the files that it loads. They are the folder `static`, served as they are."""

from pathlib import Path

import fastapi

router = fastapi.APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; media-src blob:; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}

# These paths need no key, because a browser must load the page before the page can ask for one.
PATHS = frozenset({"/", *(f"/playground/{name}" for name in _FILES)})


@router.get("/")
def page() -> fastapi.Response:
    return page_file("index.html")


@router.get("/playground/{name}")
def page_file(name: str) -> fastapi.Response:
    if name not in _FILES:
        raise fastapi.HTTPException(404)
    path = _FILES[name]
    return fastapi.Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
