import jax
import pytest

from torch_bridge.runtime import plans


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_warm_up_outlasts_its_test(monkeypatch):
    monkeypatch.setattr(plans, "has_warmed_up", False)


@pytest.fixture
def compiles():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
