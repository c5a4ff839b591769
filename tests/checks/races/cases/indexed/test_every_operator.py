"""Each indexed operator against one element at a time, with a graph's branches and NumPy. Model-labelled."""

import pytest
import torch
import torch.nn.functional as F


def at(*indices, dtype=torch.long):
    return torch.tensor(indices, dtype=dtype).cuda(non_blocking=True)


def ones(*shape):
    return torch.ones(shape, device="cuda")


def only(*shape, where):
    mask = torch.zeros(shape, dtype=torch.bool)
    mask[where] = True
    return mask.cuda()


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


# Each touches x[2, 1] of a 4 by 3 tensor, and not x[1, 2].
READS = {
    "index": lambda x: x[at(0, -2)],  # earlier
    "index_columns": lambda x: x[:, at(1)],  # earlier
    "index_pairs": lambda x: x[at([0], [2]), at(1, 2, dtype=torch.int32)],  # earlier
    "index_transposed": lambda x: x.T[at(1), 1:],  # earlier
    "index_select": lambda x: x.index_select(-1, at(0, 1)),  # earlier
    "index_select_out": lambda x: torch.index_select(x, 0, at(2), out=ones(1, 3)),  # earlier
    "gather": lambda x: x.gather(1, at([2], [0], [1])),  # earlier
    "take_along_dim": lambda x: x.take_along_dim(at([1, 2, 3]), 0),  # earlier
    "take": lambda x: x.T.take(at(6, -1)),  # earlier
    "embedding": lambda x: F.embedding(at([2, 3]), x),  # earlier
    "embedding_bag": lambda x: F.embedding_bag(at([2, 3]), x),  # earlier
    "scatter_source": lambda x: ones(4, 3).scatter_(0, at([0, 0], [1, 1], [2, 2]), x),  # earlier
}
WRITES = {
    "index_put": lambda x: x.index_put_((at(2), at(1)), ones(1)),  # earlier
    "index_put_adding": lambda x: x.index_put_((at(2, 2),), ones(3), accumulate=True),  # earlier
    "index_add": lambda x: x.index_add_(1, at(1), ones(4, 1)),  # earlier
    "index_copy": lambda x: x[1:].index_copy_(0, at(1), ones(1, 3)),  # earlier
    "index_fill": lambda x: x.index_fill_(0, at(2)[0], 5),  # earlier
    "index_reduce": lambda x: x.index_reduce_(0, at(2), ones(1, 3), "amax"),  # earlier
    "scatter": lambda x: x.scatter_(0, at([1, 2, 0]), 5),  # earlier
    "scatter_add": lambda x: x.scatter_add_(1, at([2], [0], [1]), ones(3, 1)),  # earlier
    "scatter_reduce": lambda x: x.scatter_reduce_(0, at([1, 2, 0]), ones(1, 3), "sum"),  # earlier
    "put": lambda x: x.put_(at(7, 0), ones(2)),  # earlier
}
WRITES_BY_MASK = {
    "masked_fill": lambda x, mask: x.masked_fill_(mask, 0),  # earlier
    "masked_fill_rows": lambda x, mask: x.masked_fill_(mask[:, 1:2], 0),  # earlier
    "masked_scatter": lambda x, mask: x.masked_scatter_(mask, ones(1)),  # earlier
    "assignment": lambda x, mask: x.__setitem__(mask, 0),  # earlier
}
pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


def each(table):
    return pytest.mark.parametrize("operator", table.values(), ids=table)


@each(READS)
def test_bug_selected_element_is_overwritten(operator):
    x = ones(4, 3)
    side = forked()
    operator(x)
    with torch.cuda.stream(side):
        x[2, 1].fill_(2)  # expect: stream-race
    torch.cuda.synchronize()


@each(WRITES)
def test_bug_selected_element_is_read(operator):
    x = ones(4, 3)
    side = forked()
    operator(x)
    with torch.cuda.stream(side):
        x[2, 1].neg()  # expect: stream-race
    torch.cuda.synchronize()


@each(READS | WRITES)
def test_ok_other_element_is_overwritten(operator):
    x = ones(4, 3)
    side = forked()
    operator(x)
    with torch.cuda.stream(side):
        x[1, 2].fill_(2)
    torch.cuda.synchronize()


@each(WRITES_BY_MASK)
def test_bug_masked_element_is_read(operator):
    x, mask = ones(4, 3), only(4, 3, where=(2, 1))
    side = forked()
    operator(x, mask)
    with torch.cuda.stream(side):
        x[2, 1].neg()  # expect: stream-race
    torch.cuda.synchronize()


@each(WRITES_BY_MASK)
def test_ok_element_outside_the_mask_is_read(operator):
    x, mask = ones(4, 3), only(4, 3, where=(2, 1))
    side = forked()
    operator(x, mask)
    with torch.cuda.stream(side):
        x[1, 2].neg()
    torch.cuda.synchronize()


@each(WRITES_BY_MASK)
def test_bug_element_outside_the_mask_is_overwritten(operator):
    """The kernel stores every element again, which can undo the other stream's write."""
    x, mask = ones(4, 3), only(4, 3, where=(2, 1))
    side = forked()
    operator(x, mask)
    with torch.cuda.stream(side):
        x[1, 2].fill_(2)  # expect: stream-race
    torch.cuda.synchronize()


def select_while_written(column):
    x, mask = ones(4, 3), only(3, where=1)
    with torch.cuda.stream(forked()):
        x[2, column].fill_(2)  # earlier
    x.masked_select(mask)  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_masked_select():
    select_while_written(1)


def test_ok_masked_select():
    select_while_written(2)


def replay_branches(second_slot):
    cache, first, second, graph = ones(8), at(0), at(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with torch.cuda.stream(side := forked()):
            cache.index_fill_(0, first + 1, 2)  # earlier
        cache.index_fill_(0, second, 3)  # expect: stream-race
        torch.cuda.current_stream().wait_stream(side)
    second.fill_(second_slot)
    graph.replay()


def test_bug_branches_of_a_graph_meet_at_an_index_that_it_computes():
    replay_branches(1)


def test_ok_branches_of_a_graph_have_their_own_slots():
    replay_branches(0)


def refill_with_numpy(rows):
    staging = torch.ones(4, 2, pin_memory=True)
    array = staging.numpy()
    staging[:2].cuda(non_blocking=True)  # earlier
    array[rows, -1] = 0  # expect: host-race
    torch.cuda.synchronize()


def test_bug_numpy_refills_a_row_being_uploaded():
    refill_with_numpy([3, 1])


def test_ok_numpy_refills_the_other_rows():
    refill_with_numpy([False, False, True, True])
