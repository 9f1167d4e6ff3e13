import pytest

from tests.soak.gauges import trends


def test_a_gauge_that_fills_and_saws_is_flat_and_one_that_creeps_grows():
    samples = [
        {"disk cache": min(tick, 250) / 8 - tick % 45 / 4, "gateway memory": 80 + tick / 50}
        for tick in range(900)
    ]
    assert [trend.name for trend in trends(samples) if trend.grows] == ["gateway memory"]


@pytest.mark.slow
def test_a_short_soak_makes_every_visit_without_a_fault(tmp_path):
    from tests.soak.soak import Soak, appliance
    from tests.soak.visits import VISITS

    wanted = {visit.__name__ for visit in VISITS} | {"workers killed"}
    with appliance(tmp_path) as service:
        soak = Soak(service, seed=1, pause=0.2)
        soak.run(until=lambda: soak.faults or (wanted <= soak.counts.keys() and soak.swaps))
    assert not soak.faults
