"""The books of a pool, its claims and its reservations, with no engine and no scheduler."""

import threading
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightrope.runtime.backends.base import Backend, Model
from tightrope.runtime.memory.claim import Claim, Shortage
from tightrope.runtime.memory.floor import Floor
from tightrope.runtime.memory.lock import PoolLock
from tightrope.runtime.memory.pool import Pool, PoolLimits
from tightrope.runtime.memory.reservation import Reservation
from tightrope.runtime.memory.weights import Weights
from tightrope.runtime.memory.work_block import WorkBlock
from tightrope.runtime.planning.eviction import Cycle

MiB = 1 << 20


class Session(Model):
    is_loaded = False

    def load(self):
        self.is_loaded = True

    def unload(self):
        self.is_loaded = False

    def run(self, inputs, caller):
        raise NotImplementedError


class Engine(Backend):
    inspect = prepare = identity = start = open = None
    refuses_above = float("inf")

    def resize_work(self, nbytes):
        if nbytes > self.refuses_above:
            raise MemoryError


class LendingEngine(Engine):
    resizes = 0

    def resize_work(self, nbytes):
        self.resizes += 1

    def lend_work(self, nbytes):
        return True


def pool_of(capacity, **limits):
    pool = Pool("toy", PoolLock())
    pool.set_limits(PoolLimits(capacity, **limits))
    return pool


def weights_of(nbytes):
    return Weights(Session(), nbytes, lambda: None, is_mapped=True)


def claim_on(pool, limit, staying=(), cycle=()):
    with pool.lock.mutex:
        return Claim(pool, limit, frozenset(staying), Cycle(cycle))


def use(claim, weights):
    claim.pin(weights)
    claim.unpin(weights)


def test_values_evict_the_idle_weights_that_are_needed_last():
    pool, (first, second, third) = pool_of(100), [weights_of(30) for _ in range(3)]
    claim = claim_on(pool, 100, cycle=[first, second, third])
    for weights in (first, second, third):
        use(claim, weights)
    claim.move_to(1)
    claim.reserve(20)
    assert [weights.model.is_loaded for weights in (first, second, third)] == [False, True, True]
    assert (pool.used, pool.peak) == (80, 90)


def test_pinned_weights_are_never_evicted():
    pool, weights = pool_of(100), weights_of(60)
    claim = claim_on(pool, 100)
    claim.pin(weights)
    with pytest.raises(Shortage) as shortage:
        claim.reserve(50)
    assert (shortage.value.needed, shortage.value.missing, shortage.value.is_alone) == (110, 10, True)
    assert weights.model.is_loaded


def test_weights_that_stay_count_once_for_all_claims():
    pool, weights = pool_of(100), weights_of(60)
    for _ in range(2):
        claim_on(pool, 15, staying=[weights])
    assert pool.room() == 10


def test_a_claim_waits_to_grow_and_a_second_one_may_not():
    pool = pool_of(100)
    first, second = claim_on(pool, 50), claim_on(pool, 50)
    growing = threading.Thread(target=first.reserve, args=(80,))
    growing.start()
    while not pool.lock.a_claim_is_waiting:
        growing.join(0.001)
    with pytest.raises(Shortage) as shortage:
        second.reserve(80)
    assert not shortage.value.is_alone
    second.close()
    with pool.lock.mutex:
        pool.lock.changed.notify_all()
    growing.join()
    assert pool.used == 80


def test_reservations_leave_room_for_one_item():
    pool = pool_of(100, fixed=20, planned=70, least=30)
    reservation = Reservation(pool)
    assert not reservation.grow_if_spare(11)
    assert reservation.grow(50, seconds=0)
    assert not Reservation(pool).grow(1, seconds=0)
    reservation.release()
    assert (pool.fixed, pool.reserved) == (20, 0)


def test_a_reservation_does_not_take_what_a_running_window_has_claimed():
    pool = pool_of(100, least=10)
    claim, reservation = claim_on(pool, 80), Reservation(pool)
    assert not reservation.grow(50, seconds=0)
    assert pool.fixed == 0
    claim.close()
    assert reservation.grow(50, seconds=0)


