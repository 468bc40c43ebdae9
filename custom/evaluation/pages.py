"""Write self-contained HTML pages, in which the user's text stays text."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from custom.files import replacing


def write_page(path: Path, template: str | Path, **values: Any) -> None:
    """The page is written as it is made, so memory does not grow with it. `template`: a report's name, or a path."""
    template = Path(__file__).with_name("templates") / template
    templates = Environment(loader=FileSystemLoader(template.parent), autoescape=True, keep_trailing_newline=True)
    templates.trim_blocks = templates.lstrip_blocks = True
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    with replacing(path) as stream:
        for part in templates.get_template(template.name).generate(**values):
            stream.write(part.encode(errors="backslashreplace"))
