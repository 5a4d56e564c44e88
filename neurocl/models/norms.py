"""BatchNorm over the global batch, on any device. torch's SyncBatchNorm needs CUDA."""

import torch
from torch import Tensor, nn

from neurocl.distributed.gather import sum_with_grad


class GlobalBatchNorm(nn.BatchNorm3d):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        x, axes = x.float(), (0, 2, 3, 4)
        totals = sum_with_grad(torch.cat([x.sum(axes), x.new_full((1,), x.numel() // x.shape[1])]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        centred = x - mean.view(-1, 1, 1, 1)
        variance = sum_with_grad(centred.square().sum(axes)) / count
        with torch.no_grad():
            assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias.view(-1, 1, 1, 1), centred, scale.view(-1, 1, 1, 1))
