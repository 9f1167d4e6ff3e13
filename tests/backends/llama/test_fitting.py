from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.backends.llama.fitting import Capacity, Demand, grant_for
from appliance.protocol.errors import Problem

GB = 10**9
CHAT = Demand("chat", fixed=5 * GB, per_token=2**17, context=32768)
EMBEDDER = Demand("embedder", fixed=GB // 2, per_token=2**16, context=2048, embeds=True)


def loaded(demand, capacity, *tenants):
    return SimpleNamespace(demand=demand, size=grant_for(demand, capacity, tenants).size)


def test_with_room_a_model_gets_its_context_and_memory_to_park_conversations():
    grant = grant_for(CHAT, Capacity(64 * GB), [])
    assert (grant.context, grant.memory) == (32768, CHAT.fixed + 4 * 2**17 * 32768)


@pytest.mark.parametrize("gigabytes", [7, 8, 10, 12, 16])
@pytest.mark.parametrize("order", [(CHAT, EMBEDDER), (EMBEDDER, CHAT)])
def test_a_chat_model_and_an_embedder_fit_together(gigabytes, order):
    capacity = Capacity(gigabytes * GB)
    assert grant_for(order[1], capacity, [loaded(order[0], capacity)]).shortfall == 0


def test_a_second_chat_model_takes_the_room_instead_of_a_small_context():
    capacity, second = Capacity(12 * GB), replace(CHAT, model="second")
    grant = grant_for(second, capacity, [loaded(CHAT, capacity)])
    assert (grant.context, grant.shortfall > 0) == (32768, True)


def test_a_pinned_model_takes_little_to_park_in_as_it_never_gives_it_back():
    pinned = loaded(replace(CHAT, pinned=True), Capacity(64 * GB))
    assert CHAT.size(32768) < pinned.size < CHAT.size(32768) + GB


def test_a_refusal_gives_the_numbers_and_names_the_pinned_models():
    pinned = SimpleNamespace(demand=replace(CHAT, model="fixture", pinned=True), size=6 * GB)
    with pytest.raises(
        Problem, match=r"5\.07 GB.* 512 tokens.* 8\.00 GB.* 6\.00 GB.*unload fixture"
    ):
        grant_for(CHAT, Capacity(8 * GB), [pinned])


def test_a_context_that_the_owner_chose_is_never_made_smaller():
    assert grant_for(CHAT, Capacity(8 * GB), []).context < 32768
    with pytest.raises(Problem, match=r"32768 tokens.*lower its `context`"):
        grant_for(replace(CHAT, exact=True), Capacity(8 * GB), [])


def test_a_gpu_lets_in_what_main_memory_could_not_hold_and_is_cleared_for_the_next():
    capacity = Capacity(main=4 * GB, gpu=12 * GB)
    grant = grant_for(replace(CHAT, model="second"), capacity, [loaded(CHAT, capacity)])
    assert (grant.context, grant.shortfall > 0, grant.memory <= 4 * GB) == (32768, True, True)


@given(
    st.lists(
        st.builds(
            Demand,
            model=st.just("m"),
            fixed=st.integers(1, 8 * GB),
            per_token=st.integers(0, 2**19),
            context=st.integers(64, 32768),
        )
        | st.sampled_from([EMBEDDER, replace(CHAT, pinned=True), replace(CHAT, exact=True)]),
        max_size=6,
    ),
    st.integers(0, 32 * GB),
)
def test_grants_never_add_up_to_more_than_there_is(demands, main):
    tenants = []
    for demand in demands:
        with suppress(Problem):
            grant = grant_for(demand, Capacity(main), tenants)
            assert demand.least_context <= grant.context <= demand.context
            assert grant.memory >= demand.size(grant.context)
            assert grant.shortfall <= sum(t.size for t in tenants if not t.demand.pinned)
            if not grant.shortfall:
                tenants.append(SimpleNamespace(demand=demand, size=grant.size))
    assert sum(tenant.size for tenant in tenants) <= main
