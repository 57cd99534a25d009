import pytest


@pytest.fixture(autouse=True)
def _no_heat_map(monkeypatch, request):
    """Drawing it takes longer than these runs do."""
    if "heat_map" not in request.node.name:
        monkeypatch.setattr("deadreckon.agents.lifelong.results.heat_map", lambda _: None)
