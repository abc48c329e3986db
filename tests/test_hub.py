"""Real repositories on the hub, and a local stand-in for what they cannot show: gates, branches and outages."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from support import checkpoints
from tightrope.runtime.models.hub import fetch_file, fetch_model
from tightrope.schemas.errors import PipelineError

# In a child, since huggingface_hub reads its environment once.
CHILD = """
import json, sys
from pathlib import Path
from tightrope.runtime.models.hub import fetch_model
from tightrope.schemas.errors import PipelineError
try:
    model = fetch_model(sys.argv[1], Path(sys.argv[2]))
    report = {"path": str(model.path), "labels": model.labels, "commit": model.commit}
except PipelineError as error:
    report = {"error": str(error)}
status = Path("/proc/self/status")
report["status"] = status.read_text() if status.exists() else ""
print(json.dumps(report | {"imported": sorted({"pydantic", "onnxruntime", "hf_xet"} & set(sys.modules))}))
"""


def fetch_in_child(reference, tmp_path, **environment):
    folder = tmp_path / f"folder{len(list(tmp_path.iterdir()))}"
    folder.mkdir()
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")} | environment
    command = [sys.executable, "-c", CHILD, reference, folder]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.down:
            return None
        route = r"(/api/models)?/([^/]+/[^/]+)/(?:revision|resolve)/([^/]+)/?(.*)"
        match = re.fullmatch(route, urlsplit(self.path).path)
        if match is None or (match[1] and hub.bare):
            return self.refuse(404, "")
        listing, name, revision, file = match[1], match[2], unquote(match[3]), unquote(match[4])
        revision = next((each for each in hub.revisions if revision in (each, commit_of(each))), None)
        if name == "owner/gated" and not listing:
            return self.refuse(401, "GatedRepo")
        if name != "owner/model":
            return self.refuse(404, "RepoNotFound")
        if revision is None:
            return self.refuse(404, "RevisionNotFound")
        files = hub.revisions[revision]
        if listing:
            return self.reply(200, json.dumps({"id": name, "siblings": [{"rfilename": f} for f in files]}).encode(), {})
        if file not in files:
            return self.refuse(404, "EntryNotFound")
        hub.served.add(file)
        headers = {"X-Repo-Commit": commit_of(revision), "ETag": hashlib.sha1(files[file]).hexdigest()}
        return self.reply(200, files[file], headers)

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.reply(status, b"", {} if self.server.bare else {"X-Error-Code": code})

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    """Serves `revisions` as owner/model. `bare` is a mirror with no listings or error codes; `down` hangs up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.revisions, server.served, server.bare, server.down = {"main": {}}, set(), False, False
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        server.fetch = lambda reference, **environment: fetch_in_child(reference, tmp_path, **local, **environment)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def onnx_with_weights_in(location):
    """Adds [1, 2], which a Constant node keeps in another file."""
    tensor = numpy_helper.from_array(np.float32([1, 2]), "w")
    weights = tensor.raw_data
    onnx.external_data_helper.set_external_data(tensor, location, 0, len(weights))
    tensor.ClearField("raw_data")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]> g (float[2] x) => (float[2] y)'
        "{ w = Constant<value = float[2] {0, 0}>() y = Add(x, w) }"
    )
    model.graph.node[0].attribute[0].t.CopyFrom(tensor)
    return model.SerializeToString(), weights


def test_first_fetch_of_resnet18_is_small_and_then_works_offline(tmp_path):
    first = fetch_in_child("hf://timm/resnet18.a1_in1k", tmp_path)
    assert (len(first["labels"]), first["labels"][1]) == (1000, "goldfish, Carassius auratus")
    assert first["imported"] == []
    if sys.platform == "linux":
        assert int(re.search(r"VmHWM:\s*(\d+)", first["status"])[1]) < 110 * 1024
    again = fetch_in_child(f"hf://timm/resnet18.a1_in1k@{first['commit']}", tmp_path, HF_HUB_OFFLINE="1")
    images = {"pixel_values": np.zeros((2, 3, 64, 96), np.float32)}
    logits = [onnxruntime.InferenceSession(each["path"]).run(["logits"], images)[0] for each in (first, again)]
    assert logits[0].shape == (2, 1000)
    np.testing.assert_array_equal(*logits)


