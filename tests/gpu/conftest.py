import pytest


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    """So short that every sequence holds several ends."""
    path = tmp_path_factory.mktemp("documents") / "short.jsonl"
    path.write_text("".join(f'{{"text": "{"ab" * (n % 4)}{n * n}"}}\n' for n in range(2000)))
    return path
