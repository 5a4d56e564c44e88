"""One process or DDP: every rank holds the whole model and optimizer."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from neurocl.config.settings import Settings
from neurocl.distributed.ranks import world_size
from neurocl.engine.backend.precision import Autocast, LossScaler
from neurocl.optim.build import build_optimizer

NamedTensors = Iterator[tuple[str, Tensor]]


def _average_in_rank_order(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A ring's rounding depends on a gradient's place in its bucket, which DDP changes after a job's first step."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(world_size())]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
    return gathered.then(lambda _: sum(parts[1:], parts[0]) / len(parts))


def _average_in_bf16(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """torch's own hook for this refuses gloo."""
    gradients = bucket.buffer()
    summed = dist.all_reduce((gradients / world_size()).bfloat16(), async_op=True).get_future()
    return summed.then(lambda done: gradients.copy_(done.value()[0]))


def state_on_device(key: str, value: Tensor, parameter: Tensor, group: dict[str, Any]) -> Tensor:
    """A copy of optimizer state where torch expects it: step counts stay on the host unless the kernel is fused."""
    return value.to(parameter.device if key != "step" or group.get("fused") else "cpu", copy=True)


class Backend:
    """Precision, backward, clipping, the step, and the full state in and out."""

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device, precision: str) -> None:
        self.model, self.device, self._clip_norm = model.train(), device, settings.optim.clip_norm
        self.scaler, self._rounds_gradients = LossScaler(precision == "fp16"), settings.train.collectives == "bf16"
        self._named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.parameters: list[Tensor] = list(self._named.values())
        self.optimizer = build_optimizer(model.to(device), settings.optim)
        self._wrapped = self._prepare(Autocast(model, device, precision, settings.train.compile))

    def _prepare(self, model: nn.Module) -> Any:
        # DDP says this of a channels-last ResNet's 1x1x1 kernels, whose layouts are in fact the same.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        options = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        wrapped = Accelerator(kwargs_handlers=[options]).prepare(model)
        if self._rounds_gradients and world_size() > 1:
            wrapped.register_comm_hook(None, _average_in_bf16)
        elif self.device.type == "cpu" and world_size() > 2:
            wrapped.register_comm_hook(None, _average_in_rank_order)
        return wrapped

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds a chunk's forward and backward. Gradients are averaged over ranks after the `last` one."""
        return nullcontext() if last or not hasattr(self._wrapped, "no_sync") else self._wrapped.no_sync()

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        return self._wrapped(**inputs)

    def backward(self, share: Tensor) -> None:
        """Add the gradient of the sum of all ranks' shares."""
        # The engines average over ranks, hence the factor. The zero term turns a NaN loss into NaN gradients.
        self._backward(share * (world_size() + 0 * share.detach()))

    def _backward(self, loss: Tensor) -> None:
        (loss * self.scaler.scale).backward()

    def take_gradients(self) -> list[Tensor]:
        """Remove and return the global gradients."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad / self.scaler.scale for p in self.parameters]
        self.optimizer.zero_grad()
        return gradients

    def _set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]

    def begin_update(self, rate: float) -> Tensor:
        """Unscale and clip, and return the norm before clipping. It is not finite on any rank, or on all."""
        self._set_rate(rate)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if self.scaler.enabled:
            torch._foreach_div_(gradients, self.scaler.scale)
        norm = nn.utils.get_total_norm(gradients)
        if self._clip_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self._clip_norm, norm)
        return norm

    def end_update(self, apply: bool) -> None:
        if apply:
            self.optimizer.step()
            self.scaler.count_good_step()
        self.optimizer.zero_grad()

    @contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """A plain module in evaluation mode, whose forward pass involves no other rank."""
        yield self.model.eval()
        self.model.train()

    def weights(self, left_out: Iterable[str] = ()) -> NamedTensors:
        """Whole tensors, on the device. Like the optimizer's, they may be the live ones."""
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name not in left_out:
                yield name, self._whole_weight(tensor).detach()

    def _whole_weight(self, tensor: Tensor) -> Tensor:
        return tensor

    def optimizer_state(self) -> NamedTensors:
        """Whole tensors named `parameter/key`."""
        for name, parameter in self._named.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                yield f"{name}/{key}", value

    def load_optimizer_state(self, state: NamedTensors) -> None:
        for path, value in state:
            name, _, key = path.rpartition("/")
            parameter = self._named[name]
            self.optimizer.state[parameter][key] = state_on_device(key, value, parameter, self.optimizer.defaults)

    def close(self) -> None:
        pass
