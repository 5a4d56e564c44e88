"""Writing an HTML report."""

from pathlib import Path
from typing import Any

import jinja2

from neurocl.storage.atomic import write_bytes


def write_page(path: Path, template: Path, /, **values: Any) -> None:
    """Fill a template that extends `page.html.jinja`. Values are escaped, as IDs and labels are the user's text."""
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    write_bytes(path, pages.get_template(template.name).render(values).encode(errors="backslashreplace"))
