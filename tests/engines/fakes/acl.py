"""A strict stand-in for pyACL. It computes through onnxruntime, and refuses what a device would.

An .om is `OMOM`, a line of JSON (see `support.vendors.om`), then ONNX. Loading fills the weights' block with a
pattern and running scribbles over the work block, so blocks that overlap or move give errors or wrong answers.

Pages named aclmdl*.md are in hicann/ge, docs/zh/api/graph_engine_api/c/acl. The others are in hicann/runtime,
docs/zh/api_ref.
"""

import ctypes
import itertools
import json
import os
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime

_CODES = {"float": 0, "int8": 2, "int32": 3, "uint8": 4, "int64": 9}
_DTYPES = {0: "float32", 2: "int8", 3: "int32", 4: "uint8", 9: "int64"}
_GEAR = "ascend_mbatch_shape_data"
_numbers = itertools.count(1)
_thread = threading.local()
_lock = threading.RLock()


class Device:
    def __init__(self):
        self.is_initialised = False
        self.reset()

    def reset(self, capacity=1 << 30, run_mode=1):
        self.capacity, self.run_mode = capacity, run_mode
        self.memory, self.host = {}, {}
        self.contexts, self.models, self.descs, self.datasets, self.buffers, self.tensor_descs = ({} for _ in range(6))
        self.streams = {}  # The runs that wait in each.
        self.devices = Counter()
        self.calls = Counter()
        self.copies = Counter()  # By kind.
        self.policies = set()
        self.refusals = []
        self.failing = {}  # A call's name, and the code that it gives once.
        self.next_address = 1 << 60  # Never reused, so that use after free is always caught.

    @property
    def used(self):
        return sum(map(len, self.memory.values()))

    def leftovers(self):
        kinds = ("memory", "host", "contexts", "streams", "models", "descs", "datasets", "buffers", "tensor_descs")
        return [kind for kind in kinds if getattr(self, kind)] + list(+self.devices)


device = Device()


class _Refused(Exception):
    pass


def _need(condition, code, why):
    if not condition:
        raise _Refused(code, why)


def _status(*blank, context=True):
    """The call gives its values and then a status."""

    def wrap(function):
        name = function.__name__.lstrip("_")

        def call(*arguments):
            with _lock:
                device.calls[name] += 1
                if code := device.failing.pop(name, 0):
                    _thread.message = "as the test asked"
                    return (*blank, code) if blank else code
                try:
                    _need(device.is_initialised or name == "init", 100001, "not initialised")
                    _need(not context or getattr(_thread, "context", None) in device.contexts, 107002, "no context")
                    values = function(*arguments)
                except _Refused as refusal:
                    code, _thread.message = refusal.args
                    device.refusals.append(f"{name}: {_thread.message}")
                    return (*blank, code) if blank else code
                return (*(values if len(blank) > 1 else [values]), 0) if blank else 0

        return call

    return wrap


def get_recent_err_msg():
    return getattr(_thread, "message", None)


@_status(context=False)
def init(config=None):
    _need(not device.is_initialised, 100002, "repeated")  # 02_initialization_and_deinitialization
    _need(config is None or Path(config).is_file(), 100003, "no such config")
    device.is_initialised = True


@_status(context=False)
def finalize():
    if report := os.environ.get("FAKE_ACL_REPORT"):
        Path(report).write_text(json.dumps(device.leftovers() + device.refusals))
    device.is_initialised = False


def _span(address, nbytes):
    for start, content in device.memory.items():
        if start <= address and address + nbytes <= start + len(content):
            return content[address - start : address - start + nbytes]
    raise _Refused(107000, f"{nbytes} bytes at {address:#x} are not allocated")


def _host_span(address, nbytes):
    _need(0 < address < 1 << 60, 107000, "that is not host memory")
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


def _allocate(nbytes):
    taken = nbytes + -nbytes % 32 + 32  # 11-01_device_memory_malloc_and_free
    _need(device.used + taken <= device.capacity, 207001, f"{taken} more than {device.used} is beyond the capacity")
    address = device.next_address
    device.next_address += taken + -taken % 64 + 4096
    device.memory[address] = np.full(taken, 0xFF, np.uint8)  # As floats, NaN.
    return address


def _apart(spans):
    spans = sorted(spans)
    return all(start + nbytes <= following for (start, nbytes), (following, _) in itertools.pairwise(spans))


@_status(0, context=False)
def _get_device_count():
    return int(os.environ.get("FAKE_ACL_DEVICES", 1))


@_status(context=False)
def _set_device(index):
    _need(index < _get_device_count()[0], 107001, "no such device")
    device.devices[index] += 1


@_status(context=False)
def _reset_device(index):
    _need(device.devices[index] > list(device.contexts.values()).count(index), 107000, "a context is still there")
    device.devices[index] -= 1


