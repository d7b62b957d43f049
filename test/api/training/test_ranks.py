"""Several processes, on gloo."""

import re

import pytest

from helpers import distributed
from helpers.ranks import on_ranks
from helpers.training import assert_close


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ranks_follow_one_process_with_one_exchange_and_no_conversion(count, tmp_path):
    assert on_ranks(distributed.follows_one_process, count, tmp_path) == [(1, 0)] * count


def test_exchanges_overlap_the_backward_pass_and_a_failure_among_them_writes_nothing(tmp_path):
    (tasks, first), (_, second) = on_ranks(distributed.overlaps_its_exchanges, 2, tmp_path, 20)
    assert re.search("all_reduce launch.* all_reduce.* fence host fence", tasks)
    assert first.startswith("the step failed on rank 1") and second == "index out of range"


def test_ranks_whose_gradients_are_ready_in_another_order_do_not_mix_them_up(tmp_path):
    assert on_ranks(distributed.has_gradients_in_another_order, 2, tmp_path, 20) == [0, 1]


@pytest.mark.slow
def test_ranks_that_store_variables_differently_train_and_broadcast(tmp_path):
    assert on_ranks(distributed.stores_differently, 2, tmp_path) == [True, False]


@pytest.mark.slow
def test_every_rank_hears_that_variables_differ(tmp_path):
    messages = [
        "the variable 'bias' is float32[4] on rank 0, but float32[5] on rank 1",
        "the variable 'bias' is float32[4] on rank 0, but missing on rank 1",
    ]
    assert on_ranks(distributed.disagrees, 2, tmp_path) == [messages] * 2


@pytest.mark.slow
def test_a_killed_rank_leaves_the_others_a_whole_step(tmp_path):
    assert on_ranks(distributed.loses_a_rank, 3, tmp_path, seconds=60) == [0, 2]


def test_nccl_is_made_to_wait_and_raise(tmp_path):
    seen = on_ranks(distributed.stands_in_for_nccl, 2, tmp_path, seconds=77)
    assert seen == [[(77, "1"), "allreduce", "allgather", "broadcast", "allreduce"]] * 2


def test_a_failure_on_one_rank_is_one_on_all_and_buffers_agree(tmp_path):
    (first, ours), (second, theirs) = on_ranks(distributed.has_a_bad_batch, 2, tmp_path)
    assert all(message.startswith("the step failed on rank 1") for message in first)
    assert second[0] == "index out of range" and second[1].startswith("cannot trace")
    assert_close(ours, theirs, 0)
    assert ours["1.num_batches_tracked"] == 2 and ours["1.running_mean"].any()
