"""The console's static files, and the policy under which a browser may load only them."""

import re
from base64 import b64encode
from hashlib import sha256
from pathlib import Path

_PAGE_DIRECTORY = Path(__file__).with_name("page")
STATIC_FILES = {
    "/": _PAGE_DIRECTORY / "index.html",
    "/static/style.css": Path(__file__).parents[1] / "reporting" / "templates" / "style.css",
} | {
    f"/static/{file.relative_to(_PAGE_DIRECTORY).as_posix()}": file
    for file in _PAGE_DIRECTORY.rglob("*")
    if file.suffix in (".css", ".js", ".mjs")
}
"""By URL path. They contain no data, so they need no key."""

# An import map must be inline, so the policy names it by its hash.
(_IMPORT_MAP,) = re.findall(r'(?s)<script type="importmap">(.*?)</script>', STATIC_FILES["/"].read_text("utf-8"))
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src 'self' 'sha256-{b64encode(sha256(_IMPORT_MAP.encode()).digest()).decode()}'; "
    "style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
