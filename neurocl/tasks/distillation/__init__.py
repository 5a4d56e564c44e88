"""Self-distillation from a teacher that is the student's moving average."""

REGISTERED = {"distillation": f"{__name__}.task:Distillation"}
