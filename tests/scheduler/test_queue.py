"""Who gets which task."""

from hypothesis import given
from hypothesis import strategies as st

from batchgen.scheduler.queue import MAX_COPIES, TaskQueue
from batchgen.state.documents import TaskRef


def queue_of(names, pool_size=2):
    queue = TaskQueue(pool_size)
    queue.add(TaskRef(name, "x", 1) for name in names)
    return queue


def taken(queue, replica, ahead=0):
    assignment = queue.take(replica, ahead)
    return assignment and assignment.task.name


def test_a_task_is_handed_out_once_and_in_order():
    queue = queue_of("ab")
    assert [taken(queue, replica) for replica in ("one", "two", "one")] == ["a", "b", None]


def test_a_replica_reserves_no_more_than_its_share():
    def reserved(pool_size):
        return len(queue_of(map(str, range(41)), pool_size).take("one", 100).ahead)

    assert [reserved(size) for size in (1, 2, 4, 1000)] == [40, 20, 10, 1]


def test_a_late_replica_takes_over_what_another_has_only_reserved():
    queue = queue_of("abc", pool_size=1)
    assert [ref.name for ref in queue.take("early", 8).ahead] == ["b", "c"]
    stolen, own = queue.take("late"), queue.take("early")
    assert (stolen.task.name, stolen.was_reserved) == ("b", False)
    assert (own.task.name, own.was_reserved) == ("c", True)


def test_a_dead_replicas_tasks_go_first_and_only_started_ones_are_blamed():
    queue = queue_of("abcd")
    queue.take("one", 1)
    queue.remove_replica("one", blame=True)
    found = [queue.take("two") for _ in range(3)]
    assert [(one.task.name, one.deaths) for one in found] == [("a", 1), ("b", 0), ("c", 0)]


def test_a_stuck_replicas_task_goes_before_others_and_never_to_itself():
    queue = queue_of("abc")
    queue.take("stuck")
    queue.take("well", 1)
    queue.mark({"stuck"}, set())
    assert taken(queue, "stuck") is None
    assert [taken(queue, "well") for _ in range(3)] == ["a", "c", None]
    assert queue.done("a") == {"stuck", "well"}
    assert not queue.is_busy("stuck")


def test_a_lagging_task_is_copied_last_and_only_by_a_replica_that_keeps_up():
    queue = queue_of("ab")
    queue.take("slow")
    queue.mark(set(), {"slow", "slow too"})
    assert taken(queue, "quick") == "b"
    assert (taken(queue, "slow too"), taken(queue, "quick")) == (None, "a")
    queue.mark(set(), {"slow"})
    assert taken(queue, "another") is None


def test_a_task_that_is_slow_everywhere_has_few_copies():
    queue, behind = queue_of("a"), set()
    for replica in map(str, range(10)):
        if taken(queue, replica):
            behind.add(replica)
        queue.mark(set(), set(behind))
    assert len(behind) == MAX_COPIES


REPLICAS = st.sampled_from("xyz")
steps = st.tuples(
    st.sampled_from(["take", "take", "done", "die", "mark", "wake"]),
    REPLICAS,
    st.sets(REPLICAS),
    st.integers(0, 3),
)


@given(st.lists(steps, max_size=60))
def test_whatever_happens_one_healthy_replica_can_finish_every_task(steps):
    names = [*map(str, range(12))]
    queue, done = queue_of(names, 3), []
    for step, replica, others, number in steps:
        if step == "take":
            assert taken(queue, replica, number) not in done
        elif step == "die":
            queue.remove_replica(replica, blame=True)
        elif step == "mark":
            queue.mark({replica}, others - {replica})
        elif step == "wake":
            queue.give_up_shared(replica)
        elif running := [name for name in names if queue.runs(replica, name)]:
            queue.done(running[0])
            done.append(running[0])
    queue.mark(set("xyz"), set())
    while name := taken(queue, "healthy"):
        queue.done(name)
        done.append(name)
    assert sorted(done) == sorted(names) and not queue
