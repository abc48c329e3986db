import io

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from support.ops import allocated
from tightrope.nodes.tensor_files import read_tensor, tensor_file_type
from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import MiB


def npy(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def typed_proto(array):
    return onnx.helper.make_tensor("x", DTYPES[array.dtype.name].onnx, array.shape, array.ravel()).SerializeToString()


WRITERS = {
    "plain.npy": npy,
    "fortran.npy": lambda array: npy(array.copy(order="F"), (2, 0)),
    "big-endian.npy": lambda array: npy(array.astype(array.dtype.newbyteorder(">")), (3, 0)),
    "raw.pb": lambda array: onnx.numpy_helper.from_array(array, "x").SerializeToString(),
    "typed.pb": typed_proto,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 130, 50)])
def test_every_type_comes_back(tmp_path, name, shape):
    random, path = np.random.default_rng(0), tmp_path / name
    for dtype in DTYPES:
        if "int" in dtype:
            array = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        else:
            array = random.normal(size=shape).round(1).astype(dtype)
        path.write_bytes(WRITERS[name](array))
        tensor = read_tensor(path)
        assert_array_equal(tensor, array, strict=True)
        assert tensor.flags.c_contiguous
        assert tensor_file_type(path) == TensorType(dtype, shape)


@pytest.mark.parametrize("name", WRITERS)
def test_reading_takes_little_more_than_the_array(tmp_path, name):
    array, path = np.arange(MiB // 2).reshape(512, -1) % 100, tmp_path / name
    path.write_bytes(WRITERS[name](array))
    assert allocated(tensor_file_type, path) < MiB / 4
    assert allocated(read_tensor, path) < array.nbytes + MiB


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    content, path = WRITERS[name](np.arange(6, dtype=np.float32).reshape(2, 3)), tmp_path / name
    # A typed tensor's name follows its values, and is optional.
    for size in range(len(content) - 3 * (name == "typed.pb")):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=name):
            tensor_file_type(path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npy", None, "No such file"),
        ("a.npy", b"", "empty"),
        ("a.npy", b"1,2,3\n", "neither"),
        ("a.npz", b"PK\3\4....", "archive"),
        ("a.npy", npy(np.array([{}])), "holds object"),
        ("a.npy", npy(np.zeros(2)).replace(b"(2,), }          ", b"(99999999999,), }"), "cut off"),
        ("a.pb", b"some text\n", "not an ONNX"),
        ("a.pb", onnx.ModelProto(ir_version=8, producer_name="pytorch").SerializeToString(), "not an ONNX"),
        ("a.pb", onnx.numpy_helper.from_array(np.ones(2, np.complex64)).SerializeToString(), "element type 14"),
        ("a.pb", onnx.TensorProto(dims=[2], data_type=7, int64_data=[1, 2, 3]).SerializeToString(), "3 values"),
        ("a.pb", onnx.TensorProto(dims=[-1], data_type=1).SerializeToString(), "shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_files_are_named(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_tensor(tmp_path / name)
