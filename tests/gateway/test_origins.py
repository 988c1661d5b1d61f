import pytest

from nereid.errors import StartupError
from nereid.gateway.origins import parse_origins

BOTH = ["https://a.example", "http://localhost:3000"]


@pytest.mark.parametrize(
    ("text", "origins"),
    [
        (None, []),
        ("https://A.example/", BOTH[:1]),
        ("https://a.example, http://localhost:3000", BOTH),
        ('["https://a.example", "http://localhost:3000"]', BOTH),
        ('["*"]', ["*"]),
    ],
)
def test_each_way_to_write_origins(text, origins):
    assert parse_origins(text) == origins


@pytest.mark.parametrize(
    "text", ["a.example", "https://a.example/app", "https://*.a.b", "[1]", "["]
)
def test_what_is_no_origin_is_refused(text):
    with pytest.raises(StartupError, match=r"^allowed_origins: "):
        parse_origins(text)
