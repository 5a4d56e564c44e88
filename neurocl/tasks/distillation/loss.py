"""The two cross-entropies of self-distillation, for each of B samples. `teacher` sums to 1 over K prototypes."""

from torch import Tensor


def across_views(teacher: Tensor, student_logits: Tensor) -> Tensor:
    """The mean over pairs of a teacher's view `[B, 2, K]` and another of the student's `[B, 2 + L, K]`."""
    student = student_logits.log_softmax(-1)
    all_pairs, same_view = (teacher.sum(1) * student.sum(1)).sum(1), (teacher * student[:, :2]).sum((1, 2))
    return (same_view - all_pairs) / (2 * (student.shape[1] - 1))


def within_tokens(teacher: Tensor, student_logits: Tensor, present: Tensor) -> Tensor:
    """The mean over the hidden tokens `[B, 2, M, K]` that are `present [B, 2, M]`."""
    each = -(teacher * student_logits.log_softmax(-1)).sum(-1)
    return (each * present).sum((1, 2)) / present.sum((1, 2)).clamp(min=1)
