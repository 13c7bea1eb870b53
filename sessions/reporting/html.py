"""Renders self-contained HTML pages."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader

_ENVIRONMENT = Environment(
    loader=PackageLoader("labrig.sessions.reporting"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def render_template(name: str, **variables: Any) -> str:
    return _ENVIRONMENT.get_template(name).render(**variables)


def encode_data_url(data: bytes, image_type: str) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(data).decode()}"
