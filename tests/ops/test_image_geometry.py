import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image as pillow

from tightrope.nodes.base import Context, Mismatch
from tightrope.nodes.imaging.photo import open_photo
from tightrope.nodes.ops.align import Align
from tightrope.nodes.ops.center_crop import CenterCrop
from tightrope.nodes.ops.crop import Crop
from tightrope.nodes.ops.decode import Decode
from tightrope.nodes.ops.letterbox import Letterbox
from tightrope.nodes.ops.normalize import Normalize
from tightrope.nodes.ops.pad import Pad
from tightrope.nodes.ops.resize import Resize
from tightrope.nodes.ops.rotate import Rotate
from tightrope.schemas.errors import InputError
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import UNKNOWN, ImageType, ListType, NumberType, PhotoType, RecordType, TensorType
from tightrope.schemas.values import Frame, Image, Record, type_of

FILTERS = {
    "nearest": (pillow.Resampling.NEAREST, cv2.INTER_NEAREST),
    "bilinear": (pillow.Resampling.BILINEAR, cv2.INTER_LINEAR),
    "bicubic": (pillow.Resampling.BICUBIC, cv2.INTER_CUBIC),
    "area": (pillow.Resampling.BOX, cv2.INTER_AREA),
    "lanczos": (pillow.Resampling.LANCZOS, cv2.INTER_LANCZOS4),
}
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
lengths = st.integers(1, 700)


def image_of(pixels):
    return Image(np.ascontiguousarray(pixels, np.uint8), Frame.of_original(*pixels.shape[:2]))


def noise(height, width):
    return image_of(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def run(op, value, *others):
    result = op.run(value, *others)
    assert op.contract(type_of(value), *map(type_of, others)).output in (type_of(result), ImageType())
    assert op.cost(value, *others) >= type_of(result).nbytes
    array = np.asarray(result)
    assert array.flags.c_contiguous and array.base is None
    return result


def distance(a, b):
    return np.abs(np.asarray(a, int) - np.asarray(b, int)).max()


@seeded
@given(lengths, lengths, lengths, lengths, st.sampled_from(list(FILTERS)))
def test_resize_agrees_with_pillow_and_with_opencv(height, width, rows, columns, name):
    image, (of_pillow, of_opencv) = noise(height, width), FILTERS[name]
    expected = pillow.fromarray(image.pixels).resize((columns, rows), of_pillow)
    assert distance(run(Resize(size=[rows, columns], filter=name), image), expected) <= 2
    expected = cv2.resize(image.pixels, (columns, rows), interpolation=of_opencv)
    assert distance(run(Resize(size=[rows, columns], filter=name, antialias=False), image), expected) == 0


@pytest.mark.parametrize(("options", "level"), [({}, 53), ({"antialias": False}, 0), ({"filter": "area"}, 64)])
def test_a_row_shrunk_to_one_pixel(options, level):
    row = image_of(np.repeat(np.array([[[0], [0], [0], [255]]]), 3, axis=2))
    assert run(Resize(size=1, **options), row).pixels.tolist() == [[[level] * 3]]


@pytest.mark.parametrize(
    ("options", "source", "expected"),
    [
        ({"short_side": 235}, (333, 500), (235, 352)),
        ({"short_side": 800, "max_side": 1333}, (100, 400), (333, 1333)),
        ({"max_side": 100}, (30, 50), (30, 50)),
        ({"height": 48, "max_width": 192}, (10, 500), (48, 192)),
        ({"height": 48, "multiple": 32}, (24, 100), (48, 192)),
        ({"short_side": 736, "max_scale": 2, "multiple": 32}, (11, 65), (32, 128)),
        ({"max_pixels": 10_000}, (400, 100), (200, 50)),
    ],
)
def test_resize_sizes(options, source, expected):
    assert Resize(**options).contract(ImageType(*source)).output == ImageType(*expected)


@seeded
@given(st.integers(1, 30_000), st.integers(1, 30_000), st.integers(1024, 10**6), st.integers(32, 3000))
def test_rounding_never_passes_a_limit(height, width, max_pixels, max_side):
    op = Resize(short_side=736, max_pixels=max_pixels, max_side=max_side, multiple=32)
    output = op.contract(ImageType(height, width)).output
    assert output.height * output.width <= max_pixels
    assert all(32 <= side <= max_side and side % 32 == 0 for side in (output.height, output.width))


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (Resize, {}, "needs `size`"),
        (Resize, {"size": 8, "short_side": 8}, "cannot be used together"),
        (Resize, {"size": [1, 2, 3]}, r"\[height, width\] or"),
        (Resize, {"max_side": 8, "multiple": 32}, "at least 32"),
        (Normalize, {"std": [1, 0, 1]}, "must not be 0"),
        (Normalize, {"mean": [1, 2]}, "3 channels"),
        (Pad, {}, "needs `size`"),
        (Pad, {"widths": [8], "width": 4}, "alone"),
    ],
)
def test_bad_parameters_are_explained(op, options, message):
    with pytest.raises(ValueError, match=message):
        op(**options)


