import copy
import io

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
MATRIX = torch.tensor([[0.0, 2, 0, 0], [3, 0, 0, 4], [0, 0, 0, 0], [0, 5, 0, 6]])
LAYOUTS = {
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr(2),
}
PROGRAMS = {
    "product": lambda x: torch.sparse.mm(x.to_sparse(), x),
    "compressed_product": lambda x: x.to_sparse_csr() @ x,
    "sparse_product": lambda x: torch.sparse.mm(x.to_sparse(), x.t().to_sparse()).to_dense(),
    "sum": lambda x: torch.sparse.sum(x.to_sparse(), 0).to_dense(),
    "softmax": lambda x: torch.sparse.softmax(x.to_sparse(), 1).to_dense(),
    "added": lambda x: x + (x.to_sparse() + x.t().to_sparse()) * 2,
    "values": lambda x: x.to_sparse().t().coalesce().values(),
    "converted": lambda x: x.to_sparse().to_sparse_csr().values(),
    "sampled": lambda x: torch.sparse.sampled_addmm(x.detach().to_sparse_csr(), x, x).to_dense(),
    "built": lambda x: torch.sparse_coo_tensor(x[0].detach().long()[None], x[1]).coalesce().to_dense(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_result_and_gradient_are_the_cpus(name):
    def run(device):
        x = MATRIX.to(device, copy=True).requires_grad_()
        result = PROGRAMS[name](x)
        return result, *torch.autograd.grad(result.square().sum(), x)

    assert_close(run("cuda:1"), [tensor.to("cuda:1") for tensor in run("cpu")])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moving_copying_and_saving(layout):
    sparse, file = LAYOUTS[layout](MATRIX).cuda(), io.BytesIO()
    torch.save(sparse, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for twin in (LAYOUTS[layout](MATRIX.cuda()), sparse.clone(), sparse.to("cuda:1"), loaded):
        assert twin.is_cuda and twin.values().device == twin.device and twin.layout == sparse.layout
        assert_close(twin.cpu().to_dense(), MATRIX)


def test_claim_to_be_coalesced_is_checked():
    def made(*positions):
        indices, values = torch.tensor([positions], device="cuda"), torch.ones(2, device="cuda")
        return torch.sparse_coo_tensor(indices, values, (3,), check_invariants=True, is_coalesced=True)

    assert made(0, 2).to_dense().tolist() == [1, 0, 1]
    with pytest.raises(RuntimeError, match="uncoalesced"):
        made(2, 0)


def test_writes_reach_the_parts():
    values = torch.ones(2, device="cuda")
    sparse = torch.sparse_coo_tensor(torch.tensor([[0, 2]], device="cuda"), values, (3,))
    twin = copy.deepcopy(sparse)
    sparse.neg_()
    assert values.tolist() == [-1, -1]
    twin += torch.tensor([0.0, 5, 1], device="cuda").to_sparse()
    assert twin.to_dense().tolist() == [1, 5, 2] and "device='cuda:0'" in repr(twin)
    with pytest.raises(RuntimeError, match="same device"):
        sparse.to_dense().cpu() + sparse


@pytest.mark.skipif(
    torch.__version__ >= "2.15", reason="a newer torch may have gained the kernel, so the simulator runs it"
)
def test_a_product_that_only_the_cpu_has():
    with pytest.raises(NotImplementedError, match="from the 'SparseCsrCUDA' backend"):
        torch.sparse.mm(MATRIX.cuda().to_sparse_csr(), MATRIX.cuda(), reduce="amax")


def test_training_with_sparse_gradients():
    table = torch.nn.Embedding(4, 2, sparse=True).cuda()
    before, optimizer = table.weight.detach().clone(), torch.optim.SparseAdam(table.parameters())
    for rows in ([1, 1], [3]):
        table(torch.tensor(rows, device="cuda")).sum().backward()
    optimizer.step()
    assert (table.weight != before).all(1).tolist() == [False, True, False, True]