def test_queued_bytes_use_the_plans_room_first_under_any_plan():
    pool = pool_of(100, fixed=30, queue=10)
    queued = Reservation(pool, is_queued=True)
    assert queued.grow_if_spare(25)
    assert pool.fixed == 45
    pool.set_limits(PoolLimits(100, fixed=40, queue=20))
    assert pool.fixed == 45
    queued.release()
    assert pool.fixed == 40


def test_a_result_stays_counted_after_its_window():
    pool = pool_of(100)
    claim, result = claim_on(pool, 60), Reservation(pool)
    claim.reserve(50)
    claim.transfer(40, result)
    claim.close()
    assert (pool.used, pool.fixed, pool.room(), pool.peak) == (0, 40, 60, 50)


def test_growth_that_the_engine_refuses_is_undone():
    pool, engine = pool_of(100 * MiB), Engine("toy")
    block, claim = WorkBlock(engine, pool), claim_on(pool, MiB)
    engine.refuses_above = 20 * MiB
    with pytest.raises(MemoryError):
        block.enter(claim, 50 * MiB)
    assert (block.size, pool.fixed) == (0, 0)
    assert block.enter(claim, 10 * MiB) == 10 * MiB


def lent_block():
    """Give a block of 64 MiB, with 2 MiB of tables, that has had to make way for a value."""
    pool, engine = pool_of(100 * MiB, planned=100 * MiB), LendingEngine("toy")
    block, claim = WorkBlock(engine, pool), claim_on(pool, MiB)
    block.leave(block.enter(claim, 64 * MiB))
    claim.reserve(60 * MiB)
    return block, claim


def test_a_block_is_lent_and_taken_back_without_resizing():
    block, claim = lent_block()
    assert (block.size, claim.pool.fixed) == (MiB, 3 * MiB)
    block.leave(block.enter(claim, 30 * MiB))
    assert (block.size, claim.pool.fixed, block.backend.resizes) == (30 * MiB, 32 * MiB, 1)


def test_the_tables_of_a_lent_block_make_way_for_a_value():
    _, claim = lent_block()
    claim.reserve(39 * MiB)
    assert claim.pool.fixed < MiB


def test_the_tables_of_a_lent_block_make_way_for_a_run():
    block, claim = lent_block()
    claim.reserve(31 * MiB)
    assert block.enter(claim, 8 * MiB) == 8 * MiB
    assert claim.pool.fixed == 8.25 * MiB


def test_the_floor_falls_when_a_pipeline_closes():
    floor = Floor(is_whole_process=False, set_aside=0)
    empty = floor.nbytes
    floor.before_loading(500)
    floor.while_loading(530)
    floor.after_loading(["labels"])
    assert floor.nbytes == empty + 30
    floor.after_closing("labels", 900)  # The host program has grown meanwhile.
    assert floor.nbytes == empty


@given(st.lists(st.tuples(st.sampled_from("vrtwqs"), st.integers(0, 1), st.integers(1, 60)), max_size=40))
def test_the_books_never_pass_the_capacity_and_end_at_nothing(moves):
    pool, all_weights = pool_of(200, fixed=20, queue=10, least=20), [weights_of(size) for size in (10, 20, 30)]
    claims, held = [claim_on(pool, 70), claim_on(pool, 70)], [[], []]
    queued, stream = Reservation(pool, is_queued=True), Reservation(pool)
    for move, lane, nbytes in moves:
        claim = claims[lane]
        if move == "v":
            with suppress(Shortage):
                claim.reserve(nbytes, wait=False)
                held[lane].append(nbytes)
        elif move == "r" and held[lane]:
            claim.release(held[lane].pop())
            claim.trim()
        elif move == "t" and held[lane]:
            claim.transfer(held[lane].pop(), queued)
        elif move == "w" and sum(held[lane]) + 30 <= pool.shares[lane].limit:
            use(claim, all_weights[nbytes % 3])
        elif move == "q":
            queued.grow_if_spare(nbytes)
        elif move == "s":
            stream.grow(nbytes, seconds=0)
        assert pool.peak <= 200 and pool.room() >= 0
    for owner in (queued, stream):
        owner.release()
    for claim in claims:
        claim.close()
    pool.evict_idle()
    assert (pool.used, pool.fixed, pool.reserved, pool.queued) == (0, 20, 0, 0)