@_status(0, context=False)
def _create_context(index):
    _need(device.devices[index], 107001, "the device is not set")
    _thread.context = next(_numbers)
    device.contexts[_thread.context] = index
    return _thread.context


@_status(context=False)
def _set_context(context):
    _need(context in device.contexts, 107002, "no such context")
    _thread.context = context


@_status(context=False)
def _destroy_context(context):
    _need(all(model.context != context for model in device.models.values()), 107000, "a model is still loaded")
    _need(device.contexts.pop(context, None) is not None, 107002, "no such context")


@_status(0)
def _create_stream():
    return _create("streams", [])


@_status()
def _destroy_stream(stream):
    _need(device.streams.pop(stream, None) == [], 107000, "no such stream, or it has work left")


@_status()
def _synchronize_stream(stream):
    waiting, device.streams[stream] = device.streams[stream], []
    for run in waiting:
        _run(*run)


@_status(0)
def _get_run_mode():
    return device.run_mode


@_status(0, 0)
def _get_mem_info(kind):
    return (device.capacity - device.used, device.capacity) if kind == 1 else (0, 0)


@_status(0)
def _malloc(nbytes, policy):
    _need(nbytes > 0 and policy in (0, 1, 2), 100000, "bad size or policy")  # 11-01_device_memory_malloc_and_free
    device.policies.add(policy)
    return _allocate(nbytes)


@_status()
def _free(address):
    _need(address in device.memory, 107000, "not allocated")
    inside = range(address, address + len(device.memory[address]))
    _need(not any(m.work[0] in inside or m.weights[0] in inside for m in device.models.values()), 107000, "in use")
    del device.memory[address]


@_status(0)
def _malloc_host(nbytes):
    content = np.zeros(nbytes, np.uint8)
    device.host[content.ctypes.data] = content
    return content.ctypes.data


@_status()
def _free_host(address):
    _need(device.host.pop(address, None) is not None, 107000, "not allocated")


@_status()
def _memcpy(target, capacity, source, nbytes, kind):
    _need(0 < nbytes <= capacity, 100000, "bad size")
    sides = [address >= 1 << 60 for address in (source, target)]
    expected = 3 if device.run_mode == 0 else {(False, True): 1, (True, False): 2, (True, True): 3}.get(tuple(sides))
    _need(kind == expected, 107000, f"kind {kind} where {expected} is right")
    _need(_apart([(source, nbytes), (target, nbytes)]), 107000, "overlap")
    read, written = ((_span if on else _host_span)(at, nbytes) for on, at in zip(sides, (source, target), strict=True))
    written[:] = read
    device.copies[kind] += 1


@_status()
def _memset(address, capacity, value, nbytes):
    _need(nbytes <= capacity, 100000, "bad size")
    _span(address, nbytes)[:] = value


def _parse(content):
    _need(content[:4] == b"OMOM", 100013, "not an offline model")
    header, _, graph = content[4:].partition(b"\n")
    return json.loads(header), graph


def _file(path):
    _need(Path(path).is_file(), 145002, "no such file")
    return Path(path).read_bytes()


def _buffer(address, nbytes):
    _need(address in device.host, 107000, "a model in memory must be in memory from malloc_host")
    return device.host[address][:nbytes].tobytes()


def _sizes(content):
    header, _ = _parse(content)
    _need(not header["free"], 145000, "its shapes are not determined")  # aclmdlQuerySize.md
    return header["work"], header["weights"]


@_status(0, 0)
def _query_size(path):
    return _sizes(_file(path))


@_status(0, 0)
def _query_size_from_mem(address, nbytes):
    return _sizes(_buffer(address, nbytes))


def _slot(name, kind, dims, largest):
    code = _CODES[kind[7:-1]]
    nbytes = 0 if -1 in largest else int(np.prod(largest)) * np.dtype(_DTYPES[code]).itemsize
    return SimpleNamespace(name=name, code=code, dims=dims, nbytes=nbytes)


def _at(dims, gear):
    sizes = iter(gear)
    return [next(sizes, -1) if size < 0 else size for size in dims]


def _load(content, *blocks):
    header, graph = _parse(content)
    if blocks:  # aclmdlLoadFromFileWithMem.md
        work, weights = blocks[:2], blocks[2:]
        _need(not header["free"], 145000, "its shapes are not determined")
        _need(work[1] >= header["work"] and weights[1] >= header["weights"], 145000, "a block is too small")
        _need(work[0] % 64 == weights[0] % 64 == 0, 145000, "a block is not aligned")
        others = [each.weights for each in device.models.values()]
        _need(_apart([work, weights, *others]), 145000, "blocks overlap")
        _span(*work)
    else:
        start = _allocate(header["work"] + header["weights"])
        work, weights = (start, header["work"]), (start + header["work"], header["weights"])
    number = next(_numbers)
    _span(*weights)[:] = number % 200
    device.models[number] = _described(header, graph)
    vars(device.models[number]).update(work=work, weights=weights, context=_thread.context, is_managed=not blocks)
    return number


