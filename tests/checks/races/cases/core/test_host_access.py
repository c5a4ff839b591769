"""The many ways in which the CPU gets at pinned memory. Model-labelled."""

import io
import pickle

import numpy as np
import pytest
import torch


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def uploading():
    host = torch.ones(4, 16, pin_memory=True)
    return host, host.numpy(), host.to("cuda", non_blocking=True)  # earlier


def downloading():
    host = torch.zeros(4, 16, pin_memory=True)
    array = host.numpy()
    host.copy_(torch.ones(4, 16, device="cuda"), non_blocking=True)  # earlier
    return host, array


def test_bug_array_element_set():
    host, array, x = uploading()
    array[1, 2] = 0  # expect: host-race
    torch.cuda.synchronize()


def test_bug_array_filled():
    host, array, x = uploading()
    array.fill(0)  # expect: host-race
    torch.cuda.synchronize()


def test_bug_array_updated_in_place():
    host, array, x = uploading()
    array += 1  # expect: host-race
    torch.cuda.synchronize()


def test_bug_array_is_a_ufunc_output():
    host, array, x = uploading()
    np.add(np.ones(16, "f"), 1, out=array[0])  # expect: host-race
    torch.cuda.synchronize()


def test_bug_array_copied_into():
    host, array, x = uploading()
    np.copyto(array, 0)  # expect: host-race
    torch.cuda.synchronize()


def test_bug_reversed_view_of_array_filled():
    host, array, x = uploading()
    np.reshape(array, -1)[::-1].fill(0)  # expect: host-race
    torch.cuda.synchronize()


def test_bug_tensor_made_from_array_zeroed():
    host, array, x = uploading()
    torch.from_numpy(array[1]).zero_()  # expect: host-race
    torch.cuda.synchronize()


def test_bug_slice_assigned():
    host, array, x = uploading()
    host[2:] = 0  # expect: host-race
    torch.cuda.synchronize()


def test_bug_refilled_from_pageable():
    host, array, x = uploading()
    host.copy_(torch.zeros(4, 16))  # expect: host-race
    torch.cuda.synchronize()


def test_bug_array_element_read():
    host, array = downloading()
    array[1, 2]  # expect: host-race
    torch.cuda.synchronize()


def test_bug_array_averaged():
    host, array = downloading()
    np.mean(array)  # expect: host-race
    torch.cuda.synchronize()


def test_bug_array_copied():
    host, array = downloading()
    array.copy()  # expect: host-race
    torch.cuda.synchronize()


def test_bug_array_compared():
    host, array = downloading()
    array > 0  # expect: host-race
    torch.cuda.synchronize()


def test_bug_item_read():
    host, array = downloading()
    host[0, 0].item()  # expect: host-race
    torch.cuda.synchronize()


def test_bug_tensor_saved():
    host, array = downloading()
    torch.save(host, io.BytesIO())  # expect: host-race
    torch.cuda.synchronize()


def test_bug_tensor_saved_before_one_on_the_device():
    host, array = downloading()
    torch.save([host, torch.ones(2, device="cuda")], io.BytesIO())  # expect: host-race


def test_ok_tensor_saved_after_one_on_the_device():
    host, array = downloading()
    torch.save([torch.ones(2, device="cuda"), host], io.BytesIO())


def test_bug_tensor_pickled():
    host, array = downloading()
    pickle.dumps(host)  # expect: host-race
    torch.cuda.synchronize()


def test_bug_tensor_cloned():
    host, array = downloading()
    host.clone()  # expect: host-race
    torch.cuda.synchronize()


def test_bug_tensor_converted():
    host, array = downloading()
    np.asarray(host)  # expect: host-race
    torch.cuda.synchronize()


def test_bug_tensors_compared():
    host, array = downloading()
    torch.equal(host, torch.ones(4, 16))  # expect: host-race
    torch.cuda.synchronize()


def test_bug_scalar_argument_still_being_downloaded():
    """A CPU scalar is read by the host when the kernel is launched."""
    x = torch.ones(4, device="cuda")
    scale = x.sum().to("cpu", non_blocking=True)  # earlier
    x * scale  # expect: host-race
    torch.cuda.synchronize()


def test_bug_converted_on_the_way_down():
    host = torch.ones(4, device="cuda").to("cpu", torch.float16, non_blocking=True)  # earlier
    host.sum()  # expect: host-race
    torch.cuda.synchronize()


def test_ok_other_half_of_the_staging_buffer():
    host = torch.ones(2, 16, pin_memory=True)
    array = host.numpy()
    x = host[0].to("cuda", non_blocking=True)
    host[1].zero_()
    array[1] = 3
    array[1, 4:] += 1
    assert x.sum().item() == 16


def test_ok_views_and_shapes_of_an_array_in_flight():
    host, array = downloading()
    views = [array[1], array.T, array.reshape(-1), np.transpose(array), *np.split(array, 2)]
    assert np.zeros_like(array).shape == np.shape(array) == (4, 16) and len(array) == 4
    torch.cuda.synchronize()
    assert all(view.min() == 1 for view in views)


def test_ok_array_behaves_as_numpy_does():
    host, array = downloading()
    torch.cuda.synchronize()
    plain = np.ones((4, 16), "f")
    np.testing.assert_array_equal(array, plain)
    assert repr(array) == repr(plain) and array.tolist() == plain.tolist()
    assert {type(array + 1), type(array.copy()), type(array[[0, 1]]), type(array.sum(0))} == {np.ndarray}
    assert type(array.sum()) is np.float32 and type(pickle.loads(pickle.dumps(array))) is np.ndarray
    with pytest.raises(IndexError):
        array[9] = 1


def test_ok_pageable_array_is_a_plain_one():
    assert type(torch.ones(4).numpy()) is np.ndarray


def test_ok_download_to_pageable_memory_blocks():
    host = torch.zeros(4)
    with torch.cuda.stream(forked()):
        x = torch.ones(4, device="cuda")
        host.copy_(x, non_blocking=True)
    x.add_(1)
    assert host.sum() == 4


def test_ok_strided_pinned_source_is_gathered_at_once():
    host = torch.ones(4, 16, pin_memory=True)
    x = host[:, ::2].to("cuda", non_blocking=True)
    host.zero_()
    assert x.sum().item() == 32


def test_ok_item_waits_for_an_earlier_download():
    x = torch.ones(4, device="cuda")
    host = x.to("cpu", non_blocking=True)
    assert x.sum().item() == host.sum()


def test_ok_pinned_memory_reused_by_a_new_tensor():
    for value in range(4):
        host = torch.full((64,), value, pin_memory=True)
        host.add_(1)
        host.cuda(non_blocking=True)
        del host


def test_ok_data_loader_pins_its_batches():
    loader = torch.utils.data.DataLoader(list(torch.ones(16, 4)), batch_size=2, pin_memory=True)
    assert sum(batch.cuda(non_blocking=True).sum() for batch in loader).item() == 64


def test_ok_array_taken_before_the_wait():
    array = torch.ones(4, device="cuda").to("cpu", non_blocking=True).numpy()
    torch.cuda.synchronize()
    assert np.array(array).sum() == array.sum() == 4


def test_ok_array_is_taken_for_an_ndarray():
    array = torch.ones(4, pin_memory=True).numpy()
    assert torch.utils.data.default_convert(array).tolist() == [1] * 4
    assert torch.utils.data.default_collate([array, array]).shape == (2, 4)
