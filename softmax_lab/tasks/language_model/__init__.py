"""Next-token prediction: any input layer, any body and any head."""

from softmax_lab.tasks.language_model.inference import LanguageModel
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.language_model.task import build

__all__ = ["LanguageModel", "LanguageModelSettings", "build"]