def _described(header, graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options)
    gears = [[each] for each in header["batches"]] + header["sizes"]
    largest = max(gears, key=np.prod, default=[])
    inputs, outputs = [], []
    for each in session.get_inputs():
        dims = [size if isinstance(size, int) else -1 for size in each.shape]
        inputs.append(_slot(each.name, each.type, dims, _at(dims, largest)))
    for index, each in enumerate(session.get_outputs()):
        dims = _at([size if isinstance(size, int) else -1 for size in each.shape], largest)
        outputs.append(_slot(f"Node_{index}:0:{each.name}", each.type, dims, dims))
    if gears:
        inputs.append(_slot(_GEAR, "tensor(int64)", [1], [1]))
    return SimpleNamespace(**header, session=session, inputs=inputs, outputs=outputs, current=None)


@_status(0)
def _load_from_file(path):
    return _load(_file(path))


@_status(0)
def _load_from_mem(address, nbytes):
    return _load(_buffer(address, nbytes))


@_status(0)
def _load_from_file_with_mem(path, *blocks):
    return _load(_file(path), *blocks)


@_status(0)
def _load_from_mem_with_mem(address, nbytes, *blocks):
    return _load(_buffer(address, nbytes), *blocks)


def _model(number):
    _need(number in device.models, 145003, "no such model")
    _need(
        device.models[number].context == _thread.context, 107002, "it was loaded in another context"
    )  # aclmdlExecute.md
    return device.models[number]


@_status()
def _unload(number):
    if _model(number).is_managed:
        del device.memory[device.models[number].work[0]]
    del device.models[number]


def _create(table, value):
    getattr(device, table)[number := next(_numbers)] = value
    return number


@_status()
def _get_desc(desc, number):
    device.descs[desc] = _model(number)


@_status()
def _get_desc_from_file(desc, path):
    device.descs[desc] = _described(*_parse(_file(path)))


@_status(context=False)
def _destroy_desc(desc):
    _need(desc in device.descs, 100000, "no such desc")
    del device.descs[desc]


@_status(0, context=False)
def _add_dataset_buffer(dataset, buffer):
    device.datasets[dataset].buffers.append(buffer)
    return dataset


@_status(context=False)
def destroy_data_buffer(buffer):
    _need(device.buffers.pop(buffer, None), 100000, "no such buffer")


@_status(context=False)
def _destroy_dataset(dataset):
    _need(not any(each in device.buffers for each in device.datasets[dataset].buffers), 100000, "buffers come first")
    del device.datasets[dataset]


def _set_gear(number, dataset, index, gear, gears):
    _need(_model(number).inputs[index].name == _GEAR, 100000, "that is not the gear's input")
    _need(gear in gears, 145013, "no such gear")
    device.datasets[dataset].gear = gear


@_status()
def _set_dynamic_batch_size(number, dataset, index, batch):
    _set_gear(number, dataset, index, [batch], [[each] for each in _model(number).batches])


@_status()
def _set_dynamic_hw_size(number, dataset, index, height, width):
    _set_gear(number, dataset, index, [height, width], _model(number).sizes)


@_status(0)
def _set_dataset_tensor_desc(dataset, desc, index):
    device.datasets[dataset].shapes[index] = device.tensor_descs[desc]
    return dataset


@_status()
def _execute(number, given, made):
    _run(number, given, made)


@_status()
def _execute_async(number, given, made, stream):
    """Nothing has run until the stream is waited for (aclmdlExecuteAsync.md)."""
    _need(stream in device.streams, 107000, "no such stream")
    device.streams[stream].append((number, given, made))


