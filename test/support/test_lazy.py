import threading
from concurrent.futures import ThreadPoolExecutor

from transroad.support.utils.lazy import cached_property


def test_two_threads_compute_at_once_and_each_value_is_kept():
    both_inside = threading.Barrier(2, timeout=10)

    class Lazy:
        @cached_property
        def turn(self):
            return both_inside.wait()

    objects = [Lazy(), Lazy()]
    with ThreadPoolExecutor(2) as pool:
        turns = list(pool.map(lambda x: x.turn, objects))
    assert sorted(turns) == [0, 1] and [x.turn for x in objects] == turns