@pytest.mark.parametrize("op", [Resize, CenterCrop, Letterbox])
def test_a_size_like_a_models(op):
    shapes = {"first": (1, 3, 20, 30), "last": (None, 20, 30, 3), "free": (1, 3, None, None)}
    context = Context(None, {name: Signature({"x": TensorType("float32", s)}, {}) for name, s in shapes.items()}, None)
    for name in ("first", "last"):
        assert op(size={"like": name}).bind(context).contract(UNKNOWN).output == ImageType(20, 30)
    for name, message in (("free", "fixes no image size"), ("frist", "did you mean 'first'")):
        with pytest.raises(ValueError, match=message):
            op(size={"like": name}).bind(context)


def test_vague_types_give_every_side_that_is_known():
    assert Resize(height=48, max_width=192).contract(ImageType()).output == ImageType(48, None)
    assert Rotate(degrees=90).contract(ImageType(48, None)).output == ImageType(None, 48)
    tensor = Normalize().contract(ImageType(48, None)).output
    assert Pad(widths=[192]).contract(tensor).output == TensorType("float32", (1, 3, 48, 192))
    assert Pad(widths=[192, 320]).contract(tensor).output == tensor
    with pytest.raises(Mismatch, match="decode"):
        Resize(size=8).contract(PhotoType())


@seeded
@given(lengths, lengths, st.integers(8, 40), st.sampled_from(["bilinear", "bicubic", "lanczos"]), st.none() | lengths)
def test_fusing_keeps_the_result(height, width, side, name, max_side):
    photo = open_photo(noise(height, width).pixels)
    decode, resize, crop = Decode(max_side=max_side), Resize(short_side=side + 3, filter=name), CenterCrop(size=side)
    expected, fused = crop.run(resize.run(decode.run(photo))), run(decode.fuse(resize).fuse(crop), photo)
    assert distance(fused, expected) <= 2
    assert np.allclose(fused.frame.to_original, expected.frame.to_original)


@seeded
@given(lengths, lengths, st.sampled_from([9, 40, 300]), st.sampled_from(["nchw", "nhwc"]), st.booleans())
def test_fusing_normalize_gives_the_same_tensor(height, width, side, layout, crops):
    photo = open_photo(noise(height, width).pixels)
    resize = Decode().fuse(Resize(size=[side + 3, side], filter="bicubic"))
    resize = resize.fuse(CenterCrop(size=side)) if crops else resize
    normalize = Normalize(mean=[0.1, 0.2, 0.3], channels="bgr", layout=layout)
    assert np.array_equal(run(resize.fuse(normalize), photo), normalize.run(resize.run(photo)))


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("shape", [(10, 10_000), (10_000, 10)])
def test_a_thin_image_needs_no_huge_intermediate(shape, antialias):
    fused = Resize(short_side=256, antialias=antialias).fuse(CenterCrop(size=224))
    assert run(fused, noise(*shape)).type == ImageType(224, 224)
    assert fused.cost(noise(*shape)) < 3 << 20


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("shape", "levels"), [((300, 401), 0), ((224, 224), 0), ((10, 701), 8)])
def test_fusing_keeps_opencvs_result(shape, levels, name):
    image, resize, crop = noise(*shape), Resize(short_side=256, filter=name, antialias=False), CenterCrop(size=224)
    expected, fused = crop.run(resize.run(image)), run(resize.fuse(crop), image)
    assert distance(fused, expected) <= levels
    assert np.allclose(fused.frame.to_original, expected.frame.to_original)


def test_center_crop_rounds_as_torchvision_and_refuses_a_small_image():
    image = noise(7, 5)
    assert np.array_equal(run(CenterCrop(size=4), image), image.pixels[2:6, 0:4])
    with pytest.raises(InputError, match="cannot cut 6x6 from a 7x5"):
        CenterCrop(size=6).run(image)
    with pytest.raises(Mismatch, match="cannot cut"):
        Resize(size=4).fuse(CenterCrop(size=6)).contract(image.type)


