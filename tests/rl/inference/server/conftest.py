import pytest

from support.serving import ScriptedBackend, listening


@pytest.fixture(scope="session")
def scripted_server():
    with listening(ScriptedBackend(), max_request_bytes=1 << 20) as server:
        yield server


@pytest.fixture
def server(scripted_server):
    scripted_server.backend.reset()
    return scripted_server
