from hypothesis import given
from hypothesis import strategies as st

from swarm_core.blocks import gaps, split_evenly
from swarm_core.protocol.messages import Hop, ServerRecord
from swarm_core.routing.routes import choose_route, longest_sequence


def record(start, end, tokens=100):
    return ServerRecord("m", None, "f", start, end, tokens)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 6)), max_size=8))
def test_there_is_a_route_exactly_when_no_block_is_missing(spans):
    servers = {str(i): record(start, min(10, start + size)) for i, (start, size) in enumerate(spans)}
    missing = [block for gap in gaps(10, [server.span for server in servers.values()]) for block in gap]
    assert missing == [block for block in range(10) if not any(block in server.span for server in servers.values())]
    route = choose_route(10, servers, avoid=["0", "1"])
    assert (route is None) == bool(missing)
    if route:
        assert [block for hop in route for block in hop.blocks] == list(range(10))
        assert all(set(hop.blocks) <= set(servers[hop.peer].span) for hop in route)
        assert len({hop.peer for hop in route}) == len(route)


def test_a_route_takes_part_of_a_span_and_avoids_failed_or_small_servers():
    servers = {"whole": record(0, 8, tokens=50), "a": record(0, 5), "b": record(3, 8)}
    split = (Hop("a", 0, 5), Hop("b", 5, 8))
    assert choose_route(8, servers) == (Hop("whole", 0, 8),)
    assert choose_route(8, servers, avoid=["whole"]) == choose_route(8, servers, tokens=51) == split
    assert longest_sequence(8, servers) == 100


def test_blocks_are_split_evenly():
    assert split_evenly(32, 3) == [range(11), range(11, 22), range(22, 32)]