@pytest.mark.slow
def test_a_repository_with_onnx_is_used_as_it_is(tmp_path):
    model = fetch_model("hf://Xenova/all-MiniLM-L6-v2", tmp_path)
    assert model.path == fetch_file("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").resolve()
    assert (model.weights_folder, len(model.commit), list(tmp_path.iterdir())) == (model.path.parent, 40, [])
    assert "input_ids" in [each.name for each in onnxruntime.InferenceSession(model.path).get_inputs()]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("hf://resnet18", "hf://owner/repository"),
        ("hf://timm/resnet18.a1_in1k", "name a file"),
        ("hf://timm/resnet18.a1_in1k/confg.json", "no confg.json; did you mean 'config.json'"),
    ],
)
def test_a_wrong_file_reference_is_explained(reference, message):
    with pytest.raises(PipelineError, match=message):
        fetch_file(reference)


@pytest.mark.parametrize("location", ["model.onnx_data", "weights/first.bin"])
def test_external_weights_are_gathered_as_real_files(hub, location):
    model, weights = onnx_with_weights_in(location)
    hub.revisions["main"] = {"onnx/model.onnx": model, f"onnx/{location}": weights}
    hub.revisions["main"]["config.json"] = b'{"id2label": {"0": "no", "1": "yes"}}'
    report = hub.fetch("hf://owner/model")
    assert report["labels"] == ["no", "yes"]
    assert not (Path(report["path"]).parent / location).is_symlink()
    assert onnxruntime.InferenceSession(report["path"]).run(None, {"x": np.float32([1, 1])})[0].tolist() == [2, 3]


def test_weights_outside_the_folder_are_refused(hub):
    model, weights = onnx_with_weights_in("../weights")
    hub.revisions["main"] = {"onnx/other.onnx": model, "weights": weights}
    assert "outside its folder" in hub.fetch("hf://owner/model/onnx/other.onnx")["error"]


@pytest.mark.parametrize("bare", [False, True])
def test_a_sharded_revision_outlives_the_hub(hub, bare):
    hub.bare, hub.revisions["refs/pr/1"] = bare, checkpoints.checkpoint_files(*checkpoints.vit(), shards=2)
    online = hub.fetch("hf://owner/model@refs/pr/1")
    hub.down = True
    offline = hub.fetch("hf://owner/model@refs/pr/1")
    assert online["commit"] == offline["commit"] == commit_of("refs/pr/1")
    assert Path(online["path"]).read_bytes() == Path(offline["path"]).read_bytes()


def test_another_architecture_is_refused_before_its_weights_come(hub):
    config = b'{"architectures": ["MambaModel"]}'
    hub.revisions["main"] = {"config.json": config, "model.safetensors": b"x", "onnx/int8.onnx": b"x"}
    error = hub.fetch("hf://owner/model")["error"]
    assert "optimum-cli export onnx --model owner/model" in error
    assert "hf://owner/model/onnx/int8.onnx" in error
    assert hub.served == {"config.json"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "state", "message"),
    [
        ("hf://owner/other", {}, "no repository 'owner/other'"),
        ("hf://owner/other", {"bare": True}, "the hub answered 404"),
        ("hf://owner/gated", {}, "is gated"),
        ("hf://owner/model@v9", {}, "no branch, tag or commit 'v9'"),
        ("hf://owner/model/a.onnx", {}, "has no a.onnx"),
        ("hf://owner/model/a.bin", {}, "must end in .onnx or .safetensors"),
        ("hf://owner/model", {"down": True}, "cannot be reached"),
    ],
)
def test_what_the_hub_lacks_is_explained(hub, reference, state, message):
    vars(hub).update(state)
    error = hub.fetch(reference)["error"]
    assert error.startswith(f"{reference}: ")
    assert message in error


def test_offline_with_an_empty_cache_says_so(hub):
    assert "HF_HUB_OFFLINE is set" in hub.fetch("hf://owner/model", HF_HUB_OFFLINE="1")["error"]
