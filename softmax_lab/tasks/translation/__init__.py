"""Translation: an encoder-decoder with any head and any attention."""

from softmax_lab.tasks.translation.inference import Translator
from softmax_lab.tasks.translation.settings import TranslationSettings
from softmax_lab.tasks.translation.task import build

__all__ = ["TranslationSettings", "Translator", "build"]
