"""Every `--model` choice."""

from ccformer.model.base import RankingModel
from ccformer.model.baselines.deepfm import DeepFM
from ccformer.model.baselines.din import DIN
from ccformer.model.baselines.dlrm import DLRM, KaggleDLRM
from ccformer.model.baselines.hstu import HSTU
from ccformer.model.baselines.mimn import MIMN
from ccformer.model.baselines.onetrans import OneTrans
from ccformer.model.baselines.sasrec import SASRec
from ccformer.model.baselines.stca import STCA
from ccformer.model.ccformer import CCFormer
from ccformer.model.config import ModelConfig

MODELS: dict[str, type[RankingModel]] = {
    "ccformer": CCFormer,
    "dlrm": DLRM,
    "dlrm-kaggle": KaggleDLRM,
    "hstu": HSTU,
    "onetrans": OneTrans,
    "stca": STCA,
    "din": DIN,
    "deepfm": DeepFM,
    "sasrec": SASRec,
    "mimn": MIMN,
}


def build_model(config: ModelConfig) -> RankingModel:
    return MODELS[config.model](config)