@pytest.mark.parametrize("antialias", [True, False])
def test_letterbox_maps_back_through_the_padding_that_it_applied(antialias):
    boxed = run(Letterbox(size=1280, antialias=antialias), image_of(np.full((1571, 3775, 3), 9, np.uint8)))
    assert (
        (boxed.pixels[373:906] == 9).all() and (boxed.pixels[:373] == 114).all() and (boxed.pixels[906:] == 114).all()
    )
    assert np.allclose(boxed.frame.locate(np.array([[0, 373], [1280, 906]])), [[0, 0], [3775, 1571]])
    tall = run(Letterbox(size=8, fill="red", anchor="top_left", antialias=antialias), image_of(np.full((4, 2, 3), 9)))
    assert (tall.pixels[:, :4] == 9).all() and (tall.pixels[:, 4:] == (255, 0, 0)).all()


def test_normalize_layouts_and_types():
    image, mean = noise(300, 301), np.array([104, 117, 123])
    expected = (image.pixels[None, ..., ::-1] - mean) / 0.7
    options = {"scale": 1, "mean": mean.tolist(), "std": 0.7, "channels": "bgr"}
    assert np.array_equal(run(Normalize(**options), image), expected.astype(np.float32).transpose(0, 3, 1, 2))
    quantised = run(Normalize(**options, layout="nhwc", dtype="int8"), image)
    assert np.array_equal(quantised, np.rint(expected).clip(-128, 127))


def test_normalize_to_gray():
    image = noise(300, 301)
    luma = image.pixels @ [0.299, 0.587, 0.114]
    for layout, shape in (("nchw", (1, 1, 300, 301)), ("nhwc", (1, 300, 301, 1))):
        tensor = run(Normalize(channels="gray", scale=1, mean=10, std=2, layout=layout), image)
        assert tensor.shape == shape and np.abs(tensor.squeeze() - (luma - 10) / 2).max() <= 0.26
    with pytest.raises(ValueError, match="one number each"):
        Normalize(channels="gray", mean=[1, 2, 3])


def test_pad_tensors():
    tensor = np.ones((1, 3, 4, 5), np.float32)
    padded = run(Pad(widths=[16, 4, 8], fill=-0.5), tensor)
    assert padded.shape == (1, 3, 4, 8) and (padded[..., :5] == 1).all() and (padded[..., 5:] == -0.5).all()
    assert run(Pad(multiple=8, layout="nhwc"), tensor).shape == (1, 8, 8, 5)
    assert run(Pad(multiple=4, anchor="center"), np.ones((1, 2), np.int64)).tolist() == [[0, 1, 1, 0]]
    with pytest.raises(InputError, match="at most 4, not 5"):
        Pad(widths=[4]).run(tensor)
    with pytest.raises(Mismatch, match="can hold"):
        Pad(width=9, fill=-1).contract(TensorType("uint8"))


@pytest.mark.parametrize("quarters", range(-2, 6))
def test_quarter_turns_are_exact(quarters):
    image = noise(3, 5)
    assert np.array_equal(run(Rotate(degrees=90 * quarters), image), np.rot90(image.pixels, quarters))


def test_other_angles_turn_the_same_way():
    image = noise(3, 5)
    assert np.allclose(*(Rotate(degrees=each).run(image).frame.to_original[:2, :2] for each in (90, 90.001)), atol=1e-3)


def test_boxes_are_clipped_to_the_picture():
    image = noise(10, 10)
    for box in ([2, -2, 6, 5], np.float32([2, -2, 6, 5]), Record(box=[2.2, -2, 5.9, 5], score=1)):
        assert np.array_equal(run(Crop(), image, box), image.pixels[:5, 2:6])
    assert run(Crop(), image, [3.1, 3.1, 3.2, 3.2]).type == ImageType(1, 1)
    assert np.array_equal(run(Crop(margin=0.5), image, [4, 4, 6, 6]), image.pixels[3:7, 3:7])
    assert np.array_equal(run(Crop(), Pad(size=20, anchor="center").run(image), [-5, -5, 99, 99]), image)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([12, 0, 15, 5], "off the picture"),
        ([6, 6, 2, 2], "empty"),
        ([[0, 0], [1, 1], [2, 2], [3, 3]], "empty"),
        ([[20, 0], [30, 0], [30, 5], [20, 5]], "off the picture"),
        ([0, 0, float("nan"), 5], "not finite"),
        ([1, 2, 3], "must be"),
        (Record(score=1), "must be"),
    ],
)
def test_a_bad_box_fails_the_item(box, message):
    with pytest.raises(InputError, match=message):
        Crop().run(noise(10, 10), box)


