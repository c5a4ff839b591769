import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def scaled_on_a_side_stream(layout):
    sparse, side = torch.eye(4, device="cuda").to_sparse(layout=layout), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        sparse.values().mul_(2)  # earlier
    return sparse, side


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_bug_product_reads_values_that_are_being_written(layout):
    sparse, side = scaled_on_a_side_stream(layout)
    sparse @ torch.ones(4, 2, device="cuda")  # expect: stream-race
    side.synchronize()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_ok_product_after_a_wait(layout):
    sparse, side = scaled_on_a_side_stream(layout)
    torch.cuda.current_stream().wait_stream(side)
    assert (sparse @ torch.ones(4, 2, device="cuda")).sum() == 16


def test_bug_sparse_result_is_read_too_early():
    sparse, side = scaled_on_a_side_stream(torch.sparse_coo)
    with torch.cuda.stream(side):
        negated = -sparse  # earlier
    negated.values().sum()  # expect: stream-race
    side.synchronize()
