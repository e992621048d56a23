import pytest
from hypothesis import given
from hypothesis import strategies as st

from server import scheduler as module
from server.pages import PageTable
from server.scheduler import RefusedError, Scheduler, Session, Work
from swarm_core.kernels.attention import PAGE_TOKENS
from swarm_core.protocol.messages import MAX_STEP_TOKENS, Hop, Problem, Step


class Bench:
    def __init__(self, pages=100):
        self.freed, self.refused = [], []
        self.scheduler = Scheduler(PageTable(pages, self.freed.extend))

    def open(self, name, blocks=(0, 4)):
        session = Session(name, "gateway", (Hop("me", *blocks),))
        self.scheduler.open(session)
        return session

    def submit(self, session, start, size):
        self.scheduler.submit(Work(session, Step(session.id, 0, start, size, 0), None))

    def start(self):
        return self.scheduler.start_pass(lambda session, why: self.refused.append((session.id, why.problem)))

    def run(self):
        batch = self.start()
        self.scheduler.end_pass()
        return [(work.session.id, work.step.start) for work in batch]


def test_decode_steps_go_ahead_of_a_bounded_amount_of_prefill():
    bench = Bench()
    for name, size in [("a", 300), ("b", 212), ("c", 1), ("d", 1)]:
        bench.submit(bench.open(name), 0, size)
    assert [bench.run(), bench.run(), bench.run()] == [[("a", 0), ("c", 0), ("d", 0)], [("b", 0)], []]


def test_a_sessions_steps_run_in_order_and_other_blocks_get_their_turn():
    bench = Bench()
    a, b = bench.open("a"), bench.open("b", (2, 4))
    for session, start in [(a, 0), (a, 10), (b, 0)]:
        bench.submit(session, start, 10)
    assert [bench.run(), bench.run(), bench.run()] == [[("a", 0)], [("b", 0)], [("a", 10)]]


def test_a_step_that_does_not_fit_still_cuts_back_so_later_ones_cannot_read_old_tokens():
    bench = Bench(pages=3)
    a = bench.open("a")
    for start, size in [(0, 90), (10, 100), (50, 1)]:
        bench.submit(a, start, size)
    assert [bench.run(), bench.run()] == [[("a", 0)], []]
    assert bench.refused == [("a", Problem.FULL), ("a", Problem.EVICTED)]
    assert bench.scheduler.pages.used == 1


def test_a_close_between_allocation_and_result_frees_the_pages_after_the_pass():
    bench = Bench()
    a = bench.open("a")
    bench.submit(a, 0, 70)
    bench.submit(a, 70, 70)
    bench.start()
    bench.scheduler.close("a")
    assert bench.scheduler.pages.used == 3
    bench.scheduler.end_pass()
    assert (bench.scheduler.pages.used, sorted(bench.freed), bench.run()) == (0, [0, 1, 2], [])


def test_a_close_that_overtakes_its_open_leaves_no_session():
    bench = Bench()
    bench.scheduler.close("a")
    with pytest.raises(RefusedError):
        bench.open("a")
    assert not bench.scheduler.sessions


def test_the_queue_is_bounded():
    bench = Bench()
    a = bench.open("a")
    for _ in range(module.MAX_QUEUED_STEPS):
        bench.submit(a, 0, 1)
    with pytest.raises(RefusedError, match="queue is full"):
        bench.submit(a, 0, 1)
    assert bench.run() == []


ACTIONS = st.tuples(
    st.sampled_from(["step", "step", "step", "pass", "pass", "close"]),
    st.integers(0, 3),
    st.sampled_from([0, 0, 0, -1, -40, 5]),
    st.sampled_from([0, 1, 31, 32, 33, 200, MAX_STEP_TOKENS]),
)


@given(st.lists(ACTIONS, min_size=20, max_size=80))
def test_no_page_is_lost_or_shared_whatever_happens(actions):
    bench, slots, batch, everyone = Bench(pages=24), {}, [], []
    for action, slot, jump, size in actions:
        if action == "close" and slot in slots:
            bench.scheduler.close(slots.pop(slot).id)
        elif action == "step":
            if slot not in slots:
                slots[slot] = bench.open(len(everyone))
                everyone.append(slots[slot])
            bench.submit(slots[slot], max(0, slots[slot].length + jump), size)
        elif action == "pass":
            bench.scheduler.end_pass()
            batch = bench.start()
            assert sum(work.step.size for work in batch) <= MAX_STEP_TOKENS
        held = [page for session in everyone for page in session.pages]
        assert len(held) == len(set(held)) == bench.scheduler.pages.used
        assert all(len(work.session.pages) * PAGE_TOKENS >= work.step.start + work.step.size for work in batch)
    for session in slots.values():
        bench.scheduler.close(session.id)
    bench.scheduler.end_pass()
    assert bench.scheduler.pages.used == 0
