"""The methods that a recipe can name."""

from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from ..data_prep.errors import UserError, did_you_mean
from ..data_prep.plugins import is_plugin, load_plugin
from .memory.mann import MANN
from .memory.memory_matching import MemoryMatching
from .method import Method, MethodSettings
from .metric.deepemd import DeepEMD
from .metric.dn4 import DN4
from .metric.feat import FEAT
from .metric.frn import FRN
from .metric.matching import Matching
from .metric.protonet import ProtoNet
from .metric.relation import Relation
from .metric.semi_supervised import SemiSupervisedProtoNet
from .metric.shot_free import ShotFree
from .metric.siamese import Siamese
from .optimisation.anil import ANIL
from .optimisation.imaml import IMAML
from .optimisation.leo import LEO
from .optimisation.lstm_learner import LSTMLearner
from .optimisation.maml import FOMAML, MAML
from .optimisation.maml_plus import MAMLPlus
from .optimisation.meta_sgd import MetaSGD
from .optimisation.mt_net import MTNet
from .optimisation.r2d2 import R2D2
from .optimisation.reptile import Reptile
from .semantic.clip_heads import CoOp, TipAdapter, ZeroShotCLIP
from .semantic.modulation import SemanticModulation
from .semantic.zero_shot import ZeroShotProtoNet
from .transductive.bd_cspn import BDCSPN
from .transductive.label_propagation import LabelPropagation
from .transductive.laplacian_shot import LaplacianShot
from .transductive.pt_map import PTMAP
from .transductive.tim import TIM, AlphaTIM
from .transductive.tpn import TPN
from .transfer.aggregate import Aggregate
from .transfer.auto import Auto
from .transfer.heads import RFS, Baseline, BaselinePlus
from .transfer.meta_baseline import MetaBaseline
from .transfer.neighbours import KNN, SimpleShot
from .transfer.tuning import PMF, Finetune

_BUILT_IN: list[type[Method]] = [
    *(ProtoNet, SemiSupervisedProtoNet, Siamese, Matching, Relation, DeepEMD, FRN, DN4, FEAT),
    *(ShotFree, MAML, FOMAML, MAMLPlus, MetaSGD, ANIL, IMAML, Reptile, MTNet, LSTMLearner, LEO),
    *(R2D2, MANN, MemoryMatching, TPN, LabelPropagation, PTMAP, TIM, AlphaTIM, LaplacianShot),
    *(BDCSPN, Baseline, BaselinePlus, SimpleShot, KNN, RFS, MetaBaseline, Finetune, PMF, Aggregate),
    *(Auto, ZeroShotProtoNet, SemanticModulation, ZeroShotCLIP, TipAdapter, CoOp),
]
METHODS = {method.Settings.model_fields["name"].default: method for method in _BUILT_IN}


def find_method(name: str) -> type[Method]:
    """A built-in method, or the user's own as MODULE:CLASS."""
    if is_plugin(name):
        found = load_plugin(name)
        if not (isinstance(found, type) and issubclass(found, Method)):
            raise UserError(f"'{name}' is not a subclass of metashot.methods.method.Method.")
        return found
    if name not in METHODS:
        raise UserError(f"There is no method '{name}'. {did_you_mean(name, METHODS)}")
    return METHODS[name]


def _own_settings(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return find_method(str(values.get("name", "protonet"))).Settings.model_validate(values)


AnyMethodSettings = Annotated[SerializeAsAny[MethodSettings], BeforeValidator(_own_settings)]
"""A field that is checked against the settings of whichever method it names."""


def list_methods() -> list[dict[str, Any]]:
    """Each method's name, family, space and summary, and whether its defaults are transductive."""
    return [
        {
            "name": name,
            "family": method.family,
            "transductive": method.is_transductive(method.Settings(name=name)),
            "sweep_space": method.sweep_space,
            "summary": (method.__doc__ or "").partition("\n")[0],
        }
        for name, method in METHODS.items()
    ]
