"""The built-in ops as classes, for a pipeline that is built in code: `NodeSpec(op=ops.Resize(size=224))`.

Each is imported on first use. The imports below are for editors and type checkers, and a test keeps them complete.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tightrope.nodes.registry import built_in_names, op_class

if TYPE_CHECKING:
    from tightrope.nodes.ops.align import Align as Align
    from tightrope.nodes.ops.argmax import Argmax as Argmax
    from tightrope.nodes.ops.cast import Cast as Cast
    from tightrope.nodes.ops.center_crop import CenterCrop as CenterCrop
    from tightrope.nodes.ops.crop import Crop as Crop
    from tightrope.nodes.ops.ctc_decode import CtcDecode as CtcDecode
    from tightrope.nodes.ops.decode import Decode as Decode
    from tightrope.nodes.ops.decode_audio import DecodeAudio as DecodeAudio
    from tightrope.nodes.ops.dequantize import Dequantize as Dequantize
    from tightrope.nodes.ops.detections import Detections as Detections
    from tightrope.nodes.ops.detokenize import Detokenize as Detokenize
    from tightrope.nodes.ops.entities import Entities as Entities
    from tightrope.nodes.ops.generate import Generate as Generate
    from tightrope.nodes.ops.infer import Infer as Infer
    from tightrope.nodes.ops.join import Join as Join
    from tightrope.nodes.ops.l2_normalize import L2Normalize as L2Normalize
    from tightrope.nodes.ops.letterbox import Letterbox as Letterbox
    from tightrope.nodes.ops.log_mel import LogMel as LogMel
    from tightrope.nodes.ops.mean import Mean as Mean
    from tightrope.nodes.ops.mean_pool import MeanPool as MeanPool
    from tightrope.nodes.ops.normalize import Normalize as Normalize
    from tightrope.nodes.ops.nv12 import Nv12 as Nv12
    from tightrope.nodes.ops.pad import Pad as Pad
    from tightrope.nodes.ops.phonemize import Phonemize as Phonemize
    from tightrope.nodes.ops.python import Python as Python
    from tightrope.nodes.ops.reshape import Reshape as Reshape
    from tightrope.nodes.ops.resize import Resize as Resize
    from tightrope.nodes.ops.rotate import Rotate as Rotate
    from tightrope.nodes.ops.sentences import Sentences as Sentences
    from tightrope.nodes.ops.sigmoid import Sigmoid as Sigmoid
    from tightrope.nodes.ops.slice import Slice as Slice
    from tightrope.nodes.ops.softmax import Softmax as Softmax
    from tightrope.nodes.ops.split_audio import SplitAudio as SplitAudio
    from tightrope.nodes.ops.text_boxes import TextBoxes as TextBoxes
    from tightrope.nodes.ops.threshold import Threshold as Threshold
    from tightrope.nodes.ops.to_audio import ToAudio as ToAudio
    from tightrope.nodes.ops.to_image import ToImage as ToImage
    from tightrope.nodes.ops.to_mask import ToMask as ToMask
    from tightrope.nodes.ops.tokenize import Tokenize as Tokenize
    from tightrope.nodes.ops.top_k import TopK as TopK
    from tightrope.nodes.ops.track import Track as Track
    from tightrope.nodes.ops.transcribe import Transcribe as Transcribe
    from tightrope.nodes.ops.transpose import Transpose as Transpose

_OP_NAMES = {name.title().replace("_", ""): name for name in built_in_names()}

if not TYPE_CHECKING:  # A type checker that saw these would accept any misspelt name, and could not read the list.
    __all__ = sorted(_OP_NAMES)

    def __getattr__(name: str) -> Any:
        if name not in _OP_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return op_class(_OP_NAMES[name], Path)

    def __dir__() -> list[str]:
        return __all__
