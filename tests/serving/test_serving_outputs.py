"""Requests for some of the outputs, and for pictures and masks as files."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from support import graphs
from support.servers import Server, need

pytestmark = pytest.mark.slow
PICTURES = """\
inputs: {photo: image}
models: {first: colours.onnx, second: halved.onnx}
nodes:
  rgb:     {op: decode}
  small:   {op: resize, size: [6, 8]}
  pixels:  {op: normalize}
  classes: {op: argmax, axis: 1}
  mask:    {op: to_mask}
  colours: {op: infer, model: first, in: pixels}
  halved:  {op: infer, model: second, in: pixels}
  listed:  {for_each: colours, outputs: {picture: small}}
outputs: [small, mask, colours, halved, listed]
"""


@pytest.fixture(scope="module")
def pictures(folder):
    need("grpc")
    (folder / "pictures.yaml").write_text(PICTURES)
    graphs.saved(graphs.scale(0.5, (1, 3, 6, 8)), folder / "halved.onnx")
    with Server(folder, "pictures.yaml", "--grpc-port", 0) as running:
        yield running


def request_for(photo, *outputs, **parameters):
    data = [base64.b64encode(photo.read_bytes()).decode()]
    inputs = [{"name": "photo", "datatype": "BYTES", "shape": [1], "data": data}]
    return {"inputs": inputs, "outputs": list(outputs), "parameters": parameters}


def pixels_of(png):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(png) if isinstance(png, str) else png))).tolist()


def test_a_request_for_one_output_loads_only_its_model(pictures, photo):
    def loads():
        series = 'tightrope_model_loads_total{{model="{}",pipeline="pictures"}}'
        return [pictures.metric(series.format(model)) for model in ("first", "second")]

    answer = pictures.call("/v2/models/pictures/infer", request_for(photo, {"name": "colours"})).json
    assert ([output["name"] for output in answer["outputs"]], loads()) == (["colours"], [1, 0])
    assert list(pictures.call("/run/pictures?outputs=halved", photo.read_bytes()).json["outputs"]) == ["halved"]
    assert loads() == [1, 1]
    assert "has no output 'pixels'" in pictures.call("/run/pictures?outputs=pixels", photo.read_bytes()).json["error"]


def test_pictures_and_masks_are_files_when_asked(pictures, photo):
    body = photo.read_bytes()
    plain = pictures.call("/run/pictures", body).json["outputs"]
    encoded = pictures.call("/run/pictures?encode=true", body).json["outputs"]
    assert pixels_of(encoded["small"]) == pixels_of(encoded["listed"][0]["picture"]) == plain["small"]
    assert (pixels_of(encoded["mask"]), encoded["halved"]) == (plain["mask"], plain["halved"])

    assert pixels_of(pictures.call("/run/pictures?outputs=mask", body, {"Accept": "image/png"}).body) == plain["mask"]
    assert pictures.call("/run/pictures", body, {"Accept": "image/png"}).status == 406

    request = request_for(photo, {"name": "mask"}, {"name": "listed"}, encode=True)
    mask, listed = pictures.call("/v2/models/pictures/infer", request).json["outputs"]
    assert pixels_of(mask["data"][0]) == plain["mask"]
    assert json.loads(listed["data"][0]) == encoded["listed"]

    triton = need("tritonclient.grpc")
    given = triton.InferInput("photo", [1], "BYTES")
    given.set_data_from_numpy(np.array([body], object))
    with triton.InferenceServerClient(pictures.grpc) as client:
        answer = client.infer("pictures", [given], parameters={"encode": True})
    assert pixels_of(answer.as_numpy("small")[0]) == plain["small"]