@pytest.mark.parametrize("box", [ListType(RecordType({"box": UNKNOWN})), RecordType({"score": UNKNOWN}), NumberType()])
def test_what_is_no_box_is_found_when_checking(box):
    with pytest.raises(Mismatch) as caught:
        Crop().contract(ImageType(), box)
    assert caught.value.port == "box"


def test_quads_are_straightened_and_tall_crops_turned():
    image = noise(40, 40)
    for box in ([2, 3, 8, 23], [[2, 3], [8, 3], [8, 23], [2, 23]]):
        assert np.array_equal(run(Crop(), image, box), image.pixels[3:23, 2:8])
        assert np.array_equal(run(Crop(turn_tall=True), image, box), np.rot90(image.pixels[3:23, 2:8]))
    quad = [[5, 8], [33, 2], [30, 25], [9, 18]]
    frame = run(Crop(), image, Record(quad=quad)).frame
    assert np.allclose(frame.locate(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (frame.width, frame.height)), quad)
    assert run(Crop(), image, [[0, 0], [10, 0], [20, 0], [5, 9]]).pixels.any()


def test_align_brings_the_landmarks_to_the_template():
    template = np.array([[38.3, 51.7], [73.5, 51.5], [56.0, 71.7], [41.5, 92.4], [70.7, 92.2]])
    landmarks = template @ np.array([[1.2, 0.5], [-0.5, 1.2]]) + (70, 5)
    image = Resize(size=150).run(noise(300, 300))
    for side in (112, 224):
        face = run(Align(size=side), image, Record(landmarks=landmarks))
        assert np.allclose(face.frame.find(landmarks), template * side / 112, atol=0.2)
    with pytest.raises(InputError, match="one place"):
        Align().run(image, np.ones((5, 2)))


BLUE = (0, 0, 255)
sizes = st.tuples(st.integers(60, 300), st.integers(60, 300))
anchors = st.sampled_from(["center", "top_left"])
steps = st.one_of(
    st.tuples(st.builds(Resize, size=sizes, antialias=st.booleans())),
    st.tuples(st.builds(Decode, max_side=st.integers(100, 300))),
    st.tuples(st.builds(Letterbox, size=sizes, anchor=anchors, fill=st.just(BLUE))),
    st.tuples(st.builds(Pad, size=sizes, anchor=anchors, fill=st.just(BLUE))),
    st.tuples(st.builds(Rotate, degrees=st.sampled_from([90, 180, 270, 17, -130]), fill=st.just(BLUE))),
    st.tuples(
        st.builds(Crop, turn_tall=st.booleans()),
        st.sampled_from([[60, 30, 170, 220], [[75, 75], [160, 65], [165, 180], [85, 190]]]),
    ),
    st.tuples(st.just(Align(template=[[30, 40], [80, 60]], fill=BLUE)), st.just([[90, 120], [170, 110]])),
)


@settings(seeded, max_examples=150)
@given(st.lists(steps, min_size=1, max_size=4))
def test_after_any_chain_the_frame_says_where_each_pixel_came_from(chain):
    # Each pixel's red and green are its own x and y. Blue marks fill, and the edges, where filters are one-sided.
    y, x = np.mgrid[:256, :256]
    image = image_of(np.dstack([x, y, 255 * (np.maximum(abs(x - 128), abs(y - 128)) > 40)]))
    for op, *others in chain:
        image.pixels[[0, -1], :, 2] = image.pixels[:, [0, -1], 2] = 255  # A quad that leaves the picture repeats these.
        image = op.run(image, *others)
    image = CenterCrop(size=min(image.pixels.shape[:2])).run(image)
    near_blue = cv2.dilate(image.pixels[..., 2], np.ones((3, 3)))  # Sharp filters overshoot there.
    rows, columns = np.nonzero(near_blue == 0)
    error = image.frame.locate(np.column_stack([columns, rows]) + 0.5) - 0.5 - image.pixels[rows, columns, :2]
    assert image.pixels.shape[:2] == (image.frame.height, image.frame.width)
    assume(len(set(rows)) > 7 and len(set(columns)) > 7)  # The last crop can leave too little to average.
    assert np.percentile(abs(error), 90) < 2.5
    assert abs(error.mean(axis=0)).max() < 0.3 * (1 + len(chain))  # Every step rounds the levels.
