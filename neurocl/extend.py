"""What a plug-in subclasses, and the values that its methods return. docs/extending.md shows each in use."""

from neurocl.config.settings import PredictOptions, TaskSettings
from neurocl.engine.hook import Hook, Request
from neurocl.engine.task import Batch, Loss
from neurocl.models.encoders.base import Encoder
from neurocl.models.encoders.settings import EncoderSettings
from neurocl.tasks.encoder_task import EncoderTask, EncoderTaskSettings

__all__ = [
    "Batch",
    "Encoder",
    "EncoderSettings",
    "EncoderTask",
    "EncoderTaskSettings",
    "Hook",
    "Loss",
    "PredictOptions",
    "Request",
    "TaskSettings",
]
