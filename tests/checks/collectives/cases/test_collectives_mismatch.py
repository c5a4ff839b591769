"""Ranks meet in calls that disagree. Model-labelled."""

import numpy as np
import torch
import torch.distributed as dist
from ranks import launch


def gather_predictions(rank, padded):
    predictions = torch.arange(7.0, device="cuda").split(4)[rank]
    if padded:
        predictions = torch.nn.functional.pad(predictions, (0, 4 - len(predictions)), value=-1)
    parts = [torch.zeros_like(predictions) for _ in range(2)]
    dist.all_gather(parts, predictions)  # expect: collective-mismatch
    if padded:
        assert torch.cat(parts).tolist() == [0, 1, 2, 3, 4, 5, 6, -1]


def test_bug_uneven_last_batch_gathered():
    """Each rank sizes the outputs by its own batch, and one batch is a sample short."""
    launch(gather_predictions, padded=False)


def test_ok_last_batch_padded():
    """Both ranks bring four samples."""
    launch(gather_predictions, padded=True)


def reduce_accuracy(rank, dtype):
    correct = 0.0
    for outcome in [[], [np.bool_(True), np.bool_(True)]][rank]:
        correct += outcome
    totals = torch.tensor([correct, 2.0 * rank], dtype=dtype, device="cuda")
    dist.all_reduce(totals)  # expect: collective-mismatch
    if dtype:
        assert totals.tolist() == [2, 2]


def test_bug_dtype_inferred_from_the_data():
    """NumPy turns the sum into a float64, but only on the rank that had samples."""
    launch(reduce_accuracy, dtype=None)


def test_ok_dtype_stated():
    """The dtype no longer depends on the samples."""
    launch(reduce_accuracy, dtype=torch.float64)


def reduce_gradients(rank, fill_missing):
    trunk, head = (torch.ones(size, device="cuda", requires_grad=True) for size in (4, 2))
    (trunk.sum() + head.sum() if rank == 0 else trunk.sum()).backward()
    if fill_missing and head.grad is None:
        head.grad = torch.zeros_like(head)
    bucket = torch.cat([weight.grad for weight in (trunk, head) if weight.grad is not None])
    dist.all_reduce(bucket)  # expect: collective-mismatch
    if fill_missing:
        assert bucket.tolist() == [2, 2, 2, 2, 1, 1]


def test_bug_bucket_leaves_out_a_missing_gradient():
    """Rank 1 did not use the head, so its bucket is shorter."""
    launch(reduce_gradients, fill_missing=False)


def test_ok_missing_gradient_counts_as_zero():
    """Every parameter has its place in the bucket."""
    launch(reduce_gradients, fill_missing=True)


def pass_activations(rank, announce_each):
    shape = torch.zeros(1, dtype=torch.int64, device="cuda")
    for step, length in enumerate([6, 4]):
        announce = announce_each or step == 0
        if rank == 0:
            if announce:
                dist.send(shape.fill_(length), 1)
            dist.send(torch.ones(length, device="cuda"), 1)  # expect: collective-mismatch
        else:
            if announce:
                dist.recv(shape, 0)
            hidden = torch.zeros(shape.item(), device="cuda")
            dist.recv(hidden, 0)
            if announce:
                assert hidden.tolist() == [1] * length
    dist.barrier(device_ids=[rank])


def test_bug_receiver_keeps_the_first_shape():
    """The second batch is shorter than the buffer that waits for it."""
    launch(pass_activations, announce_each=False)


def test_ok_shape_sent_with_each_batch():
    """The receiver sizes each buffer by the sender's word."""
    launch(pass_activations, announce_each=True)


def resume(rank, ask_rank_zero):
    sees_checkpoint = torch.tensor([rank == 0], device="cuda")
    if ask_rank_zero:
        dist.broadcast(sees_checkpoint, 0)
    weights, loss = torch.full((4,), 5.0 - rank, device="cuda"), torch.ones(4, device="cuda")
    if sees_checkpoint.item():
        dist.broadcast(weights, 0)  # expect: collective-mismatch
    dist.all_reduce(loss)
    if ask_rank_zero:
        assert (weights + loss).tolist() == [7] * 4


def test_bug_only_one_rank_sees_the_checkpoint():
    """Rank 0's broadcast meets rank 1's all_reduce, of the same size and dtype."""
    launch(resume, ask_rank_zero=False)


def test_ok_rank_zero_decides_whether_to_resume():
    """Both ranks take the same branch."""
    launch(resume, ask_rank_zero=True)


def log_metrics(rank, in_order):
    reductions = {"tokens": dist.ReduceOp.SUM, "longest": dist.ReduceOp.MAX}
    logged = {"tokens": 10.0, "longest": 3.0} if rank == 0 else {"longest": 4.0, "tokens": 20.0}
    metrics = {name: torch.tensor(value, device="cuda") for name, value in logged.items()}
    for name in sorted(metrics) if in_order else metrics:
        dist.all_reduce(metrics[name], reductions[name])  # expect: collective-mismatch
    if in_order:
        assert (metrics["tokens"].item(), metrics["longest"].item()) == (30, 4)


def test_bug_metrics_reduced_in_the_order_they_were_logged():
    """One rank's sum meets the other's maximum."""
    launch(log_metrics, in_order=False)


def test_ok_metrics_reduced_by_name():
    """Sorting gives both ranks one order."""
    launch(log_metrics, in_order=True)
