"""A captured launch with tables replays as its kernel alone, here on stand-in streams."""

import gc
import threading

import pytest
import torch
from hand_written import ready, totals
from stand_in_cuda import StandInStreams

from topsc.runtime.launch import tables

ONES = torch.ones(8)  # no captured call has its address


@pytest.fixture
def cuda(monkeypatch):
    return StandInStreams(monkeypatch)


def captured(cuda, run, **options):
    """The kinds of a graph's nodes, once its replays have given the right values."""
    a, b = torch.zeros(8), torch.zeros(8)
    with cuda.graph(**options) as nodes:
        (result,) = run([a, b], [])
    gc.collect()
    for value in (1, 5):
        a.fill_(value), b.fill_(10 * value)
        for _, replay in nodes:
            replay()
        assert result.tolist() == [value, 20 * value]
        run([ONES, ONES], [])
    return [kind for kind, _ in nodes]


def warm():
    run = ready(totals(2), "interpret", 8)
    run([ONES, ONES], [])
    return run


def test_a_replay_copies_nothing_and_finds_its_tables_filled(cuda):
    assert captured(cuda, warm()) == ["kernel"]


def test_a_table_outlives_the_launch_that_was_captured(cuda):
    run, a, b = warm(), torch.ones(8), torch.full((8,), 3.0)
    with cuda.graph() as nodes:
        (result,) = run([a, b], [])
    del run
    tables._shelves.clear()
    gc.collect()
    litter = [torch.zeros(tables._SHELF_BYTES, dtype=torch.uint8) for _ in range(4)]  # noqa: F841
    nodes[0][1]()
    assert result.tolist() == [1, 6]


def test_a_capture_may_follow_a_first_call_in_inference_mode(cuda, monkeypatch):
    monkeypatch.setattr(tables, "_reserves", {})
    with torch.inference_mode():
        run = warm()
        with cuda.graph():
            run([ONES, torch.ones(8)], [])
    assert captured(cuda, run) == ["kernel"]


def test_equal_tables_are_kept_once(cuda):
    run, xs = warm(), [torch.ones(8), torch.ones(8)]
    rooms = []
    for _ in range(2):
        with cuda.graph():
            run(xs, [])
        rooms.append(len(tables._shelves[xs[0].device].room))
    assert rooms[0] == rooms[1]


def test_the_graph_copies_for_itself_when_there_is_no_room_until_an_eager_call_makes_more(cuda):
    run = warm()
    (shelf,) = tables._shelves.values()
    shelf.room = shelf.room[:8]
    assert captured(cuda, run) == ["copy", "kernel"]
    assert captured(cuda, warm()) == ["kernel"]


def test_the_graph_copies_for_itself_when_the_side_stream_is_the_captured_one(cuda):
    assert captured(cuda, warm(), stream="side") == ["copy", "kernel"]


def test_the_graph_copies_for_itself_when_the_side_stream_is_busy(cuda, monkeypatch):
    monkeypatch.setattr(tables, "_PATIENCE", 0.01)
    cuda.lag = 0.5
    assert captured(cuda, warm()) == ["copy", "kernel"]


def test_the_shelf_is_not_allocated_by_the_calling_thread_whose_pool_may_be_a_graphs(cuda, monkeypatch):
    threads = []
    monkeypatch.setattr(cuda, "Stream", lambda device, priority: threads.append(threading.current_thread()))
    warm()
    assert len(threads) == 1 and threads != [threading.current_thread()]