def _run(number, given, made):
    model, given, made = _model(number), device.datasets[given], device.datasets[made]
    inputs, outputs = ([device.buffers[each] for each in side.buffers] for side in (given, made))
    for buffers, slots, code in ((inputs, model.inputs, 100017), (outputs, model.outputs, 100018)):
        _need(len(buffers) == len(slots), code, "a wrong number of buffers")
        for (address, nbytes), slot in zip(buffers, slots, strict=True):
            _need(nbytes >= slot.nbytes and address % 64 == 0, code, f"{slot.name} is too small, or not aligned")
    _need(given.gear or not (model.batches or model.sizes), 145000, "no gear is set")
    touched = [(address, nbytes + 32) for address, nbytes in {*map(tuple, inputs), *map(tuple, outputs)} if address]
    _need(_apart([*touched, model.work, model.weights]), 507015, "buffers overlap, or lack their padding")
    _need((_span(*model.weights) == number % 200).all(), 507011, "its weights were overwritten")
    _span(*model.work)[:] = 0xFF
    feed = {}
    for index, slot in enumerate(model.inputs):
        if slot.name != _GEAR:
            shape = given.shapes.get(index) or _at(slot.dims, given.gear or [])
            _need(-1 not in shape, 145000, "an input's shape is not set")
            dtype = np.dtype(_DTYPES[slot.code])
            feed[slot.name] = _span(inputs[index][0], int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)
    results = model.session.run(None, feed)
    for index, (buffer, result) in enumerate(zip(outputs, results, strict=True)):
        if not buffer[0]:
            buffer[:] = _allocate(result.nbytes), result.nbytes
        _need(result.nbytes <= buffer[1], 100018, "an output does not fit")
        _span(buffer[0], result.nbytes)[:] = result.ravel().view(np.uint8)
        made.shapes[index] = list(result.shape)
    model.current = made.shapes


def _dims(dims):
    return {"name": "", "dimCount": len(dims), "dims": list(dims)}


@_status({})
def _get_input_dims(desc, index):
    """With static AIPP on YUV420, this is the picture's shape, and not its buffer's (aclmdlGetInputDimsV2.md)."""
    dims = device.descs[desc].inputs[index].dims
    return _dims([dims[0], dims[1] * 2 // 3, dims[2], 3] if device.descs[desc].yuv else dims)


@_status({})
def _get_input_dims_v2(desc, index):
    return _dims(device.descs[desc].inputs[index].dims)


@_status({})
def _get_output_dims(desc, index):
    return _dims(device.descs[desc].outputs[index].dims)


@_status({})
def _get_cur_output_dims(desc, index):
    _need(device.descs[desc].current, 145000, "it has not run")  # aclmdlGetDescFromFile.md
    return _dims(device.descs[desc].current[index])


@_status({})
def _get_dynamic_batch(desc):
    return {"batchCount": len(device.descs[desc].batches), "batch": device.descs[desc].batches}


@_status({})
def _get_dynamic_hw(desc, index):
    _need(index == -1, 100000, "the index is reserved")
    return {"hwCount": len(device.descs[desc].sizes), "hw": device.descs[desc].sizes}


@_status(0)
def get_tensor_desc_dim_v2(desc, axis):
    return device.datasets[desc[0]].shapes[desc[1]][axis]


def get_tensor_desc_num_dims(desc):
    return len(device.datasets[desc[0]].shapes[desc[1]])


def create_tensor_desc(code, dims, layout):
    assert code in _DTYPES and layout == 2
    return _create("tensor_descs", dims)


def destroy_tensor_desc(desc):
    del device.tensor_descs[desc]


def create_data_buffer(address, nbytes):
    return _create("buffers", [address, nbytes])


def get_data_buffer_addr(buffer):
    return device.buffers[buffer][0]


def get_data_buffer_size(buffer):
    return device.buffers[buffer][1]


def _namespace(names, **more):
    return SimpleNamespace(**{name: globals()[f"_{name}"] for name in names.split()}, **more)


def _getters(side):
    def slots(desc):
        return getattr(device.descs[desc], f"{side}s")

    return {
        f"get_num_{side}s": lambda desc: len(slots(desc)),
        f"get_{side}_name_by_index": lambda desc, index: slots(desc)[index].name,
        f"get_{side}_size_by_index": lambda desc, index: slots(desc)[index].nbytes,
        f"get_{side}_data_type": lambda desc, index: slots(desc)[index].code,
        f"get_{side}_format": lambda desc, index: 2,
    }


rt = _namespace(
    "get_device_count set_device reset_device create_context set_context destroy_context get_run_mode get_mem_info "
    "malloc free malloc_host free_host memcpy memset create_stream destroy_stream synchronize_stream"
)
mdl = _namespace(
    "query_size query_size_from_mem load_from_file load_from_mem load_from_file_with_mem load_from_mem_with_mem unload "
    "get_desc destroy_desc add_dataset_buffer destroy_dataset set_dynamic_batch_size set_dynamic_hw_size execute "
    "set_dataset_tensor_desc get_input_dims get_output_dims get_cur_output_dims get_dynamic_batch get_dynamic_hw "
    "execute_async get_desc_from_file get_input_dims_v2",
    create_desc=lambda: _create("descs", None),
    create_dataset=lambda: _create("datasets", SimpleNamespace(buffers=[], gear=None, shapes={})),
    get_dataset_tensor_desc=lambda dataset, index: (dataset, index),
    **_getters("input"),
    **_getters("output"),
)
