"""The choice of a replica, with no processes."""

import subprocess
import sys
from collections import Counter

import pytest

from nereid.serving import routing
from nereid.serving.routing import MAX_LEAD, SPAN_TOKENS, ReplicaLoad, RoutingPolicy

IDLE = {0: 0, 1: 0, 2: 0}


def text(name, spans):
    return [name] * int(spans * SPAN_TOKENS)


def test_the_least_loaded_replica_gets_a_new_prompt():
    assert RoutingPolicy().choose({0: 3, 1: 1, 2: 2}, text(1, 2)) == 1


def test_a_conversation_outweighs_both_prefix_and_load():
    policy = RoutingPolicy()
    policy.choose({1: 0}, text(1, 0.1), "talk")
    policy.choose({0: 0}, text(2, 9))
    assert policy.choose({0: 0, 1: 100}, text(2, 9), "talk") == 1


def test_a_conversation_that_had_to_move_stays_moved():
    policy = RoutingPolicy()
    policy.choose({0: 0}, [1], "talk")
    assert policy.choose({1: 0}, [1], "talk") == 1
    assert policy.choose({0: 0, 1: 5}, [1], "talk") == 1


def test_a_restarted_replica_attracts_nothing_that_it_had():
    policy = RoutingPolicy()
    policy.choose({0: 0}, text(1, 9), "talk")
    policy.forget(0)
    assert policy.choose({0: 1, 1: 0}, text(1, 9), "talk") == 1


@pytest.mark.parametrize(
    ("spans", "lead", "expected"),
    [(0.9, 1, 0), (3, 3, 1), (3, 4, 0), (99, MAX_LEAD, 1), (99, MAX_LEAD + 1, 0)],
)
def test_a_prefix_is_worth_some_load_but_not_any(spans, lead, expected):
    policy = RoutingPolicy()
    policy.choose({1: 0}, [*text(1, spans), 2])
    assert policy.choose({0: 0, 1: lead}, [*text(1, spans), 3]) == expected


def test_the_same_text_after_another_start_is_no_prefix():
    policy = RoutingPolicy()
    policy.choose({0: 0}, text(1, 1) + text(3, 5))
    policy.choose({0: 0}, text(2, 1))
    assert policy.choose({0: 2, 1: 0}, text(2, 1) + text(3, 5)) == 1


@pytest.mark.parametrize("spans", [0.5, 20])
def test_a_system_prompt_does_not_gather_conversations_on_an_idle_server(spans):
    policy = RoutingPolicy()
    homes = Counter(policy.choose(IDLE, [*text(1, spans), n], f"talk {n}") for n in range(60))
    assert min(homes[replica] for replica in IDLE) >= 18


def test_a_transcript_that_is_sent_whole_each_turn_keeps_its_replica():
    policy, system = RoutingPolicy(), text(1, 20)
    for question in range(30):
        policy.choose(IDLE, [*system, question])
    turns = [system + text(2, 1.5 * turn) for turn in range(1, 20)]
    assert len({policy.choose(IDLE, prompt) for prompt in turns}) == 1


def test_a_prefix_attracts_only_its_own_salt():
    policy, busy = RoutingPolicy(), {0: 0, 1: 2}
    policy.choose({1: 0}, text(1, 9), salt="ours")
    assert [policy.choose(busy, text(1, 9), salt=salt) for salt in ("theirs", "ours")] == [0, 1]


def test_requests_that_would_give_way_only_break_a_tie():
    loads = [ReplicaLoad(), ReplicaLoad(), ReplicaLoad()]
    for index in range(50):
        loads[0].add(f"batch {index}", priority=5)
    loads[1].add("chat", priority=0)
    loads[2].add("batch", priority=5)

    def chosen(priority, among):
        return RoutingPolicy().choose(
            {each: loads[each].for_priority(priority) for each in among}, [1]
        )

    assert (chosen(0, [0, 1]), chosen(5, [0, 1]), chosen(0, [0, 2])) == (0, 1, 2)
    loads[1].remove("chat")
    assert chosen(0, [0, 1, 2]) == 1


def test_the_least_recently_used_are_forgotten(monkeypatch):
    monkeypatch.setattr(routing, "MAX_CONVERSATIONS", 2)
    monkeypatch.setattr(routing, "MAX_SPANS", 4)
    policy, busy = RoutingPolicy(), {0: 1, 1: 0}
    for name in (1, 2, 1, 3):
        policy.choose({0: 0}, text(name, 2), str(name))
    assert [policy.choose(busy, [9], name) for name in "12"] == [0, 1]
    assert [policy.choose(busy, text(name, 2)) for name in (1, 2)] == [0, 1]


def test_the_router_does_not_load_torch():
    check = "import sys, nereid.serving.router; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
