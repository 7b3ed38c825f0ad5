import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from algorithms.engine.binning import bin_matrix
from algorithms.engine.grower import GradientTreeGrower, allocate_workspaces
from algorithms.engine.growth import grow_trees
from algorithms.engine.jit import threads
from algorithms.engine.jit.threads import ThreadPool
from algorithms.engine.tree import NEWTON, TreeParams
from tests.algorithms.engine.workspaces import make_mixed_table


def test_worker_exception_propagates_to_the_calling_thread():
    data = bin_matrix(np.eye(3), np.zeros(3, bool), 255, None, ThreadPool())
    with pytest.raises(ZeroDivisionError), ThreadPool(2) as pool:
        own, _ = allocate_workspaces(data, TreeParams(NEWTON), pool, None, None)
        pool.start_workers(divmod, [(1, 0)])
        grow_trees(own.pack(), False)


def test_pool_is_contended_for_a_period_after_it_got_only_one_core(monkeypatch):
    clock = SimpleNamespace(wall_s=0.0, cpu_s=0.0)
    clock.perf_counter, clock.process_time = lambda: clock.wall_s, lambda: clock.cpu_s
    monkeypatch.setattr(threads, "time", clock)

    def advance_clock(wall_s, cpu_s):
        clock.wall_s += wall_s
        clock.cpu_s += cpu_s

    results = []
    with ThreadPool(2) as pool:
        for wall_s, cpu_s in [(0.1, 0.2), (0.01, 0.01), (0.09, 0.09), (1.5, 3), (1, 2)]:
            pool.run_monitored(advance_clock, wall_s, cpu_s)
            results.append(pool.is_contended())
    assert results == [False, False, True, True, False]


@pytest.mark.parametrize("row_count", [3000, 100_000])
def test_trees_do_not_depend_on_contention_or_on_sleeping_workers(row_count, monkeypatch):
    X, y, is_categorical = make_mixed_table(row_count, 40, seed=0)
    contention = itertools.cycle([False, True, True, False])
    monkeypatch.setattr(ThreadPool, "is_contended", lambda _: next(contention))

    def grow_five_trees(thread_count):
        with ThreadPool(thread_count) as pool:
            data = bin_matrix(X, is_categorical, 255, None, pool)
            params, results = TreeParams(NEWTON, 4, max_features=30), []
            grower = GradientTreeGrower(data, params, pool, subsample=0.8)
            for frequency in range(1, 6):
                time.sleep(0.01)  # longer than the workers spin and yield
                grower.resample_rows()
                grower.derivatives[:, 0], grower.derivatives[:, 1] = np.sin(frequency * y), 1
                results.append(grower.grow_tree()[grower.leaves])
        return results

    assert_array_equal(grow_five_trees(3), grow_five_trees(1))
