"""The ways in which undefined bytes travel, are used and are dropped. Model-labelled."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional


def padded(rows=3, total=8, dtype=torch.float32):
    buffer = torch.empty(total, 4, dtype=dtype, device="cuda")
    buffer[:rows] = 1
    return buffer


def on_gpu(*values):
    return torch.tensor(values, device="cuda")


def test_bug_compared_with_one_value():
    tokens = padded(dtype=torch.int64)
    bool((tokens == 50256).any())  # expect: uninitialized-read


def test_bug_index():
    table, ids = torch.ones(4, 2, device="cuda"), torch.empty(3, dtype=torch.int64, device="cuda").clamp(0, 3)
    functional.embedding(ids, table).sum().item()  # expect: uninitialized-read


def test_bug_shape():
    scores = padded()
    scores[scores > 0.5].sum().item()  # expect: uninitialized-read


def test_bug_printed():
    str(padded())  # expect: uninitialized-read


def test_bug_equal():
    torch.equal(padded(), torch.ones(8, 4, device="cuda"))  # expect: uninitialized-read


def test_bug_kernel_asserts_on_it():
    chances, labels = padded().sigmoid(), torch.ones(8, 4, device="cuda")
    functional.binary_cross_entropy(chances, labels)  # expect: uninitialized-read


def test_bug_gathered_row_was_never_written():
    padded()[on_gpu(0, 5)].tolist()  # expect: uninitialized-read


def test_bug_garbage_scattered_into_a_defined_tensor():
    target = torch.zeros(4, 4, device="cuda").index_copy_(0, on_gpu(1, 2), padded(1, 2))
    assert target[:2].sum().item() == 4
    target[2].tolist()  # expect: uninitialized-read


def test_bug_moved_to_another_device():
    padded().to("cuda:1", torch.float16).sum().item()  # expect: uninitialized-read


def test_bug_storage_freed_and_grown_again():
    values = torch.ones(4, device="cuda")
    values.untyped_storage().resize_(0)
    values.untyped_storage().resize_(16)
    values.tolist()  # expect: uninitialized-read


def test_bug_hole_survives_a_resize():
    values = padded(1, 2).resize_(4, 4)
    values[2:] = 0
    assert values[0].tolist() == [1] * 4
    values[1].tolist()  # expect: uninitialized-read


def test_bug_half_of_each_complex_number_written():
    values = torch.empty(4, dtype=torch.complex128, device="cuda")
    values.real.fill_(1)
    assert values.clone().real.sum().item() == 4
    values.abs().tolist()  # expect: uninitialized-read


def test_bug_graph_never_replayed():
    source, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = source.sum()
    total.item()  # expect: uninitialized-read


def test_bug_replay_on_an_input_that_was_never_filled():
    source, graph = padded(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums = (source * 2).sum(1)
    graph.replay()
    assert sums[:3].tolist() == [8] * 3
    sums.tolist()  # expect: uninitialized-read


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_bug_padding_reaches_the_weights_through_backward(options):
    layer = nn.Linear(4, 2, device="cuda")
    optimizer = torch.optim.AdamW(layer.parameters(), **options)
    layer(padded())[:3].sum().backward()
    optimizer.step()  # expect: uninitialized-read
    layer.weight.tolist()


def test_ok_spare_rows_of_a_parameter_stay_unwritten():
    table = nn.Parameter(padded())
    optimizer = torch.optim.AdamW([table])
    functional.embedding(on_gpu(0, 2), table).sum().backward()
    optimizer.step()
    assert table[:3].isfinite().all()


def test_ok_dropped_by_include_self():
    sums = torch.empty(2, device="cuda").scatter_reduce_(
        0, on_gpu(0, 1, 1), on_gpu(1.0, 2, 3), "sum", include_self=False
    )
    assert sums.tolist() == [1, 5]


def test_ok_integer_garbage_times_zero():
    assert (padded(dtype=torch.int32) * 0).sum().item() == 0


def test_ok_integer_division_in_the_padding():
    divisors = padded(dtype=torch.int64).bitwise_or(1) - padded(0, dtype=torch.int64).mul(0)
    assert (6 // divisors)[:3].sum().item() == 72


def test_ok_other_triangle_never_written():
    matrix = torch.empty(2, 2, device="cuda")
    matrix[:, 0], matrix[1, 1] = 1, 1
    assert matrix.tril().sum().item() == 3
    assert torch.linalg.solve_triangular(matrix, on_gpu([1.0], [3.0]), upper=False).tolist() == [[1], [2]]


def test_ok_padded_batch_through_pooling_and_its_backward():
    images = torch.empty(3, 1, 4, 4, device="cuda")
    images[:2] = 1
    functional.max_pool2d(images.requires_grad_(), 2).sum().backward()
    assert images.grad[:2].sum().item() == 8


def test_ok_result_grows_its_out_argument():
    out = torch.empty(1, device="cuda")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.add(torch.ones(300, device="cuda"), 1, out=out)
    assert out.sum().item() == 600


def test_ok_saved_loaded_and_copied():
    file = io.BytesIO()
    torch.save(copy.deepcopy(padded()), file)
    file.seek(0)
    assert torch.load(file)[:3].sum().item() == 12


def test_ok_trials_change_neither_bytes_nor_random_numbers():
    def draw(allocate):
        torch.manual_seed(0)
        means = allocate(8, 4, device="cuda")
        means[:3] = 1
        before = means.cpu().view(torch.int32)
        drawn = (
            torch.normal(means, 1.0)[:3].tolist(),
            torch.rand(2, device="cuda").tolist(),
            torch.rand(2).tolist(),
        )
        assert means.cpu().view(torch.int32).equal(before)
        return drawn

    assert draw(torch.empty) == draw(torch.zeros)


def test_ok_one_step_on_a_cache_beyond_the_limit_of_trials():
    cache, slots = torch.empty(1 << 17, 1024, device="cuda"), on_gpu(5, 70000)
    cache[slots] = torch.ones(2, 1024, device="cuda")
    assert cache.index_select(0, slots).sum().item() == 2048


def test_ok_failure_report_prints_garbage():
    values = padded()
    with pytest.raises(AssertionError):
        assert values is None


def test_bug_two_undefined_flags_compared():
    one, two = (torch.empty(1, dtype=torch.bool, device="cuda") for _ in range(2))
    bool(one > two)  # expect: uninitialized-read


def test_bug_values_of_a_sparse_tensor():
    matrix = torch.sparse_coo_tensor(on_gpu([0, 1], [1, 0]), padded(1, 2)[:, 0], (2, 2))
    product = matrix @ torch.ones(2, 2, device="cuda")
    assert product[0].tolist() == [1, 1]
    product[1].tolist()  # expect: uninitialized-read


def test_ok_operator_whose_helper_fills_its_indices():
    assert on_gpu(1, 3, 2).cummax(0).indices.tolist() == [0, 1, 1]


def test_ok_targets_of_ctc_are_padded():
    targets = torch.empty(1, 4, dtype=torch.int64, device="cuda").clamp(0, 2)
    targets[0, :2] = on_gpu(1, 2)
    scores = torch.zeros(5, 1, 3, device="cuda").log_softmax(2)
    assert functional.ctc_loss(scores, targets, [5], [2]).item() > 0


def test_ok_trials_spare_a_kernel_that_crashes_on_a_nan_coordinate():
    images = torch.ones(2, 1, 3, 3, 3, device="cuda", requires_grad=True)
    grid = torch.empty(2, 2, 2, 2, 3, device="cuda").nan_to_num().clamp(-1, 1)
    grid[0] = 0
    for flat in (False, True):
        arguments = (images[:, :, 0], grid[:, 0, ..., :2]) if flat else (images, grid)
        functional.grid_sample(*arguments, padding_mode="reflection", align_corners=True).sum().backward()
    assert images.grad[0].sum().item() == 12
