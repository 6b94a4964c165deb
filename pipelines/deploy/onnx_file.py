"""Export a classifier as one ONNX file, and check it against the original."""

import json
import logging
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data_prep.errors import UserError, first_line
from ...data_prep.files import Place, place, staged_file
from .classifier import Classifier
from .examples import as_images, device_of

TOLERANCE = 1e-4
_PROBES = 5


class _Whole(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.method, self._classifier = classifier.model.method, classifier

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if not self.method.adapts_backbone:
            inputs = self.method.backbone(as_images(inputs))
        return self._classifier.outputs(inputs)


def export_onnx(classifier: Classifier | str | Place, file: str | Place) -> float:
    """It returns the largest difference of a probability, on inputs that it makes up."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("Export needs an extra. Run: pip install 'metashot[onnx]'")
    if not str(file).lower().endswith(".onnx"):
        raise UserError(f"{file} does not end in .onnx. Give the name of the file to write.")
    if not isinstance(classifier, Classifier):
        classifier = Classifier.load(classifier, "cpu")
    elif device_of(classifier.model.method).type != "cpu":
        classifier = classifier.on_cpu()
    card, method = classifier.model.card, classifier.model.method
    if method.transductive or card.backbone.precision == "bfloat16":
        reason = "is transductive" if method.transductive else "runs in bfloat16"
        remedy = "method.name=protonet" if method.transductive else "backbone.precision=float32"
        raise UserError(f"This classifier {reason}. To export it, adapt with --set {remedy}.")
    whole, probes = _Whole(classifier).eval(), _probes(classifier)
    with torch.no_grad():
        expected = whole(probes)[0].numpy()  # It also adapts, which the graph must not.
    name = "features" if card.preprocessing.vectors else "images"
    try:
        program = _traced(whole, probes[:2], name)
        program.model.metadata_props.update(_metadata(classifier))
        with staged_file(place(file)) as staging:
            program.save(staging, external_data=False)
            difference = float(abs(_run(staging, name, probes) - expected).max())
            if not difference <= TOLERANCE:
                raise ValueError(f"its probabilities would differ by {difference:.1g}")
    except (UserError, OSError):
        raise
    except Exception as error:  # The exporter and the runtime have many error types.
        cause = first_line(error.__cause__ or error)[:200]
        raise UserError(
            f"{card.method.name} on {card.backbone.name} cannot be exported as ONNX ({cause}). "
            "Log it as an MLflow model with --register NAME, which serves every method."
        ) from error
    return difference


def _traced(whole: _Whole, example: Tensor, name: str) -> Any:
    for noisy in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    quiet = StringIO()
    with redirect_stderr(quiet), redirect_stdout(quiet), torch.no_grad():
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        exported = torch.export.export(whole, (example,), dynamic_shapes=shapes)
        outputs = ["probabilities", "familiar"]
        program: Any = torch.onnx.export(exported, input_names=[name], output_names=outputs)
    # The exporter notes each operation's source file, which would ship this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    return program


def _probes(classifier: Classifier) -> Tensor:
    """Smooth noise. Vectors lie between the examples, where those are kept as they came."""
    given, random = classifier.model.card.preprocessing, torch.Generator().manual_seed(0)
    if given.vectors:
        if classifier.model.card.backbone.name != "identity":
            return torch.randn(_PROBES, given.size, generator=random)
        examples = classifier.examples.inputs
        return examples[torch.randint(len(examples), (2, _PROBES), generator=random)].mean(0)
    coarse = torch.rand(_PROBES, 3, 7, 7, generator=random)
    smooth = F.interpolate(coarse, (given.size, given.size), mode="bilinear")
    return (255 * smooth).byte().movedim(1, -1).contiguous()


def _metadata(classifier: Classifier) -> dict[str, str]:
    given = classifier.model.card.preprocessing
    about = {"columns": json.dumps(given.columns)}
    if not given.vectors:
        about = {"size": str(given.size), "resize": given.resize}
    return {"classes": json.dumps(classifier.classes), **about}


def _run(file: Path, name: str, inputs: Tensor) -> Any:
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return session.run(["probabilities"], {name: inputs.numpy()})[0]
